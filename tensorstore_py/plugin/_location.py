"""A path in a store, with checked lengths and clear errors. All I/O goes through here."""

import os
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from datetime import datetime
from functools import partial
from importlib import import_module
from typing import Any, Self, TypeVar

from tensorstore_py._errors import (
    AccessError,
    ArgumentError,
    CorruptError,
    MissingDependencyError,
    NotFoundError,
    StorageError,
    TensorStoreError,
    UnsupportedError,
    blaming,
)
from tensorstore_py.plugin._cancellation import abandonable, stop_if_cancelled
from tensorstore_py.plugin._limits import DOCUMENT_BYTES
from tensorstore_py.plugin._registry import registry
from tensorstore_py.plugin._retries import retrying
from tensorstore_py.plugin._secrets import redact, scrub
from tensorstore_py.plugin._transport import Bytes, Store, Transport

_T = TypeVar("_T")

_USUAL_DOCUMENT_BYTES = 64 << 20

# Storage clients import this, which fails once the main thread has ended: too soon for a
# first save from `atexit`.
with suppress(RuntimeError):
    import_module("concurrent.futures.thread")


class GivenFilesystem(dict[str, Any]):
    """A filesystem object in place of options. Its items are those it was made with."""

    def __init__(self, filesystem: Any) -> None:
        super().__init__(filesystem.storage_options, arguments=filesystem.storage_args)
        self.filesystem = filesystem

    def __reduce__(self) -> tuple[Any, ...]:
        return GivenFilesystem, (self.filesystem,)


def connect(url: str, storage_options: Mapping[str, Any]) -> tuple[Store, str]:
    """Give the store of the first transport that accepts a URL, and the path within it."""
    return _connect(registry().transports, url, storage_options)


def connect_after(
    transport: Transport, url: str, storage_options: Mapping[str, Any]
) -> tuple[Store, str]:
    """Give what would serve a URL if this transport declined it, to wrap or to fall back on."""
    transports = registry().transports
    start = transports.index(transport) + 1 if transport in transports else 0
    rest = [each for each in transports[start:] if type(each) is not type(transport)]
    return _connect(rest, url, storage_options)


def _connect(
    transports: Iterable[Transport], url: str, storage_options: Mapping[str, Any]
) -> tuple[Store, str]:
    for transport in transports:
        if isinstance(storage_options, GivenFilesystem) and transport.name != "fsspec":
            continue  # it would go around the caller's object
        if opened := transport.connect(url, storage_options):
            return opened
    raise ArgumentError(f"no transport accepts {redact(url)}")


class _Connection:
    """A store that is opened anew in each process, since clients survive no fork or pickle."""

    def __init__(self, url: str, storage_options: Mapping[str, Any]) -> None:
        self.url = url
        self.storage_options = storage_options
        self.has_answered = False
        self._pid: int | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _Connection, (self.url, self.storage_options)

    @property
    def store(self) -> Store:
        if self._pid != os.getpid():
            self.open()
        return self._store

    def open(self) -> str:
        self._store, path = connect(self.url, self.storage_options)
        self._pid = os.getpid()
        return path

    def explain(self, error: Exception, action: str) -> TensorStoreError:
        """Turn whatever a store raised into one of our errors."""
        said = str(error) or type(error).__name__
        message = f"cannot {action}: {self._scrub(said)}"
        explained: TensorStoreError
        if isinstance(error, FileNotFoundError):
            explained = NotFoundError(f"cannot {action}: it does not exist")
        elif isinstance(error, PermissionError):
            explained = AccessError(f"{message}; check the credentials and permissions")
        elif isinstance(error, ImportError):
            explained = MissingDependencyError(message)
        elif isinstance(error, OSError) and error.errno:
            explained = StorageError(error.errno, message)
        else:
            explained = StorageError(message)
        # A traceback prints the causes too, so one that holds a secret is dropped.
        explained.__cause__ = None if self._leaks(error) else error
        return explained

    def _scrub(self, text: str) -> str:
        return scrub(text, self.url, self.storage_options)

    def _leaks(self, error: BaseException | None) -> bool:
        seen = set()
        while error is not None and id(error) not in seen:
            if self._scrub(str(error)) != str(error):
                return True
            seen.add(id(error))
            error = error.__cause__ or error.__context__
        return False


class _Held(_Connection):
    """A store that no URL leads to. It pickles itself, and is the same in every process."""

    def __init__(self, store: Store) -> None:
        super().__init__(store.url(""), {})
        self._store = store

    def __reduce__(self) -> tuple[Any, ...]:
        return _Held, (self._store,)

    def open(self) -> str:
        return ""


