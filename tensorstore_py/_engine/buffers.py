"""Scratch memory that tasks reuse, since fresh pages cost more than filling them does."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from tensorstore_py._dtypes import Array

BLOCK_BYTES = 2 << 20
"""Tiles are moved through scratch memory this much at a time, so that it stays in cache."""
_LARGEST_KEPT = 5 << 20


class BufferPool:
    """Holds no more buffers than were ever borrowed at once."""

    def __init__(self) -> None:
        self._free: list[Array] = []

    @contextmanager
    def borrow(self, size: int) -> Iterator[memoryview]:
        try:
            buffer = self._free.pop()
        except IndexError:
            buffer = np.empty(size, np.uint8)
        if not size <= len(buffer) <= 2 * size:  # the budget charges a task twice its size
            buffer = np.empty(size, np.uint8)
        try:
            yield buffer[:size].data
        finally:
            if len(buffer) <= _LARGEST_KEPT:  # a larger one would idle outside the budget
                self._free.append(buffer)
