"""No compression: the default, and the only choice whose reads need no shard index."""

from collections.abc import Mapping
from typing import Any

from tensorstore_py._dtypes import DType
from tensorstore_py.plugin import Codec


class NoCompression(Codec):
    name = "none"
    zarr_name = None

    def configure(self, level: int | None, dtype: DType) -> dict[str, Any]:
        return {}

    def encode(self, data: memoryview, configuration: Mapping[str, Any]) -> bytes:
        return bytes(data)

    def decode(self, data: memoryview, configuration: Mapping[str, Any], out: memoryview) -> None:
        out[:] = data
