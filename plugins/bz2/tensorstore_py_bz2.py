"""bzip2 compression for tensorstore_py."""

import bz2
from collections.abc import Mapping
from typing import Any

import numpy as np

from tensorstore_py.plugin import Codec, hookimpl


class Bz2(Codec):
    name = "bz2"
    zarr_name = "numcodecs.bz2"
    levels = range(1, 10)
    default_level = 9

    def configure(self, level: int | None, dtype: np.dtype[Any]) -> dict[str, Any]:
        return {"level": level}

    def encode(self, data: memoryview, configuration: Mapping[str, Any]) -> bytes:
        return bz2.compress(data, configuration["level"])

    def decode(self, data: memoryview, configuration: Mapping[str, Any], out: memoryview) -> None:
        stream = bz2.BZ2Decompressor()
        decoded = stream.decompress(data, max_length=len(out) + 1)
        if len(decoded) != len(out) or not stream.eof:
            raise ValueError(f"the stream does not hold {len(out)} bytes")
        out[:] = decoded


@hookimpl
def tensorstore_codecs() -> list[Codec]:
    return [Bz2()]
