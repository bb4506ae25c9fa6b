"""The model of the chaos runs. It sleeps, so that many replicas fit on a small machine."""

import time
from typing import Any


class Steady:
    def predict(self, inputs: list[Any]) -> list[Any]:
        time.sleep(0.060 + 0.001 * len(inputs))
        return [{"input": one, "batch": len(inputs)} for one in inputs]
