"""Reaches every URL that fsspec can, with the best store that we have for its filesystem."""

from collections.abc import Mapping
from importlib import import_module
from typing import Any

from tensorstore_py._errors import ArgumentError, MissingDependencyError, suggest
from tensorstore_py._transports.generic import FsspecStore
from tensorstore_py._transports.s3 import S3Store
from tensorstore_py.plugin import Store, Transport

_S3 = ("s3", "s3a")
_EXTRAS = dict.fromkeys(_S3, "s3")


class FsspecTransport(Transport):
    name = "fsspec"

    def connect(self, url: str, storage_options: Mapping[str, Any]) -> tuple[Store, str]:
        fsspec = import_module("fsspec")
        protocol = url.partition("://")[0]
        _require_filesystem(fsspec, protocol)
        if protocol in _S3:
            options = {"use_listings_cache": False, **S3Store.tuned(storage_options)}
            filesystem, path = fsspec.url_to_fs(url, **options)
            if not path:
                raise ArgumentError(f"{url} names no bucket")
            return S3Store(filesystem), path
        filesystem, path = fsspec.url_to_fs(url, **storage_options)
        return FsspecStore(filesystem), path.rstrip("/")


def _require_filesystem(fsspec: Any, protocol: str) -> None:
    try:
        fsspec.get_filesystem_class(protocol)
    except ValueError:
        hint = suggest(protocol.lower(), fsspec.available_protocols())
        raise ArgumentError(f"unknown protocol {protocol!r} in the URL{hint}") from None
    except ImportError as error:
        extra = _EXTRAS.get(protocol)
        remedy = f"pip install 'tensorstore-py[{extra}]'" if extra else error
        raise MissingDependencyError(f"{protocol}:// needs another package: {remedy}") from error
