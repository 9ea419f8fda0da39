"""Save trees of tensors as Zarr v3 on any filesystem, and read back just the part you want."""

from tensorstore_py._api.checkpoint import Checkpoint, open  # noqa: A004
from tensorstore_py._api.convert import convert
from tensorstore_py._api.history import history
from tensorstore_py._api.lazy import LazyTensor, realize_all
from tensorstore_py._api.load import load
from tensorstore_py._api.load_into import LoadReport, load_into
from tensorstore_py._api.save import save
from tensorstore_py._api.storable import Storable
from tensorstore_py._api.varbuilder.builder import ShardedSafeTensors, VarBuilder
from tensorstore_py._api.varbuilder.hints import Init, Shard
from tensorstore_py._api.varbuilder.varmap import VarMap
from tensorstore_py._api.writer import writer
from tensorstore_py._api.zarr_dtypes import register_zarr_dtypes
from tensorstore_py._errors import (
    CorruptError,
    MismatchError,
    PluginError,
    TensorStoreError,
    VersionReplacedError,
)
from tensorstore_py._tree.markers import Compress, Rename
from tensorstore_py.plugin._source import Version

__version__ = "0.1.0"

__all__ = [
    "Checkpoint",
    "Compress",
    "CorruptError",
    "Init",
    "LazyTensor",
    "LoadReport",
    "MismatchError",
    "PluginError",
    "Rename",
    "Shard",
    "ShardedSafeTensors",
    "Storable",
    "TensorStoreError",
    "VarBuilder",
    "VarMap",
    "Version",
    "VersionReplacedError",
    "convert",
    "history",
    "load",
    "load_into",
    "open",
    "realize_all",
    "register_zarr_dtypes",
    "save",
    "writer",
]
