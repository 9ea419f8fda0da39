"""gzip and zlib: one compression in two wrappers."""

import zlib
from collections.abc import Mapping
from typing import Any

from tensorstore_py._dtypes import DType
from tensorstore_py.plugin import Codec


class _Deflate(Codec):
    levels = range(10)
    default_level = 5
    window_bits: int

    def configure(self, level: int | None, dtype: DType) -> dict[str, Any]:
        return {"level": level}

    def encode(self, data: memoryview, configuration: Mapping[str, Any]) -> bytes:
        return zlib.compress(data, configuration["level"], self.window_bits)

    def decode(self, data: memoryview, configuration: Mapping[str, Any], out: memoryview) -> None:
        stream = zlib.decompressobj(self.window_bits)
        decoded = stream.decompress(data, len(out) + 1)
        if len(decoded) != len(out) or not stream.eof:
            raise ValueError(f"the stream does not hold {len(out)} bytes")
        out[:] = decoded


class Gzip(_Deflate):
    name = zarr_name = "gzip"
    window_bits = 16 + zlib.MAX_WBITS


class Zlib(_Deflate):
    name = "zlib"
    zarr_name = "numcodecs.zlib"  # the only name under which zarr-python knows it
    window_bits = zlib.MAX_WBITS