class Location:
    """A file or folder. `location / "name"` is a child. It pickles and survives a fork."""

    __slots__ = ("_connection", "_path")

    def __init__(self, connection: _Connection, path: str) -> None:
        self._connection = connection
        self._path = path

    @classmethod
    def of(cls, url: object, storage_options: object = None) -> Self:
        """Find the transport for a URL or a path, given options or an fsspec filesystem."""
        text = _url_text(url)
        connection = _Connection(text, _options(url, storage_options))
        try:
            path = connection.open()
        except TensorStoreError:
            raise
        except Exception as error:
            explained = connection.explain(error, f"open {redact(text)}")
            raise explained from explained.__cause__
        return cls(connection, path)

    @classmethod
    def within(cls, store: Store) -> Self:
        """Give the top of a store that no transport made."""
        return cls(_Held(store), "")

    def __truediv__(self, name: str) -> "Location":
        if "\\" in name or "\0" in name or {"", ".", ".."} & set(name.split("/")):
            raise CorruptError(f"the stored name {name!r} leads outside {self.url}")
        prefix = self._path if self._path[-1:] in ("", "/") else f"{self._path}/"
        return Location(self._connection, prefix + name)

    def __repr__(self) -> str:
        return f"Location({self.url!r})"

    @property
    def parent(self) -> "Location":
        folder, slash, _ = self._path.rpartition("/")
        return Location(self._connection, folder or slash)

    @property
    def name(self) -> str:
        return self._path.rpartition("/")[2]

    @property
    def url(self) -> str:
        """The URL, without credentials."""
        return redact(self.store.url(self._path))

    @property
    def store(self) -> Store:
        """The store, for its `concurrency`, `request_size` and `max_gap`."""
        return self._connection.store

    def read(self, start: int, stop: int) -> Bytes:
        """Give exactly these bytes. An object that ends too soon is a `CorruptError`."""
        if start == stop:
            return b""
        return self._exactly(lambda path: self.store.read(path, start, stop), start, stop)

    def read_into(self, start: int, scratch: memoryview) -> Bytes:
        """Like `read`, for `len(scratch)` bytes. The result may be a view of `scratch`."""
        if not scratch:
            return b""
        stop = start + len(scratch)
        return self._exactly(lambda path: self.store.read_into(path, start, scratch), start, stop)

    def read_at_most(self, limit: int) -> Bytes:
        """Give the object's first `limit` bytes, or all of a shorter one."""
        return self._call("read", self.store.read, 0, limit)

    def read_document(self) -> bytes:
        """Give a whole metadata file."""
        data = self.read_at_most(_USUAL_DOCUMENT_BYTES)
        if len(data) == _USUAL_DOCUMENT_BYTES:  # ask first, so that a refusal is quick
            with blaming(f"cannot open {self.url}"):
                DOCUMENT_BYTES.check(self.size())
            data = self.read_at_most(DOCUMENT_BYTES.most)
        return bytes(data)

    def read_if_present(self) -> bytes | None:
        """Give a whole metadata file, if it is there."""
        try:
            return self.read_document()
        except NotFoundError:
            return None

    def size(self) -> int:
        return self._call("read", self.store.size)

    def revision(self) -> str | None:
        return self._call("read", self.store.revision)

    def modified(self) -> datetime | None:
        """Give when the object was last written, if the filesystem can say."""
        return self._call("read", self.store.modified)

    def map(self) -> memoryview | None:
        return self._call("read", self.store.map)

    def list_folder(self) -> list[str]:
        return self._call("list", self.store.list_folder)

    def write(self, data: Bytes) -> None:
        self._call("write", self.store.write, data)

    def write_parts(self, make_parts: Callable[[], Iterable[Bytes]]) -> None:
        """Write an object in parts, which are made anew for each attempt."""
        self._call("write", lambda path: self.store.write_parts(path, make_parts()))

    def write_stream(self, parts: Iterable[Bytes]) -> None:
        """Write a file of any size, which replaces the old one only once it is whole."""
        self._call("write", self.store.write_stream, parts, once=True)

    def read_for_swap(self) -> tuple[bytes, object]:
        data, token = self._call("read", self.store.read_for_swap)
        return bytes(data), token

    def swap(self, data: bytes, token: object, *, durable: bool) -> bool:
        """Try once, since only the caller can tell whether a failed swap took effect."""
        swap = partial(self.store.swap, durable=durable)
        return self._call("replace", swap, data, token, once=True)

    def sync(self) -> None:
        # Once, since a second attempt may succeed over data that the first has lost.
        self._call("sync", self.store.sync, once=True)

    def delete(self) -> None:
        """Delete the object, if it exists."""
        self._call("delete", self.store.delete)

    def delete_folder(self) -> None:
        self._call("delete", self.store.delete_folder)

    def _call(self, verb: str, method: Callable[..., _T], *args: Any, once: bool = False) -> _T:
        connection, request = self._connection, partial(method, self._path, *args)
        try:
            if once:
                stop_if_cancelled()
                return request()
            result = retrying(partial(abandonable, request), has_answered=connection.has_answered)
        except (TensorStoreError, MemoryError):
            raise
        except Exception as error:
            explained = connection.explain(error, f"{verb} {self.url}")
            raise explained from explained.__cause__
        connection.has_answered = True
        return result

    def _exactly(self, read: Callable[[str], Bytes], start: int, stop: int) -> Bytes:
        def request(path: str) -> Bytes:
            if len(data := read(path)) == stop - start:
                return data
            problem = f"bytes {start} to {stop} were asked for, and {len(data)} came"
            if len(data) < stop - start and self.store.size(path) >= stop:
                raise ConnectionError(problem)  # the reply was cut short, and not the object
            raise CorruptError(f"{self.url} is cut short or was changed: {problem}")

        return self._call("read", request)


def _options(url: object, given: object) -> Mapping[str, Any]:
    fsspec = sys.modules.get("fsspec")  # whoever holds a filesystem has imported it
    if isinstance(given, getattr(fsspec, "AbstractFileSystem", ())):
        return GivenFilesystem(given)
    if not isinstance(given, Mapping | None):
        raise UnsupportedError(
            f"storage_options must be a mapping or an fsspec filesystem, not {type(given).__name__}"
        )
    own_options = getattr(url, "storage_options", {})  # as a UPath has
    return {**own_options, **(given or {})}


def _url_text(url: object) -> str:
    # Path-like objects for remote files, such as UPath, keep their protocol only in str().
    remote = getattr(url, "protocol", None) and hasattr(url, "storage_options")
    text = str(url) if remote else os.fspath(url) if isinstance(url, os.PathLike) else url
    if not isinstance(text, str):
        raise UnsupportedError(f"expected a URL or a path, not {type(url).__name__}")
    if not text.strip():
        raise ArgumentError("the URL is empty")
    return text
