"""Times saving and loading real models on a local disk, beside safetensors.

Run `make bench`. Contenders take turns within each round, and medians are reported.
"""

import argparse
import gc
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

import tensorstore_py as tsp
from tests.support.models import MODELS, weights

Job = Callable[[], object]


def median_seconds(jobs: list[Job], rounds: int, prepare: Job) -> list[float]:
    times: list[list[float]] = [[] for _ in jobs]
    for _ in range(rounds + 1):
        for job, its_times in zip(jobs, times, strict=True):
            prepare()
            gc.collect()
            start = time.perf_counter()
            result = job()
            its_times.append(time.perf_counter() - start)
            del result
    return [statistics.median(its_times[1:]) for its_times in times]  # the first round warms up


def compare(model: str, folder: Path, rounds: int) -> None:
    tensors = weights(model)
    ours, theirs = folder / "checkpoint", folder / "model.safetensors"

    def clear() -> None:
        shutil.rmtree(ours, ignore_errors=True)
        theirs.unlink(missing_ok=True)
        os.sync()

    def load_and_clone() -> dict[str, torch.Tensor]:
        return {name: tensor.clone() for name, tensor in load_file(theirs).items()}

    saves: list[Job] = [
        lambda: tsp.save(tensors, ours, durable=False),
        lambda: save_file(tensors, theirs),
    ]
    report(model, "save", *median_seconds(saves, rounds, clear))
    clear()
    for save in saves:
        save()
    report(
        model, "load", *median_seconds([lambda: tsp.load(ours), load_and_clone], rounds, os.sync)
    )
    loaded = tsp.load(ours)
    if not all(torch.equal(loaded[name], tensor) for name, tensor in tensors.items()):
        raise SystemExit(f"{model} did not round-trip")


def report(model: str, job: str, ours: float, theirs: float) -> None:
    print(f"| {model} | {job} | {ours:.3f} s | {theirs:.3f} s | {ours / theirs:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--folder", help="where to write; by default the temporary folder")
    arguments = parser.parse_args()
    print("| Model | Job | tensorstore_py | safetensors | Ratio |\n|---|---|---|---|---|")
    for model in MODELS:
        with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
            compare(model, Path(folder), arguments.rounds)


if __name__ == "__main__":
    main()
