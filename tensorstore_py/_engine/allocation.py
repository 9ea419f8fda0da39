"""Allocates the arrays that a load returns.

Touching fresh 4 KiB pages costs more than reading and checking what goes in them, and most
tensors are too small for a huge page of their own. So neighbours share huge pages, and each
gives its part back when it is freed.
"""

import ctypes
import math
import mmap
import weakref
from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np

from tensorstore_py._bursts import burst
from tensorstore_py._dtypes import Array, DType, Shape
from tensorstore_py._layout.grid import ceil_div

_ALIGNMENT = 64  # what every framework can adopt without a copy
_HUGE_PAGE = 2 << 20
_SMALLEST_SHARER = 64 << 10
_ARENA_BYTES = 256 << 20


@burst()
def allocate(specs: Sequence[tuple[Shape, DType]]) -> list[Array]:
    """Give uninitialised, aligned, C-contiguous arrays."""
    sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in specs]
    shared = [size for size in sizes if size >= _SMALLEST_SHARER]
    worthwhile = hasattr(mmap, "MADV_HUGEPAGE") and sum(shared) >= 2 * _HUGE_PAGE
    in_arenas = (block for group in _groups(shared) for block in _arena(group))
    blocks = (
        next(in_arenas) if worthwhile and size >= _SMALLEST_SHARER else _aligned(size)
        for size in sizes
    )
    return [np.ndarray(*spec, block) for spec, block in zip(specs, blocks, strict=True)]


def _aligned(size: int) -> Array:
    block = np.empty(size + _ALIGNMENT, np.uint8)
    return block[-ctypes.addressof(ctypes.c_char.from_buffer(block.data)) % _ALIGNMENT :]


def _groups(sizes: list[int]) -> Iterator[list[int]]:
    group: list[int] = []
    total = 0
    for size in sizes:
        if total >= _ARENA_BYTES:
            yield group
            group, total = [], 0
        group.append(ceil_div(size, mmap.PAGESIZE) * mmap.PAGESIZE)
        total += size
    yield group


def _arena(lengths: list[int]) -> Iterator[Array]:
    try:
        # Linux aligns a mapping to a huge page when its length is a multiple of one.
        arena = mmap.mmap(-1, ceil_div(sum(lengths), _HUGE_PAGE) * _HUGE_PAGE, mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"cannot allocate {sum(lengths)} bytes for tensors") from error
    with suppress(OSError):  # the kernel may have no huge pages
        arena.madvise(mmap.MADV_HUGEPAGE)
    start = 0
    for length in lengths:
        block = np.frombuffer(arena, np.uint8, length, start)
        weakref.finalize(block, _release, arena, start, length).atexit = False
        yield block
        start += length


def _release(arena: mmap.mmap, start: int, length: int) -> None:
    with suppress(OSError):  # locked pages go when the whole arena does
        arena.madvise(mmap.MADV_NOHUGEPAGE)  # or the kernel would fill the hole again
        arena.madvise(mmap.MADV_DONTNEED, start, length)
