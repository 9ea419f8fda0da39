"""Each target takes any bytes, and may raise only `TensorStoreError`."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import fsspec
import numpy as np
import safetensors.numpy
from fastcrc.crc32 import iscsi as crc32c

import tensorstore_py as tsp
from tests.support import format1

_MEMORY = fsspec.filesystem("memory")
_SEAL_END = 48
_MOST_READ = 1 << 20  # a file may rightly claim more than the fuzzer is allowed to allocate


class Target(NamedTuple):
    run: Callable[[bytes], object]
    seeds: Callable[[], list[bytes]]


def _read_all(source: Any) -> None:
    checkpoint = tsp.open(source)
    repr(checkpoint)
    dict(checkpoint.metadata)
    if sum(lazy.nbytes for lazy in checkpoint.values()) <= _MOST_READ:
        tsp.load(source, backend="numpy", concurrency=1)


@cache
def _stored(url: str) -> dict[str, bytes]:
    """Save a small checkpoint with some of everything, and give its objects."""
    tree = {
        "w": format1.counting(9, 7),
        "raw": format1.counting(9, 7),
        "tiny": np.ones(2),
        **format1.values(),
    }
    tsp.save(
        tree,
        url,
        compression={"w": "zstd"},
        chunks={"w": (4, 3), "raw": (4, 3)},
        pack=True,
        metadata={"a": 1},
    )
    return {name: _MEMORY.cat_file(name) for name in _MEMORY.find(url)}


def _object(url: str, depth: int, ending: str) -> tuple[str, bytes]:
    found = (each for each in _stored(url).items() if each[0].count("/") == depth)
    return next((name, data) for name, data in found if name.endswith(ending))


def _document(depth: int, ending: str) -> Target:
    """The input is sealed, or none would get past the checksum."""
    url = f"memory://fuzzed-{depth}"

    def run(rest: bytes) -> None:
        name, original = _object(url, depth, ending)
        _MEMORY.pipe_file(name, b"%s%08x%s" % (original[: _SEAL_END - 8], crc32c(rest), rest))
        _read_all(f"memory:/{name.rpartition('/')[0]}")

    return Target(run, lambda: [_object(url, depth, ending)[1][_SEAL_END:]])


def _shard_index() -> Target:
    """The input, given a good CRC, replaces the start of a compressed shard."""
    url, index_bytes = "memory://fuzzed-index", 16 * 9

    def run(index: bytes) -> None:
        name, original = _object(url, 4, "/w/c.0.0")
        _MEMORY.pipe_file(
            name, index + crc32c(index).to_bytes(4, "little") + original[index_bytes + 4 :]
        )
        lazy = _opened(url)["w"]
        for box in (np.s_[4:8, 3:], ...):
            if not np.array_equal(lazy[box].numpy(concurrency=1), format1.counting(9, 7)[box]):
                raise AssertionError("wrong values")

    return Target(run, lambda: [_object(url, 4, "/w/c.0.0")[1][:index_bytes]])


_opened = cache(tsp.open)


def _safetensors() -> Target:
    """The input is a header, which is given its length and a body."""
    file = safetensors.numpy.save({"a": np.ones((2, 3), "f4"), "b": np.ones(0, "u1")}, {"k": "v"})
    header, body = file[8:-24], file[-24:]
    return Target(
        lambda data: _read_all(bytearray(len(data).to_bytes(8, "little") + data + body)),
        lambda: [header],
    )


TARGETS = {
    "root": _document(2, "zarr.json"),
    "version": _document(3, "zarr.json"),
    "array": _document(4, "/w/zarr.json"),
    "index": _shard_index(),
    "safetensors": _safetensors(),
}
