"""What the loaded plugins provide, and look-ups whose misses say what to do."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from tensorstore_py._errors import ArgumentError, MissingDependencyError, PluginError, suggest
from tensorstore_py.plugin._backend import Backend
from tensorstore_py.plugin._codec import Codec
from tensorstore_py.plugin._source import Format
from tensorstore_py.plugin._transport import Transport

ALLOWED_VARIABLE = "TENSORSTORE_PY_PLUGINS"

_Provided = list[tuple[str, Any]]
"""Objects, each after the name of its plugin."""


class Catalog:
    """An unchanging snapshot, so that readers need no lock."""

    def __init__(self, provided: Mapping[str, Iterable[Any]], absences: Iterable[str]) -> None:
        # Later plugins come first, so that one can claim a subclass of another's tensors.
        items = [(plugin, item) for plugin in reversed(list(provided)) for item in provided[plugin]]
        backends, codecs = _of_kind(items, Backend), _of_kind(items, Codec)
        formats, transports = _of_kind(items, Format), _of_kind(items, Transport)
        self.absences = tuple(absences)
        self._backends: dict[str, Backend] = _index(backends, "a backend called", _names)
        self._codecs: dict[str, Codec] = _index(codecs, "a codec called", _names)
        self._stored: dict[str, Codec] = _index(codecs, "a codec with the Zarr name", _zarr_names)
        _index(formats, "a source called", _names)
        self.backends: list[Backend] = [backend for _, backend in backends]
        self.codecs: list[Codec] = [codec for _, codec in codecs]
        self.formats: list[Format] = _by_priority(formats)
        self.transports: list[Transport] = _by_priority(transports)

    def backend(self, name: object) -> Backend:
        backend = self._backends.get(name.lower()) if isinstance(name, str) else None
        if backend is None:
            raise ArgumentError(self._unknown("backend", name, self._backends))
        if not backend.is_installed():
            has_extra = type(backend).__module__.startswith("tensorstore_py.")
            remedy = f": pip install 'tensorstore-py[{backend.name}]'" if has_extra else ""
            raise MissingDependencyError(
                f"the {backend.name} backend needs a package that is not installed{remedy}"
            )
        return backend

    def default_backend(self, recorded: str | None) -> Backend:
        """Give the backend that saved a tensor, or numpy where that cannot be had."""
        backend = self._backends.get((recorded or "numpy").lower())
        return backend if backend and backend.is_installed() else self._backends["numpy"]

    def codec(self, name: object) -> Codec:
        codec = self._codecs.get(name.lower()) if isinstance(name, str) else None
        if codec is None:
            raise ArgumentError(self._unknown("compression", name, self._codecs))
        return codec

    def stored_codec(self, zarr_name: str) -> Codec:
        if zarr_name not in self._stored:
            raise MissingDependencyError(
                f"it needs the codec {zarr_name!r}: install a plugin that provides it"
                f"{self.failure_note()}"
            )
        return self._stored[zarr_name]

    def failure_note(self) -> str:
        """Give a clause on the plugins that did not load, for errors that they may explain."""
        return "".join(f" ({absence})" for absence in self.absences)

    def _unknown(self, kind: str, name: object, known: Mapping[str, object]) -> str:
        return (
            f"unknown {kind} {name!r}: choose from {', '.join(sorted(known))}"
            f"{suggest(str(name), known)}{self.failure_note()}"
        )


def _of_kind(items: _Provided, kind: type) -> _Provided:
    return [(plugin, item) for plugin, item in items if isinstance(item, kind)]


def _index(items: _Provided, what: str, names: Callable[[Any], list[str]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    providers: dict[str, str] = {}
    for plugin, item in items:
        for name in dict.fromkeys(names(item)):
            if name in found:
                raise PluginError(
                    f"plugins {plugin!r} and {providers[name]!r} both provide {what} {name!r}:"
                    f" remove one, or list only the plugins that you want in {ALLOWED_VARIABLE}"
                )
            found[name], providers[name] = item, plugin
    return found


def _names(item: Any) -> list[str]:
    return [name.lower() for name in (item.name, *getattr(item, "aliases", ()))]


def _zarr_names(codec: Codec) -> list[str]:
    return [] if codec.zarr_name is None else [codec.zarr_name]


def _by_priority(items: _Provided) -> list[Any]:
    return sorted((item for _, item in items), key=lambda item: -item.priority)
