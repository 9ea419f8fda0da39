"""A loopback web server over a folder, with the habits that real ones have."""

import gzip
import hashlib
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class WebServer(ThreadingHTTPServer):
    """`ranges` is "honoured", "ignored", "gzipped" (and ignored), "capped" or "misplaced"."""

    request_queue_size = 256

    def __init__(self, folder, ranges):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.ranges = folder, ranges
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.allows = lambda target: True
        self.faults = []
        """What the next requests meet: a status, or "cut" for half of the body."""

    def handle_error(self, *_):
        """Clients hang up once they have the bytes that they want."""


@contextmanager
def web_server(folder, ranges="honoured"):
    with WebServer(folder, ranges) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = urlsplit(self.path).path
        file = self.server.folder / unquote(path).lstrip("/")
        fault = self.server.faults.pop(0) if self.server.faults else None
        if isinstance(fault, int):
            self.reply(fault)
        elif not self.server.allows(self.path):
            self.reply(403)
        elif file.is_file():
            self.reply(*self.part_of(file.read_bytes()), cut=fault == "cut")
        elif not file.is_dir():
            self.reply(404)
        elif path.endswith("/"):
            self.reply(200, {}, b"<html>Welcome</html>")
        else:
            self.reply(301, {"Location": f"{path}/"})

    def part_of(self, data):
        ranges, headers = self.server.ranges, {"ETag": hashlib.sha256(data).hexdigest()}
        if ranges == "ignored":
            return 200, headers, data
        if ranges == "gzipped":
            return 200, headers | {"Content-Encoding": "gzip"}, gzip.compress(data, 1)
        first, last = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"]).groups()
        start = int(first) + (ranges == "misplaced")
        stop = min(int(last or len(data)) + 1, len(data))
        if ranges == "capped":
            stop = min(stop, start + 30_000)
        if start >= len(data):
            return 416, headers, b""
        headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(data)}"
        return 206, headers, data[start:stop]

    def reply(self, status, headers=None, body=b"", cut=False):
        self.send_response_only(status)
        for name, value in {**(headers or {}), "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body[: len(body) // 2] if cut else body)
