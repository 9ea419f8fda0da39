"""A loopback proxy that makes MinIO feel like S3, and counts what passes.

It runs in a process of its own and splices sockets, so that it takes little of the CPU.
"""

import fcntl
import multiprocessing
import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

_LATENCY = 0.030
_BYTES_PER_SECOND = 90e6
_PIECE = 1 << 20
_REQUEST_STARTS = (b"GET /", b"PUT /", b"HEAD ", b"POST ", b"DELET")


@dataclass(frozen=True)
class Link:
    endpoint: str
    counters: Any

    def totals(self) -> tuple[int, int]:
        """Give the requests and the bytes so far."""
        return self.counters[0], self.counters[1]


@contextmanager
def slow_link(upstream: str) -> Iterator[Link]:
    context = multiprocessing.get_context("spawn")
    counters = context.Array("q", 2)
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        address = urlsplit(upstream).hostname, urlsplit(upstream).port
        process = context.Process(target=_serve, args=(listener, address, counters), daemon=True)
        process.start()
        try:
            yield Link(f"http://127.0.0.1:{listener.getsockname()[1]}", counters)
        finally:
            process.kill()


def _serve(listener: socket.socket, upstream: tuple[str, int], counters: Any) -> None:
    while True:
        client, server = listener.accept()[0], socket.create_connection(upstream)
        for end in (client, server):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        threading.Thread(target=_pump, args=(client, server, counters, True), daemon=True).start()
        threading.Thread(target=_pump, args=(server, client, counters, False), daemon=True).start()


def _pump(source: socket.socket, sink: socket.socket, counters: Any, has_requests: bool) -> None:
    outlet, inlet = os.pipe()
    with suppress(OSError):
        fcntl.fcntl(inlet, fcntl.F_SETPIPE_SZ, _PIECE)
    free_at = 0.0
    with suppress(OSError):
        while head := source.recv(5, socket.MSG_PEEK):
            is_request = has_requests and head in _REQUEST_STARTS
            if is_request:
                time.sleep(_LATENCY)
            left = count = os.splice(source.fileno(), inlet, _PIECE)
            free_at = max(free_at, time.monotonic()) + count / _BYTES_PER_SECOND
            if (wait := free_at - time.monotonic()) > 0.001:
                time.sleep(wait)
            with counters.get_lock():
                counters[0] += is_request
                counters[1] += count
            while left:
                left -= os.splice(outlet, sink.fileno(), left)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)
    os.close(outlet)
    os.close(inlet)
