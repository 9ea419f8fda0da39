"""What the suites share."""

import math
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, TypeVar

import numpy as np

from tensorstore_py._dtypes import Array, Shape, aligned_empty, as_bytes
from tensorstore_py.plugin import hookimpl, register, unregister

_T = TypeVar("_T")
_R = TypeVar("_R")

THREADS = 8


def random_bytes(length: int, seed: int = 0) -> bytes:
    return np.random.default_rng(seed).bytes(length)


def random_array(shape: Shape, dtype: Any, seed: int = 0) -> Array:
    """Give random bit patterns, NaNs and all, in memory that any framework can adopt."""
    array = aligned_empty(shape, np.dtype(dtype))
    bits = np.frombuffer(random_bytes(math.prod(shape) * array.itemsize, seed), np.uint8)
    array.reshape(-1).view(np.uint8)[:] = bits & _used_bits(array.dtype.name)
    return array


def _used_bits(dtype_name: str) -> int:
    widths = {"bool": 1, "int2": 2, "int4": 4, "float4": 4, "float6": 6}
    return (1 << widths.get(dtype_name.removeprefix("u").partition("_")[0], 8)) - 1


def assert_same_bits(found: object, expected: Array, what: str) -> None:
    assert isinstance(found, np.ndarray), f"{what} is not a numpy array"
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype), what
    same = as_bytes(found.copy()) == as_bytes(expected.copy())  # too long for pytest to show
    assert same, f"{what} has other values"


def on_threads(work: Callable[[_T], _R], items: Iterable[_T]) -> list[_R]:
    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(work, items))


@contextmanager
def registered(hook: str, item: Any, present: Iterable[Any]) -> Iterator[None]:
    """Register `item` for the length of a test, unless an installed plugin provides it."""
    if any(type(other) is type(item) and other.name == item.name for other in present):
        yield
        return
    plugin = SimpleNamespace(**{hook: hookimpl(lambda: [item])})
    register(plugin, "under test")
    try:
        yield
    finally:
        unregister(plugin)
