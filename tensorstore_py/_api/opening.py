"""Finds the source behind a URL."""

import os
from collections.abc import Callable, Mapping
from typing import Any, Protocol, TypeAlias, TypeVar

from tensorstore_py._errors import (
    ArgumentError,
    NotFoundError,
    UnsupportedError,
    VersionReplacedError,
)
from tensorstore_py.plugin import Location, Probe, Source
from tensorstore_py.plugin._registry import registry


class Filesystem(Protocol):
    """An fsspec filesystem."""

    def cat_file(self, path: str) -> Any: ...


Url: TypeAlias = str | os.PathLike[str]
StorageOptions: TypeAlias = Mapping[str, Any] | Filesystem | None

_T = TypeVar("_T")
_MAX_RESTARTS = 8


def is_url(value: object) -> bool:
    return isinstance(value, str | os.PathLike)


def check_tag(tag: object) -> None:
    if tag is not None and (not isinstance(tag, str) or not tag):
        raise ArgumentError(f"a tag must be a string that is not empty, not {tag!r}")


def open_source(url: Url, storage_options: StorageOptions, tag: str | None) -> Source:
    check_tag(tag)
    probe = Probe(Location.of(url, storage_options), tag)
    for format_ in registry().formats:
        if (source := format_.open(probe)) is not None:
            if tag is not None and (source.version is None or source.version.tag != tag):
                raise NotFoundError(f"{source.url} has no version tagged {tag!r}")
            return source
    if probe.head is None and not probe.names:
        raise NotFoundError(f"there is no checkpoint at {probe.location.url}")
    if probe.head is None:
        held = ", ".join(map(repr, sorted(probe.names)[:5]))
        raise NotFoundError(
            f"there is no checkpoint at {probe.location.url}; the folder holds {held}"
        )
    known = ", ".join(format_.name for format_ in registry().formats)
    raise UnsupportedError(
        f"{probe.location.url} is in none of the known formats: {known}{registry().failure_note()}"
    )


def restarting(attempt: Callable[[], _T]) -> _T:
    """Start over, a bounded number of times, when a save replaces the version being read."""
    for _ in range(_MAX_RESTARTS):
        try:
            return attempt()
        except VersionReplacedError:
            continue
    return attempt()
