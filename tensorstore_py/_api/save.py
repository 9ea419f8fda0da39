"""Saves a tree as a new version of a checkpoint."""

from collections.abc import Mapping
from typing import Any

from tensorstore_py._api.draft import Draft
from tensorstore_py._api.opening import StorageOptions, Url, is_url
from tensorstore_py._api.save_options import ChunksOption, CompressionOption, SaveOptions
from tensorstore_py._errors import UnsupportedError
from tensorstore_py.plugin._source import Version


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
    versioned: bool = True,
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
        versioned: If false, write a plain Zarr group at `url` itself, which is never replaced.
        durable: On a disk, sync everything before the commit.
        storage_options: Passed to the filesystem.
        concurrency: The most requests in flight.
        memory_budget: The most bytes to hold beyond the tensors themselves.
    """
    if is_url(obj):
        raise UnsupportedError("save(obj, url) takes the object first, and got a URL there")
    options = SaveOptions(
        compression=compression,
        chunks=chunks,
        metadata=metadata,
        tag=tag,
        keep=keep,
        overwrite=overwrite,
        versioned=versioned,
        durable=durable,
        storage_options=storage_options,
        concurrency=concurrency,
        memory_budget=memory_budget,
    )
    draft = Draft.of(url, options)
    return draft.save(*draft.flatten(obj))
