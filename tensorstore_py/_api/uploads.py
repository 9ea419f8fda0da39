"""Fills tensors on a device a band at a time, so that none is ever whole on the host."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tensorstore_py._api.reading import Reading, fill_arrays
from tensorstore_py._dtypes import Array, Box, whole_box
from tensorstore_py._engine.scheduler import Limits, run_tasks
from tensorstore_py._layout.grid import ceil_div
from tensorstore_py._plan.view import box_bands
from tensorstore_py.plugin import Task, Uploader

_BUFFER_BYTES = 8 << 20
_SMALLEST_BUFFER = 64 << 10
_COPIES = 4  # the buffer, and three times that for the reads that fill it
_ALIGNMENT = 64


class _Band(NamedTuple):
    reading: Reading
    tensor: Any
    box: Box
    offset: int


def upload(uploader: Uploader, fills: Sequence[tuple[Reading, Any]], limits: Limits) -> None:
    """While one thread's buffer goes to the device, the others read."""
    size = max(min(_BUFFER_BYTES, limits.memory // _COPIES), _SMALLEST_BUFFER)
    buffers = list(_buffers(fills, size))
    lanes = max(min(limits.concurrency, limits.memory // (_COPIES * size), len(buffers)), 1)
    each = Limits(limits.concurrency // lanes, (_COPIES - 1) * size, limits.meter)
    tasks = (Task(partial(_move, uploader, bands, size, each)) for bands in buffers)
    run_tasks(tasks, Limits(lanes, limits.memory))


def _buffers(fills: Sequence[tuple[Reading, Any]], size: int) -> Iterator[list[_Band]]:
    bands: list[_Band] = []
    used = 0
    for reading, tensor in fills:
        if not reading.nbytes:
            continue
        for box in box_bands(whole_box(reading.shape), _band_elements(reading, size)):
            band = reading.boxed(box)
            if used + band.nbytes > size:
                yield bands
                bands, used = [], 0
            bands.append(_Band(band, tensor, box, used))
            used += ceil_div(band.nbytes, _ALIGNMENT) * _ALIGNMENT
    if bands:
        yield bands


def _band_elements(reading: Reading, size: int) -> int:
    """Take whole rows of tiles where they fit, so that no tile is fetched twice."""
    most = size // reading.dtype.itemsize
    tile = reading.source.chunks(reading.key)
    if tile is None or not reading.shape:
        return most
    tile_row = reading.view.tile_shape(tile)[0] * math.prod(reading.shape[1:])
    return most // tile_row * tile_row or most


def _move(uploader: Uploader, bands: list[_Band], size: int, limits: Limits) -> None:
    buffer = uploader.buffer(size)
    views: list[Array] = [
        np.ndarray(b.reading.shape, b.reading.dtype, buffer, b.offset) for b in bands
    ]
    fill_arrays([(band.reading, view) for band, view in zip(bands, views, strict=True)], limits)
    uploader.upload(
        [(band.tensor, band.box, view) for band, view in zip(bands, views, strict=True)]
    )
