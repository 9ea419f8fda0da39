"""Runs a server on a free loopback port for the length of a `with` block."""

import os
import socket
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from contextlib import contextmanager

IN_CI = os.environ.get("CI", "").lower() not in ("", "0", "false")
_START_SECONDS = 60
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def serving(command, ready_url, environment=None):
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(
            command, env=os.environ | (environment or {}), stdout=log, stderr=subprocess.STDOUT
        )
        try:
            deadline = time.monotonic() + _START_SECONDS
            while not _answers(ready_url):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise RuntimeError(f"{command[0]} did not start:\n{log.read().decode()}")
                time.sleep(0.05)
            yield
        finally:
            process.kill()
            process.wait()


def _answers(url):
    try:
        _direct.open(url, timeout=2).close()
    except OSError:
        return False
    return True
