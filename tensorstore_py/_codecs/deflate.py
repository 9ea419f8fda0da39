"""gzip and zlib: one compression in two wrappers, both by libdeflate."""

from collections.abc import Callable, Mapping
from typing import Any

import deflate

from tensorstore_py._dtypes import DType
from tensorstore_py.plugin import Codec


class _Deflate(Codec):
    levels = range(10)
    default_level = 5
    _compress: Callable[[memoryview, int], bytearray]
    _decompress: Callable[[memoryview, int], bytearray]

    def configure(self, level: int | None, dtype: DType) -> dict[str, Any]:
        return {"level": level}

    def encode(self, data: memoryview, configuration: Mapping[str, Any]) -> bytes:
        return bytes(self._compress(data, configuration["level"]))

    def decode(self, data: memoryview, configuration: Mapping[str, Any], out: memoryview) -> None:
        decoded = self._decompress(data, len(out))
        if len(decoded) != len(out):
            raise ValueError(f"the stream does not hold {len(out)} bytes")
        out[:] = decoded


class Gzip(_Deflate):
    name = zarr_name = "gzip"
    _compress = staticmethod(deflate.gzip_compress)
    _decompress = staticmethod(deflate.gzip_decompress)


class Zlib(_Deflate):
    name = "zlib"
    zarr_name = "numcodecs.zlib"  # the only name under which zarr-python knows it
    _compress = staticmethod(deflate.zlib_compress)
    _decompress = staticmethod(deflate.zlib_decompress)
