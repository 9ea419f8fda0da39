"""Calls one plugin's hooks and checks what they give, so that a mistake spoils nothing else."""

from collections.abc import Callable, Iterable
from typing import Any

import pluggy

from tensorstore_py._errors import PluginError
from tensorstore_py.plugin import _hooks
from tensorstore_py.plugin._backend import Backend
from tensorstore_py.plugin._codec import Codec
from tensorstore_py.plugin._source import Format
from tensorstore_py.plugin._transport import Transport


def _is_name(value: object) -> bool:
    return isinstance(value, str) and bool(value)


def _are_names(value: object) -> bool:
    return isinstance(value, tuple | list) and all(map(_is_name, value))


_RULES: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "name": ("a string", _is_name),
    "aliases": ("a tuple of strings", _are_names),
    "zarr_name": ("a string or None", lambda value: value is None or _is_name(value)),
    "levels": ("a range", lambda value: isinstance(value, range)),
    "priority": ("an integer", lambda value: isinstance(value, int)),
}
_KINDS: dict[str, tuple[type, tuple[str, ...]]] = {
    "tensorstore_backends": (Backend, ("name", "aliases")),
    "tensorstore_codecs": (Codec, ("name", "zarr_name", "levels")),
    "tensorstore_sources": (Format, ("name", "priority")),
    "tensorstore_transports": (Transport, ("name", "priority")),
}


def collect(plugin: object, name: str) -> list[Any]:
    """Give everything that `plugin` provides, or raise `PluginError`."""
    manager = pluggy.PluginManager(_hooks.PROJECT)
    manager.add_hookspecs(_hooks)
    try:
        manager.register(plugin, name)
        manager.check_pending()
        if not manager.get_hookcallers(plugin):
            raise TypeError("it has no function marked with @hookimpl")
        return [item for hook in _KINDS for item in _call(getattr(manager.hook, hook))]
    except (Exception, SystemExit) as error:
        raise PluginError(failure(name, error)) from error


def failure(name: str, error: BaseException) -> str:
    return f"plugin {name!r} failed to load: {type(error).__name__}: {error}"


def _call(hook: pluggy.HookCaller) -> list[Any]:
    kind, attributes = _KINDS[hook.name]
    results = hook()
    if len(results) < len(hook.get_hookimpls()) or not all(
        isinstance(result, Iterable) for result in results
    ):
        raise TypeError(f"{hook.name} must return a list of {kind.__name__} instances")
    return [_checked(item, kind, attributes) for result in results for item in result]


def _checked(item: Any, kind: type, attributes: Iterable[str]) -> Any:
    if not isinstance(item, kind):
        raise TypeError(f"it gave {item!r}, not an instance of {kind.__name__}")
    if getattr(item, "api_version", 1) > _hooks.API_VERSION:
        raise ValueError(
            f"it needs a plugin API newer than {_hooks.API_VERSION}; upgrade tensorstore-py"
        )
    for attribute in attributes:
        wanted, holds = _RULES[attribute]
        if not hasattr(item, attribute) or not holds(getattr(item, attribute)):
            raise TypeError(f"{type(item).__name__}.{attribute} must be {wanted}")
    return item
