"""The event loop for our S3 clients. Unlike fsspec's, it outlasts a fork and the main thread."""

import asyncio
import os
import selectors
import threading
from collections.abc import Callable
from functools import cache
from typing import Any

# A forked child shares its parent's epoll set. On closing the connections that it inherited,
# it would take them out of that set, and the parent's next requests would hang.
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)


class _Loop(asyncio.SelectorEventLoop):
    def run_in_executor(  # type: ignore[override]
        self, executor: Any, func: Callable[..., Any], *args: Any
    ) -> asyncio.Future[Any]:
        try:
            return super().run_in_executor(executor, func, *args)
        except RuntimeError:  # thread pools close as the main thread ends, before a last save
            future = self.create_future()
            try:
                future.set_result(func(*args))
            except Exception as error:
                future.set_exception(error)
            return future


def io_loop() -> asyncio.AbstractEventLoop:
    return _loop_of(os.getpid())  # a forked child lacks the thread that ran its parent's


@cache
def _loop_of(pid: int) -> _Loop:
    loop = _Loop(_Selector())
    threading.Thread(target=loop.run_forever, name="tensorstore_py.io", daemon=True).start()
    return loop
