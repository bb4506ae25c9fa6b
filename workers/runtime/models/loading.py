"""Turn a pool's `model` into a loaded model."""

from typing import Any

from workers.runtime.model_path import local_folder
from workers.runtime.models.base import Model, Permissions, Progress
from workers.runtime.models.python import PythonModel
from workers.runtime.spec import checked_model


def load_model(spec: dict[str, Any], permissions: Permissions, progress: Progress) -> Model:
    """Raises LoadError or Invalid. torch is imported only for a model that needs it."""
    # Checked again on this host, whose settings and files may differ from those that saved it.
    checked_model(spec, permissions.folders)
    if spec["runtime"] == "python":
        progress(f"Loading {spec['entrypoint']}")
        return PythonModel(spec, permissions)

    folder = local_folder(spec["name"], permissions.folders)
    if folder is None:
        from workers.runtime.models.hub import fetch

        folder = fetch(spec, permissions, progress)
    progress(f"Loading {spec['name']}")
    if spec["task"] == "image-classification":
        from workers.runtime.models.images import ImageClassifier

        return ImageClassifier(folder, spec, permissions)

    from workers.runtime.models.texts import Embedder, TextClassifier

    return (Embedder if spec["task"] == "embeddings" else TextClassifier)(folder, spec, permissions)
