"""Reaches every URL that fsspec can, with the best store that we have for its filesystem."""

from collections.abc import Mapping
from importlib import import_module
from typing import Any

from tensorstore_py._errors import ArgumentError, MissingDependencyError, suggest
from tensorstore_py._transports.generic import FsspecStore
from tensorstore_py._transports.s3 import S3Store
from tensorstore_py.plugin import Store, Transport
from tensorstore_py.plugin._secrets import url_secrets

_S3 = ("s3", "s3a")
_CACHES = ("blockcache", "cached", "filecache", "simplecache")
_EXTRAS = dict.fromkeys(_S3, "s3")


class FsspecTransport(Transport):
    name = "fsspec"

    def connect(self, url: str, storage_options: Mapping[str, Any]) -> tuple[Store, str]:
        fsspec = import_module("fsspec")
        first_link = url.partition("::")[0]
        protocol = first_link.partition("://")[0]
        filesystem_class = _filesystem_class(fsspec, protocol)
        if protocol in _CACHES:
            raise ArgumentError(f"{protocol} would hide later saves; leave it out of the URL")
        if protocol in _S3:
            from tensorstore_py._transports.loop import io_loop  # noqa: PLC0415 - asyncio is slow

            # Our tuning would otherwise displace what fsspec's own configuration says.
            options = fsspec.config.apply_config(filesystem_class, dict(storage_options))
            filesystem = filesystem_class(**{"loop": io_loop(), **S3Store.tuned(options)})
            return S3Store(filesystem), _s3_path(url)
        filesystem, path = fsspec.url_to_fs(url, **storage_options)
        return FsspecStore(filesystem, url.removeprefix(first_link)), path.rstrip("/")


def _s3_path(url: str) -> str:
    path = url.partition("://")[2].strip("/")
    if not path:
        raise ArgumentError(f"{url} names no bucket")
    if url_secrets(url):
        raise ArgumentError("an S3 URL takes no credentials; pass them in storage_options")
    return path


def _filesystem_class(fsspec: Any, protocol: str) -> Any:
    try:
        return fsspec.get_filesystem_class(protocol)
    except ValueError:
        hint = suggest(protocol.lower(), fsspec.available_protocols())
        raise ArgumentError(f"unknown protocol {protocol!r} in the URL{hint}") from None
    except ImportError as error:
        extra = _EXTRAS.get(protocol)
        remedy = f"pip install 'tensorstore-py[{extra}]'" if extra else error
        raise MissingDependencyError(f"{protocol}:// needs another package: {remedy}") from error
