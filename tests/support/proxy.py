"""A loopback proxy that records what a server is asked and what it sends."""

import http.client
import sys
import threading
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


@dataclass(frozen=True)
class Exchange:
    method: str
    path: str
    uploaded: int
    downloaded: int


class Traffic(list):
    """The exchanges so far."""

    @property
    def downloaded(self):
        return sum(exchange.downloaded for exchange in self)


class Proxy(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream = urlsplit(upstream).netloc
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.traffic = Traffic()
        self.before_request = lambda method, path: None
        """Called on the request's own thread, so it may hold the request up."""
        self.refusal = lambda method, path: None
        """May give a status to answer with, in place of asking the server."""
        self.loses_reply = lambda method, path: False
        """Asked once the server has answered. If true, the client is cut off instead."""
        self.cuts_body = lambda method, path: False
        """Likewise. If true, the client gets the headers and half of the body."""

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):  # a client may give up
            super().handle_error(request, client_address)

    def record(self):
        """Start a new count."""
        self.traffic = Traffic()
        return self.traffic


@contextmanager
def proxy_to(upstream):
    with Proxy(upstream) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def forward(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.before_request(self.command, self.path)
        if status := self.server.refusal(self.command, self.path):
            self.send_response_only(status)
            self.send_header("Content-Length", 0)
            self.end_headers()
            return
        upstream = http.client.HTTPConnection(self.server.upstream)
        try:
            # The Host header goes on unchanged, since the signature covers it.
            upstream.request(self.command, self.path, body or None, dict(self.headers))
            reply = upstream.getresponse()
            content = reply.read()
        finally:
            upstream.close()
        exchange = Exchange(self.command, unquote(self.path), len(body), len(content))
        self.server.traffic.append(exchange)
        if self.server.loses_reply(self.command, self.path):
            self.close_connection = True
            return
        self.send_response_only(reply.status)
        for name, value in reply.getheaders():
            if name.lower() not in ("transfer-encoding", "connection", "content-length"):
                self.send_header(name, value)
        length = reply.getheader("Content-Length", 0) if self.command == "HEAD" else len(content)
        self.send_header("Content-Length", length)
        self.end_headers()
        if self.server.cuts_body(self.command, self.path):
            content, self.close_connection = content[: len(content) // 2], True
        self.wfile.write(content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward
