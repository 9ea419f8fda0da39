"""How time and memory grow with size, what `compression="auto"` saves, and what importing costs."""

import os
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch

import tensorstore_py as tsp
from benchmarks.measuring import heading, measure, medians, row
from benchmarks.workloads import WORKLOADS, Tensors, tiny
from tests.support.places import Place
from tests.support.s3 import s3_server


def matrices(count: int) -> Tensors:
    noise = torch.randn(4096, 31250)  # 512 MB
    return {f"w{number}": noise + number for number in range(count)}


def grow(label: str, tensors: Tensors, place: Place, rounds: int) -> None:
    copy = place.at(f"{place.url}-copy")
    reach = {"storage_options": place.options, "dst_storage_options": place.options}
    jobs = {
        "save": partial(place.save, tensors, durable=False),
        "load": place.load,
        "load_into": partial(place.load_into, tensors),
        "convert": partial(tsp.convert, place.url, copy.url, **reach),
    }

    def prepare(job: str) -> None:
        for each in [copy, place] if job == "save" else []:
            if each.files():
                each.remove()
        os.sync()
        np.ones(nbytes, np.uint8)  # as `measure` does, for a job of this size

    nbytes = sum(each.nbytes for each in tensors.values())
    found = medians(jobs, rounds, prepare)
    beyond = {job: each.peak - nbytes * (job == "load") for job, each in found.items()}
    row(
        label,
        *(
            f"{each.seconds:.2f} s, {max(beyond[job], 0) / 2**20:.0f} MiB"
            for job, each in found.items()
        ),
    )
    prepare("save")


def compress(workload: str, folder: str) -> None:
    # GPT-2's causal masks are no weights, and would flatter the figure.
    tensors = {
        name: each
        for name, each in WORKLOADS[workload]().items()
        if not name.endswith(".attn.bias")
    }
    cells = []
    for compression in ("auto", tsp.Compress("zstd", 1), tsp.Compress("gzip", 1)):
        tsp.save(torch.zeros(1 << 20), folder, compression=compression)  # imports the codec
        saving = measure(partial(tsp.save, tensors, folder, compression=compression, durable=False))
        loading = measure(partial(tsp.load, folder))
        stored = sum(file.stat().st_size for file in Path(folder).rglob("*") if file.is_file())
        ratio = stored / sum(each.nbytes for each in tensors.values())
        cells.append(f"{ratio:.3f}; {saving.seconds:.2f} s, {loading.seconds:.2f} s")
    row(workload, *cells)


def import_seconds(modules: str) -> float:
    script = f"from time import time; start = time(); import {modules}; print(time() - start)"
    return float(subprocess.check_output([sys.executable, "-c", script]))


def main() -> None:
    heading("import tensorstore_py", "import numpy, fsspec", "Ratio")
    rounds = [
        (import_seconds("tensorstore_py"), import_seconds("numpy, fsspec")) for _ in range(15)
    ]
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    row(f"{ours:.3f} s", f"{theirs:.3f} s", f"{ours / theirs:.2f}")
    with tempfile.TemporaryDirectory() as folder, s3_server() as server:
        heading("Size; save, load", "auto", "zstd 1", "gzip 1")
        for workload in ("SmolLM2", "GPT-2"):
            compress(workload, f"{folder}/{workload}")
        heading("Time, and memory beyond the tensors", "save", "load", "load_into", "convert")
        disk = Place(f"{folder}/grown")
        for count in (10_000, 100_000):
            grow(f"{count:,} tensors of 1 KiB, disk", tiny(count), disk, 1)
        for count in (1, 10):
            grow(f"{count * 0.512:.1f} GB, disk", matrices(count), disk, 1)
        grow(
            "2.0 GB, MinIO",
            matrices(4),
            Place(f"s3://{server.new_bucket()}/grown", server.options),
            0,
        )


if __name__ == "__main__":
    main()
