"""The models that every server runs. This folder is imported in each peer's own environment."""

import os
import sys
import time
from typing import Any

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
# What one more run of the network costs, in tokens of padding.
RUN_TOKENS = 40


class Nothing:
    def predict(self, inputs: list[Any]) -> list[Any]:
        return inputs


class Versioned:
    def predict(self, inputs: list[Any]) -> list[Any]:
        time.sleep(0.01 + 0.0005 * len(inputs))
        return inputs


class Stuck:
    def predict(self, inputs: list[Any]) -> list[Any]:
        time.sleep(3600)
        return inputs


class Usual:
    """The handler that every server's examples show: tokenize with padding, run, pool."""

    def __init__(self) -> None:
        sys.path.append(os.environ["BENCH_TORCH"])  # The same torch as Batchwright's replicas.
        from transformers import AutoModel, AutoTokenizer

        self.tokenizer = AutoTokenizer.from_pretrained(MINILM)
        self.network = AutoModel.from_pretrained(MINILM).eval()

    def predict(self, inputs: list[str]) -> list[Any]:
        import torch

        batch = self.tokenizer(inputs, padding=True, truncation=True, return_tensors="pt")
        with torch.inference_mode():
            tokens, mask = self.network(**batch)[0], batch["attention_mask"][..., None]
            return torch.nn.functional.normalize((tokens * mask).sum(1) / mask.sum(1)).tolist()


class Sorting(Usual):
    """Sorts a batch by length, and cuts it wherever that saves more than a run costs."""

    def predict(self, inputs: list[str]) -> list[Any]:
        lengths = [text.count(" ") + 3 for text in inputs]
        order = sorted(range(len(inputs)), key=lengths.__getitem__)
        cheapest: list[tuple[int, list[list[int]]]] = [(0, [])]
        for end in range(1, len(order) + 1):
            longest = lengths[order[end - 1]]
            cheapest.append(
                min(
                    (cost + RUN_TOKENS + (end - start) * longest, [*groups, order[start:end]])
                    for start, (cost, groups) in enumerate(cheapest)
                )
            )
        outputs = {}
        for group in cheapest[-1][1]:
            outputs.update(zip(group, super().predict([inputs[n] for n in group]), strict=True))
        return [outputs[n] for n in range(len(inputs))]


def chosen() -> Any:
    return globals()[os.environ["BENCH_MODEL"]]()


def setting(name: str) -> int:
    return int(os.environ[f"BENCH_{name}"])
