"""Times a job, and watches the memory of this process meanwhile. Linux only."""

import ctypes
import gc
import os
import re
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

Job = Callable[[], object]

_SLOW_SECONDS = 8
_RECLAIMED_BYTES = 2 << 30


class Measure(NamedTuple):
    seconds: float
    peak: float
    """The most bytes held beyond those held before, the job's result included."""
    requests: float = 0
    traffic: float = 0


def measure(job: Job, totals: Callable[[], tuple[int, int]] = lambda: (0, 0)) -> Measure:
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # so that no job inherits another's warm pages
    # A virtual machine may give free memory back to its host, and the next user pays to get it
    # again. Which job that hits is chance, so none is left to.
    np.ones(_RECLAIMED_BYTES, np.uint8)
    Path("/proc/self/clear_refs").write_text("5")
    resident, before = _memory("VmRSS"), totals()
    start = time.perf_counter()
    result = job()
    seconds = time.perf_counter() - start
    peak = _memory("VmHWM") - resident
    del result
    return Measure(seconds, peak, *(b - a for a, b in zip(before, totals(), strict=True)))


def medians(
    jobs: Mapping[str, Job],
    rounds: int,
    prepare: Callable[[str], object] = lambda name: None,
    totals: Callable[[], tuple[int, int]] = lambda: (0, 0),
) -> dict[str, Measure]:
    """The jobs take turns, after a round to warm up. One that is very slow then runs no more."""
    found: dict[str, list[Measure]] = {name: [] for name in jobs}
    for number in range(rounds + 1):
        for name, job in jobs.items():
            if number < 2 or found[name][-1].seconds < _SLOW_SECONDS:
                if number == 1 and found[name][0].seconds > 3 * _SLOW_SECONDS:
                    continue
                prepare(name)
                found[name].append(measure(job, totals))
    return {
        name: Measure(*map(statistics.median, zip(*(its[1:] or its), strict=True)))
        for name, its in found.items()
    }


def evict(folder: str) -> None:
    """Drop a folder's files from the page cache."""
    os.sync()
    for file in filter(Path.is_file, Path(folder).rglob("*")):
        descriptor = os.open(file, os.O_RDONLY)
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        os.close(descriptor)


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def heading(*cells: str) -> None:
    print()
    row(*cells)
    print("|---" * len(cells) + "|")


def _memory(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])
