"""Reads tensors through in bands, many small ones at a time, within the memory budget."""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from tensorstore_py._api.reading import Reading, fill_arrays
from tensorstore_py._dtypes import Array
from tensorstore_py._engine.scheduler import Limits
from tensorstore_py._plan.view import bands

# Of the memory budget, a quarter is being read, and as much may still be held by the consumer.
_BATCH_SHARE = 4
_SMALLEST_BATCH = 64 << 10

_Batch = list[tuple[int, list[Reading]]]


def band_bytes(limits: Limits) -> int:
    return max(limits.memory // _BATCH_SHARE, _SMALLEST_BATCH)


def stream(rows: Iterable[Sequence[Reading]], limits: Limits) -> Iterator[tuple[int, list[Array]]]:
    """Give each row's number with the same band of each of its readings, in row-major order."""
    for batch in _batches(rows, band_bytes(limits)):
        filled = deque((n, [np.empty(band.shape, band.dtype) for band in row]) for n, row in batch)
        fills = (
            zip(row, arrays, strict=True)
            for (_, row), (_, arrays) in zip(batch, filled, strict=True)
        )
        fill_arrays(
            [fill for some in fills for fill in some], limits.with_memory(limits.memory // 2)
        )
        while filled:
            yield filled.popleft()


def _batches(rows: Iterable[Sequence[Reading]], most: int) -> Iterator[_Batch]:
    batch: _Batch = []
    held = 0
    for number, row in enumerate(rows):
        if not math.prod(shape := row[0].shape):
            continue
        for index in bands(shape, most // sum(reading.dtype.itemsize for reading in row)):
            parts = [reading.viewed(reading.view[index]) for reading in row]
            size = sum(part.nbytes for part in parts)
            if batch and held + size > most:
                yield batch
                batch, held = [], 0
            batch.append((number, parts))
            held += size
    yield batch
