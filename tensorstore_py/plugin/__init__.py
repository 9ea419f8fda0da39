"""What a plugin is made of. See docs/plugins.md."""

from tensorstore_py.plugin._backend import (
    Backend,
    Container,
    Spread,
    Stateful,
    TensorInfo,
    Uploader,
)
from tensorstore_py.plugin._codec import Codec
from tensorstore_py.plugin._hooks import API_VERSION, hookimpl
from tensorstore_py.plugin._location import Location, connect_after
from tensorstore_py.plugin._probe import Probe
from tensorstore_py.plugin._registry import register, unregister
from tensorstore_py.plugin._source import Cost, Format, ReadRequest, Source, Task, TensorRef
from tensorstore_py.plugin._transport import Store, Transport

__all__ = [
    "API_VERSION",
    "Backend",
    "Codec",
    "Container",
    "Cost",
    "Format",
    "Location",
    "Probe",
    "ReadRequest",
    "Source",
    "Spread",
    "Stateful",
    "Store",
    "Task",
    "TensorInfo",
    "TensorRef",
    "Transport",
    "Uploader",
    "connect_after",
    "hookimpl",
    "register",
    "unregister",
]
