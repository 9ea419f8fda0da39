"""A codec compresses tiles, and says how in Zarr's terms."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from tensorstore_py._dtypes import DType


class Codec(ABC):
    """A Zarr bytes-to-bytes codec. Its methods are called from many threads at once."""

    api_version: int = 1
    name: str
    """What users pass as `compression=`."""
    zarr_name: str | None
    """Its name in Zarr metadata. None leaves tiles as they are."""
    levels: range = range(0)
    default_level: int | None = None

    @abstractmethod
    def configure(self, level: int | None, dtype: DType) -> dict[str, Any]:
        """Give the Zarr `configuration`, which is stored and passed to the other methods."""

    @abstractmethod
    def encode(self, data: memoryview, configuration: Mapping[str, Any]) -> bytes:
        """Compress one tile. The memory behind `data` is reused after the call."""

    @abstractmethod
    def decode(self, data: memoryview, configuration: Mapping[str, Any], out: memoryview) -> None:
        """Decompress one tile into `out`. Raise unless it fills `out` exactly."""
