"""The `python` runtime: a user's class with `predict(self, inputs: list) -> list`."""

import importlib
import sys
from pathlib import Path
from typing import Any

from workers.runtime.model_path import module_file
from workers.runtime.models.base import LoadError, Model, Permissions


class PythonModel(Model):
    profile_budget_s = 2

    def __init__(self, spec: dict[str, Any], permissions: Permissions) -> None:
        self._instance = _model_class(spec["entrypoint"], permissions)()
        if spec.get("example_input") is not None:
            self.examples = [spec["example_input"]]

    def predict(self, inputs: list[Any], group_by_length: bool = True) -> Any:
        return self._instance.predict(inputs)


def _model_class(entrypoint: str, permissions: Permissions) -> Any:
    module_name, _, class_name = entrypoint.partition(":")
    folder, file = module_file(module_name, permissions.folders)
    sys.path.insert(0, str(folder))
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise LoadError(f"{file.name} cannot be imported: {error}.") from error
    if Path(getattr(module, "__file__", None) or "") != file:
        raise LoadError(f'"{module_name}" is also the name of an installed module. Rename {file}.')
    found = getattr(module, class_name, None)
    if not isinstance(found, type):
        raise LoadError(f'{file.name} has no class "{class_name}".')
    if not callable(getattr(found, "predict", None)):
        raise LoadError(f"{class_name} needs a method predict(self, inputs: list) -> list.")
    return found
