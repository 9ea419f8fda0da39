"""A transport that stands in front of the others, to count storage calls and to fail them."""

import threading
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple, Self, cast

from tensorstore_py.plugin import Store, Transport, connect_after
from tensorstore_py.testing._support import registered


class StorageCall(NamedTuple):
    number: int
    """Its place in `FaultyTransport.calls`."""
    method: str
    path: str


class FaultyTransport(Transport):
    """Within its `with` block, every URL is opened as usual, and its store is watched.

    `before` and `after` run on the caller's thread, around each call to a store, and may raise
    or block. An error from `after` is a lost reply: the call has taken effect.
    """

    name = "faulty"
    priority = 1_000_000

    def __init__(
        self,
        *,
        before: Callable[[StorageCall], object] = lambda call: None,
        after: Callable[[StorageCall], object] = lambda call: None,
    ) -> None:
        self.before = before
        self.after = after
        self.calls: list[StorageCall] = []
        self._lock = threading.Lock()
        self._registration = ExitStack()

    def __enter__(self) -> Self:
        self._registration.enter_context(registered("tensorstore_transports", self, ()))
        return self

    def __exit__(self, *_: object) -> None:
        self._registration.close()

    def connect(self, url: str, storage_options: Mapping[str, Any]) -> tuple[Store, str] | None:
        store, path = connect_after(self, url, storage_options)
        return cast(Store, _Watched(store, self._call)), path

    def _call(self, method: Callable[..., Any], name: str, path: str) -> Any:
        with self._lock:
            call = StorageCall(len(self.calls), name, path)
            self.calls.append(call)
        self.before(call)
        result = method()
        self.after(call)
        return result


@Store.register
class _Watched:
    """Forwards by name, so that it has whatever a `Store` has."""

    def __init__(self, store: Store, call: Callable[[Callable[[], Any], str, str], Any]) -> None:
        self._store = store
        self._call = call

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._store, name)
        if name == "url" or not callable(getattr(Store, name, None)):
            return member

        def watched(path: str, *args: Any, **kwargs: Any) -> Any:
            return self._call(lambda: member(path, *args, **kwargs), name, path)

        return watched
