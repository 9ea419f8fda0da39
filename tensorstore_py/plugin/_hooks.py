"""The four hooks. Each only hands over objects, once."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import pluggy

if TYPE_CHECKING:
    from tensorstore_py.plugin._backend import Backend
    from tensorstore_py.plugin._codec import Codec
    from tensorstore_py.plugin._source import Format
    from tensorstore_py.plugin._transport import Transport

PROJECT = "tensorstore_py"
API_VERSION = 1

hookimpl = pluggy.HookimplMarker(PROJECT)
_hookspec = pluggy.HookspecMarker(PROJECT)


@_hookspec
def tensorstore_backends() -> "Iterable[Backend]":
    """Provide tensor frameworks."""
    return ()


@_hookspec
def tensorstore_codecs() -> "Iterable[Codec]":
    """Provide compressions."""
    return ()


@_hookspec
def tensorstore_sources() -> "Iterable[Format]":
    """Provide readable formats."""
    return ()


@_hookspec
def tensorstore_transports() -> "Iterable[Transport]":
    """Provide ways to reach storage."""
    return ()
