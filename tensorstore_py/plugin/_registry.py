"""Finds plugins, checks what they provide, and keeps the catalog."""

import os
import threading
import warnings
from importlib import import_module
from typing import Any

import pluggy

from tensorstore_py._errors import PluginError
from tensorstore_py.plugin import _hooks
from tensorstore_py.plugin._backend import Backend
from tensorstore_py.plugin._catalog import Catalog
from tensorstore_py.plugin._codec import Codec
from tensorstore_py.plugin._source import Format
from tensorstore_py.plugin._transport import Transport

_ALLOWED_VARIABLE = "TENSORSTORE_PY_PLUGINS"
_BUILT_IN = ("_backends", "_codecs", "_sources", "_transports")
_KINDS: dict[str, type] = {
    "tensorstore_backends": Backend,
    "tensorstore_codecs": Codec,
    "tensorstore_sources": Format,
    "tensorstore_transports": Transport,
}


class _Plugins:
    def __init__(self) -> None:
        self._manager = pluggy.PluginManager(_hooks.PROJECT)
        self._manager.add_hookspecs(_hooks)
        self._provided: dict[str, list[Any]] = {}
        self._failures: dict[str, str] = {}

    def catalog(self) -> Catalog:
        return Catalog(self._provided, self._failures)

    def discover(self) -> None:
        from importlib.metadata import entry_points  # noqa: PLC0415 - slow to import

        for package in _BUILT_IN:
            self.add(import_module(f"tensorstore_py.{package}"), None)
        setting = os.environ.get(_ALLOWED_VARIABLE)
        allowed = None if setting is None else {name.strip() for name in setting.split(",")}
        for entry in sorted(entry_points(group=_hooks.PROJECT), key=lambda entry: entry.name):
            if allowed is not None and entry.name not in allowed:
                continue
            try:
                self.add(entry.load(), entry.name)
            except Exception as error:
                self._failures[entry.name] = why = f"{type(error).__name__}: {error}"
                message = f"the tensorstore_py plugin {entry.name!r} failed to load: {why}"
                warnings.warn(message, RuntimeWarning, stacklevel=1)

    def add(self, plugin: object, name: str | None) -> None:
        name = name or self._manager.get_canonical_name(plugin)
        if self._manager.is_registered(plugin) or self._manager.has_plugin(name):
            raise PluginError(f"plugin {name!r} is already registered")
        try:
            self._manager.register(plugin, name)
            self._manager.check_pending()
            self._provided[name] = self._collect(plugin, name)
        except Exception as error:
            self._manager.unregister(plugin, name)
            if isinstance(error, pluggy.PluginValidationError):
                raise PluginError(f"plugin {name!r} is malformed: {error}") from error
            raise

    def remove(self, plugin: object) -> None:
        name = self._manager.get_name(plugin)
        if name is None:
            raise PluginError(f"{plugin!r} is not registered")
        self._manager.unregister(plugin)
        del self._provided[name]

    def _collect(self, plugin: object, name: str) -> list[Any]:
        hooks = self._manager.get_hookcallers(plugin)
        if not hooks:
            raise PluginError(f"plugin {name!r} has no function marked with @hookimpl")
        others = [other for other in self._manager.get_plugins() if other is not plugin]
        return [
            _checked(item, _KINDS[hook.name], name)
            for hook in hooks
            for items in self._manager.subset_hook_caller(hook.name, others)()
            for item in items
        ]


def _checked(item: Any, kind: type, plugin: str) -> Any:
    if not isinstance(item, kind):
        raise PluginError(f"plugin {plugin!r} gave {item!r}, not an instance of {kind.__name__}")
    for attribute in ("name", "zarr_name") if isinstance(item, Codec) else ("name",):
        if not hasattr(item, attribute):
            raise PluginError(f"{type(item).__name__} of plugin {plugin!r} has no `{attribute}`")
    if getattr(item, "api_version", 1) > _hooks.API_VERSION:
        raise PluginError(
            f"plugin {plugin!r} needs a plugin API newer than {_hooks.API_VERSION}:"
            " upgrade tensorstore-py"
        )
    return item


_lock = threading.RLock()
_plugins: _Plugins | None = None
_catalog: Catalog | None = None


def _discovered() -> _Plugins:
    global _plugins  # noqa: PLW0603
    if _plugins is None:
        # Set first, since a plugin may call `register` while it is being imported.
        _plugins = _Plugins()
        try:
            _plugins.discover()
        except BaseException:
            _plugins = None
            raise
        _forget_catalog()
    return _plugins


def _forget_catalog() -> None:
    global _catalog  # noqa: PLW0603
    _catalog = None


def registry() -> Catalog:
    """Give what the plugins provide, finding them on the first call."""
    global _catalog  # noqa: PLW0603
    if (catalog := _catalog) is None:
        with _lock:
            catalog = _catalog = _discovered().catalog()
    return catalog


def register(plugin: object, name: str | None = None) -> None:
    """Add a plugin at run time: a module or object with functions marked `@hookimpl`."""
    with _lock:
        plugins = _discovered()
        plugins.add(plugin, name)
        try:
            plugins.catalog()
        except PluginError:
            plugins.remove(plugin)
            raise
        _forget_catalog()


def unregister(plugin: object) -> None:
    """Remove a plugin that `register` added."""
    with _lock:
        _discovered().remove(plugin)
        _forget_catalog()
