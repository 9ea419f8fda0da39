"""Saves a tree as a new version of a checkpoint."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from functools import partial
from typing import Any

from tensorstore_py._api.lazy import frameworks
from tensorstore_py._api.opening import StorageOptions, Url, check_tag, is_url
from tensorstore_py._api.save_options import ArrayOptions, ChunksOption, CompressionOption
from tensorstore_py._engine import roots
from tensorstore_py._engine.commit import Commit, Policy
from tensorstore_py._engine.scheduler import Limits, positive, run_tasks
from tensorstore_py._engine.writer import ArrayWriter, write_tasks
from tensorstore_py._errors import UnsupportedError
from tensorstore_py._layout.documents import DOCUMENT_NAME
from tensorstore_py._layout.manifest import Manifest, StoredTensor
from tensorstore_py._layout.names import ArrayNamer, new_version_id
from tensorstore_py._layout.root import VersionEntry
from tensorstore_py._tree import encoding
from tensorstore_py._tree.flatten import Flattener, plain
from tensorstore_py.plugin import Location, Task
from tensorstore_py.plugin._source import Version

_SYNCS_IN_FLIGHT = 32  # a journal commits many of them at once


def save(
    obj: Any,
    url: Url,
    *,
    compression: CompressionOption = None,
    chunks: ChunksOption = None,
    metadata: Mapping[str, Any] | None = None,
    tag: str | None = None,
    keep: int | None = None,
    overwrite: bool = True,
    durable: bool = True,
    storage_options: StorageOptions = None,
    concurrency: int | None = None,
    memory_budget: int | None = None,
) -> Version:
    """Save a tree of tensors and plain values. Readers see the old version or the new, whole.

    Args:
        obj: A tensor, a dataclass, anything with `state_dict()`, or containers of those.
        url: A folder, local or on any fsspec filesystem.
        compression: A codec's name, a `Compress`, or a mapping of name patterns to either.
        chunks: A tile shape for the tensors with that many dimensions, or a mapping of name
            patterns to tile shapes.
        metadata: Plain values to show as `Checkpoint.metadata`.
        tag: The slot to save to. Each tag holds one version, and so does no tag.
        keep: Join the rotation of versions saved with `keep`, of which this many stay.
        overwrite: If false, refuse to replace the version in the slot.
        durable: On a disk, sync everything before the commit.
        storage_options: Passed to the filesystem.
        concurrency: The most requests in flight.
        memory_budget: The most bytes to hold beyond the tensors themselves.
    """
    if is_url(obj):
        raise UnsupportedError("save(obj, url) takes the object first, and got a URL there")
    check_tag(tag)
    policy = Policy(positive(keep, "keep"), overwrite, durable)
    options = ArrayOptions(compression, chunks)
    flattener = Flattener(frameworks(), ArrayNamer().name)
    tree = flattener.flatten(obj, (), Any, options.default_compression)
    leaves = flattener.leaves
    options.check_patterns(list(leaves.values()))
    arrays = {key: options.array_for(leaf) for key, leaf in leaves.items()}

    time = datetime.now(UTC)
    nbytes = sum(leaf.info.nbytes for leaf in leaves.values())
    entry = VersionEntry(new_version_id(time), tag, time, nbytes, rotating=keep is not None)
    tensors = {
        key: StoredTensor(arrays[key][0], leaf.info.backend, leaf.info.variant)
        for key, leaf in leaves.items()
    }
    manifest = Manifest(entry, tensors, encoding.encode(tree), _encode_metadata(metadata))

    location = Location.of(url, storage_options)
    limits = Limits.of(concurrency, memory_budget, location.store.concurrency)
    commit = Commit(location, entry, policy)
    writers = [
        ArrayWriter(commit.folder / key, *arrays[key], partial(leaf.backend.to_numpy, leaf.tensor))
        for key, leaf in leaves.items()
    ]
    commit.run(partial(_write_version, commit.folder, manifest.encode(), writers, limits, durable))
    return roots.version_of(entry, commit.folder)


def _encode_metadata(metadata: object) -> Any:
    if not isinstance(metadata, Mapping | None):
        raise UnsupportedError(f"metadata must be a mapping, not {type(metadata).__name__}")
    return encoding.encode(plain(dict(metadata or {}), ("<metadata>",)))


def _write_version(
    folder: Location, manifest: bytes, writers: Sequence[ArrayWriter], limits: Limits, durable: bool
) -> None:
    run_tasks(write_tasks(writers, limits.concurrency), limits)
    document = folder / DOCUMENT_NAME
    document.write(manifest)  # last, so that a folder which has it is complete
    if durable:
        written = [place for writer in writers for place in writer.written()]
        syncs = (Task(place.sync) for place in (*written, document, folder, folder.parent))
        run_tasks(syncs, Limits(_SYNCS_IN_FLIGHT, limits.memory))
