"""obstore for the calls that move tensors, in front of the usual store for the rest."""

import logging
import re
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from datetime import datetime
from importlib import import_module
from typing import TypeVar

from tensorstore_py.plugin import Store
from tensorstore_py_obstore._clients import Clients

_T = TypeVar("_T")
_Bytes = bytes | bytearray | memoryview

_STATUS = re.compile(r"non-2xx status code: (\d+)")
_PASSING_STATUSES = {408, 429, 500, 502, 503, 504}
_MOST_MISHAPS = 3

_logger = logging.getLogger("tensorstore_py")


class FrontStore(Store):
    def __init__(
        self, protocol: str, clients: Clients, connect_usual: Callable[[], tuple[Store, str]]
    ) -> None:
        self._protocol = protocol
        self._clients = clients
        self._connect_usual = connect_usual
        self._connected: Store | None = None
        self._mishaps = 0
        self._obstore = import_module("obstore")

    @property
    def _usual(self) -> Store:
        if self._connected is None:  # a load never needs it
            self._connected = self._connect_usual()[0]
        return self._connected

    def url(self, path: str) -> str:
        return f"{self._protocol}://{path}"

    def read(self, path: str, start: int, stop: int | None) -> _Bytes:
        if not (key := _key(path)):
            raise FileNotFoundError(path)  # a bucket is no object

        def get() -> _Bytes:
            options = {"range": {"offset": start} if stop is None else (start, stop)}
            return memoryview(self._obstore.get(self._clients.reader, key, options=options).bytes())

        return self._either(get, lambda: self._usual.read(path, start, stop))

    def write(self, path: str, data: _Bytes) -> None:
        if self._clients.writer is None:
            self._usual.write(path, data)
            return
        self._either(
            lambda: self._obstore.put(self._clients.writer, _key(path), data, use_multipart=False),
            lambda: self._usual.write(path, data),
        )

    def _either(self, fast: Callable[[], _T], usual: Callable[[], _T]) -> _T:
        """The usual client follows redirects, and knows best what a failure means."""
        if self._mishaps >= _MOST_MISHAPS:
            return usual()
        try:
            result = _interruptibly(fast)
        except Exception as error:
            said = str(error).partition("Debug source")[0].strip()
            status = int(match[1]) if (match := _STATUS.search(said)) else None
            if status in _PASSING_STATUSES:
                raise ConnectionError(said) from None
            if status == 404 and "NoSuchKey" in said:
                raise FileNotFoundError(said) from None
            result = usual()
            self._mishaps += status != 416  # a range past the end is nobody's fault
            if self._mishaps == _MOST_MISHAPS:
                _logger.warning(
                    "obstore steps aside for %s:// after status %s", self._protocol, status
                )
        else:
            self._mishaps = 0
        return result

    def size(self, path: str) -> int:
        return self._usual.size(path)

    def revision(self, path: str) -> str | None:
        return self._usual.revision(path)

    def modified(self, path: str) -> datetime | None:
        return self._usual.modified(path)

    def list_folder(self, path: str) -> list[str]:
        return self._usual.list_folder(path)

    def write_stream(self, path: str, parts: Iterable[_Bytes]) -> None:
        self._usual.write_stream(path, parts)

    def read_for_swap(self, path: str) -> tuple[_Bytes, object]:
        return self._usual.read_for_swap(path)

    def swap(self, path: str, data: bytes, token: object, *, durable: bool) -> bool:
        return self._usual.swap(path, data, token, durable=durable)

    def delete(self, path: str) -> None:
        self._usual.delete(path)

    def delete_folder(self, path: str) -> None:
        self._usual.delete_folder(path)


def _key(path: str) -> str:
    return path.partition("/")[2]


def _interruptibly(request: Callable[[], _T]) -> _T:
    """Keep the main thread out of obstore, where it would not hear Ctrl-C."""
    main = threading.main_thread()
    if threading.current_thread() is not main or not main.is_alive():
        return request()
    outcome: Future[_T] = Future()

    def make() -> None:
        try:
            outcome.set_result(request())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=make, name="tensorstore_py.obstore", daemon=True).start()
    return outcome.result()
