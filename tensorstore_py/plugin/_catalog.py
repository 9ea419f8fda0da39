"""What the loaded plugins provide, and look-ups whose misses say what to do."""

from collections.abc import Iterable, Mapping
from typing import Any

from tensorstore_py._errors import ArgumentError, MissingDependencyError, PluginError, suggest
from tensorstore_py.plugin._backend import Backend
from tensorstore_py.plugin._codec import Codec
from tensorstore_py.plugin._source import Format
from tensorstore_py.plugin._transport import Transport


class Catalog:
    """An unchanging snapshot, so that readers need no lock."""

    def __init__(self, provided: Mapping[str, Iterable[Any]], failures: Mapping[str, str]) -> None:
        # Later plugins come first, so that one can claim a subclass of another's tensors.
        items = [(plugin, item) for plugin in reversed(list(provided)) for item in provided[plugin]]
        self.failures = dict(failures)
        self._backends: dict[str, Backend] = _by_name(items, Backend, "backend")
        self._codecs: dict[str, Codec] = _by_name(items, Codec, "codec")
        formats: Iterable[Format] = _by_name(items, Format, "source").values()
        transports = [item for _, item in items if isinstance(item, Transport)]
        self.backends = list(dict.fromkeys(self._backends.values()))
        self.codecs = list(dict.fromkeys(self._codecs.values()))
        self.formats = sorted(formats, key=lambda format_: -format_.priority)
        self.transports = sorted(transports, key=lambda transport: -transport.priority)

    def backend(self, name: object) -> Backend:
        backend = self._backends.get(name.lower()) if isinstance(name, str) else None
        if backend is None:
            raise ArgumentError(self._unknown("backend", name, self._backends))
        if not backend.is_installed():
            raise MissingDependencyError(
                f"the {backend.name} backend needs a package that is not installed:"
                f" pip install 'tensorstore-py[{backend.name}]'"
            )
        return backend

    def default_backend(self, recorded: str | None) -> Backend:
        """Give the backend that saved a tensor, or numpy where that cannot be had."""
        backend = self._backends.get(recorded or "numpy")
        return backend if backend and backend.is_installed() else self._backends["numpy"]

    def codec(self, name: object) -> Codec:
        codec = self._codecs.get(name.lower()) if isinstance(name, str) else None
        if codec is None:
            raise ArgumentError(self._unknown("compression", name, self._codecs))
        return codec

    def stored_codec(self, zarr_name: str) -> Codec:
        for codec in reversed(self._codecs.values()):
            if codec.zarr_name == zarr_name:
                return codec
        raise MissingDependencyError(
            f"it is compressed with the codec {zarr_name!r}, which no installed plugin provides"
            f"{self.failure_note()}"
        )

    def failure_note(self) -> str:
        """Give a clause on the plugins that failed to load, for errors that they may explain."""
        return "".join(
            f" (plugin {name!r} failed to load: {why})" for name, why in self.failures.items()
        )

    def _unknown(self, kind: str, name: object, known: Mapping[str, object]) -> str:
        return (
            f"unknown {kind} {name!r}: choose from {', '.join(sorted(known))}"
            f"{suggest(str(name), known)}{self.failure_note()}"
        )


def _by_name(items: list[tuple[str, Any]], kind: type, noun: str) -> dict[str, Any]:
    found: dict[str, Any] = {}
    providers: dict[str, str] = {}
    for plugin, item in items:
        if not isinstance(item, kind):
            continue
        for name in map(str.lower, _names_of(item)):
            if name in found:
                raise PluginError(
                    f"plugins {plugin!r} and {providers[name]!r} both provide a {noun} called"
                    f" {name!r}: uninstall one, or leave it out of TENSORSTORE_PY_PLUGINS"
                )
            found[name], providers[name] = item, plugin
    return found


def _names_of(item: Any) -> tuple[str, ...]:
    return (item.name, *getattr(item, "aliases", ()))
