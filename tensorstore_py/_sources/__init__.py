"""The built-in readable formats."""

from tensorstore_py._sources.native import NativeFormat
from tensorstore_py.plugin import Format, hookimpl


@hookimpl
def tensorstore_sources() -> list[Format]:
    return [NativeFormat()]
