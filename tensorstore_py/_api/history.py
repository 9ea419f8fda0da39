"""Lists a checkpoint's versions."""

from tensorstore_py._api.opening import StorageOptions, Url
from tensorstore_py._engine import roots
from tensorstore_py._errors import ArgumentError, NotFoundError
from tensorstore_py.plugin import Location, Probe
from tensorstore_py.plugin._source import Version


def history(url: Url, *, storage_options: StorageOptions = None) -> list[Version]:
    """Give the versions that a checkpoint keeps, oldest first."""
    location = Location.of(url, storage_options)
    document = roots.our_document(Probe(location))
    if document is None:
        raise NotFoundError(f"there is no checkpoint with versions at {location.url}")
    if document.kind != "root":
        raise ArgumentError(f"{location.url} is one {document.kind}; pass the checkpoint's own URL")
    entries = roots.as_root(document, location).versions
    return [roots.version_of(entry, location / entry.id) for entry in entries]
