"""Rebuilds a damaged or missing root from the versions that it listed."""

import logging
from functools import partial

from tensorstore_py._api.opening import StorageOptions, Url
from tensorstore_py._api.upkeep import history
from tensorstore_py._engine.scheduler import Limits, run_tasks
from tensorstore_py._engine.swaps import Swapper
from tensorstore_py._errors import CorruptError, NotFoundError, add_context
from tensorstore_py._layout.documents import DOCUMENT_NAME, parsing, unseal
from tensorstore_py._layout.manifest import Manifest
from tensorstore_py._layout.names import is_version_id
from tensorstore_py._layout.root import Root, VersionEntry
from tensorstore_py.plugin import Location, Task
from tensorstore_py.plugin._source import Version

_logger = logging.getLogger("tensorstore_py")


def repair(url: Url, *, storage_options: StorageOptions = None) -> list[Version]:
    """List every complete version in a new root, by the times of their saves. Give the history.

    A sound root is left as it is, and nothing is deleted.
    """
    location = Location.of(url, storage_options)
    swapper = Swapper(location)
    while True:
        try:
            token = (location / DOCUMENT_NAME).read_for_swap()[1]
        except NotFoundError:
            token = None
        try:
            return history(url, storage_options=storage_options)
        except CorruptError as error:
            folders = [location / name for name in filter(is_version_id, location.list_folder())]
            if not folders:
                add_context(error, after="; there are no versions to rebuild it from")
                raise
        entries = sorted(filter(None, map(_entry_if_complete, folders)), key=lambda e: e.time)
        swapper.swap(Root(versions=tuple(entries)).encode(), token)


def _entry_if_complete(folder: Location) -> VersionEntry | None:
    file = folder / DOCUMENT_NAME
    try:
        document = unseal(file.read_document(), file.url)
        with parsing(file.url):
            manifest = Manifest.from_document(document)
        if manifest.entry.id != folder.name:
            raise CorruptError(f"{file.url} belongs to another version")
        tasks = (
            Task(partial(_require, folder / name, [shard.key for shard in array.grid.shards()]))
            for name, array in manifest.contents.arrays.items()
        )
        run_tasks(tasks, Limits.of(None, None, folder.store.concurrency))
    except (CorruptError, NotFoundError) as error:
        _logger.warning("%s is left out, and `gc` will delete it: %s", folder.url, error)
        return None
    return manifest.entry


def _require(array: Location, shards: list[str]) -> None:
    for key in sorted(set(shards) - set(array.list_folder())):
        raise CorruptError(f"{(array / key).url} is missing")
