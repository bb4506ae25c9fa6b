"""CUDA graphs against eager runs, on MiniLM. Usage: python -m benchmarks.serving_gpu"""

import time
from statistics import median

import torch

from workers.runtime.models.base import Model, Permissions
from workers.runtime.models.loading import load_model

MINILM = {
    "runtime": "transformers",
    "name": "sentence-transformers/all-MiniLM-L6-v2",
    "task": "embeddings",
}
SHAPES = [(1, 16), (1, 128), (8, 32), (13, 100), (32, 128), (128, 128)]
RUNS = 50


def batch_ms(model: Model, texts: list[str]) -> float:
    """With tokenizing and both copies, as a replica runs it."""
    times_ms = []
    for _ in range(RUNS):
        started = time.perf_counter()
        model.predict(texts)
        times_ms.append((time.perf_counter() - started) * 1000)
    return median(times_ms)


def main() -> None:
    if not torch.cuda.is_available():
        print("CUDA graphs against eager runs: not measured, because there is no CUDA device.")
        return
    print(f"| {torch.cuda.get_device_name()} | Batch | Tokens | Eager | Graphs | Speed-up |")
    print("|---|---|---|---|---|---|")
    for precision in ("float32", "float16"):
        spec = MINILM | {"precision": precision}
        eager = load_model(spec | {"cuda_graphs": False}, Permissions(), lambda text: None)
        graphed = load_model(spec, Permissions(), lambda text: None)
        for count, tokens in SHAPES:
            texts = ["word " * (tokens - 2)] * count
            eager_ms, graphs_ms = batch_ms(eager, texts), batch_ms(graphed, texts)
            figures = f"{eager_ms:.2f} ms | {graphs_ms:.2f} ms | {eager_ms / graphs_ms:.2f}x"
            print(f"| {precision} | {count} | {tokens} | {figures} {graphed.note}|")


if __name__ == "__main__":
    main()
