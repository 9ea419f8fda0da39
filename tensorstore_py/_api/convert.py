"""Copies a checkpoint from any format to ours, to safetensors or to npz."""

import dataclasses
from collections.abc import Iterable, Mapping
from contextlib import closing
from typing import Any

from tensorstore_py import _dtypes
from tensorstore_py._api import export, matching
from tensorstore_py._api.draft import Draft, stored_metadata
from tensorstore_py._api.lazy import LAZY, LazyTensor
from tensorstore_py._api.opening import Readable, StorageOptions, Url, open_source, restarting
from tensorstore_py._api.progress import Progress, meter_for
from tensorstore_py._api.reading import Reading
from tensorstore_py._api.save_options import ArrayOptions, ChunksOption, CompressionOption
from tensorstore_py._dtypes import DType, parse_float
from tensorstore_py._engine.commit import Policy
from tensorstore_py._engine.scheduler import Limits, positive
from tensorstore_py._errors import AccessError, ArgumentError, UnsupportedError, blaming
from tensorstore_py._plan.arranging import PackOption
from tensorstore_py._tree import encoding, selection
from tensorstore_py._tree.cursor import Cursor
from tensorstore_py._tree.flatten import Leaf
from tensorstore_py._tree.nodes import Path, dotted, map_tensors, shown, tensor_paths
from tensorstore_py.plugin import Location, Source, TensorRef
from tensorstore_py.plugin._source import Version

_OURS, _SAFETENSORS, _SPLIT, _NPZ = "a checkpoint", "safetensors", "split safetensors", "npz"
_SUFFIXES = {".safetensors": _SAFETENSORS, export.INDEX_SUFFIX: _SPLIT, ".npz": _NPZ}
_ONLY_READ = (".pt", ".pth", ".bin", ".npy", ".json")
_TAKEN_BY = {
    "compression": (_OURS, _NPZ),
    "chunks": (_OURS,),
    "pack": (_OURS,),
    "dst_tag": (_OURS,),
    "max_shard_size": (_SPLIT,),
}
_DEFAULT_SHARD_SIZE = 5 * 10**9
_FRAMEWORK_KEY = "format"  # where a safetensors file names its framework


def convert(
    src: Readable,
    dst: Url,
    *,
    select: str | Iterable[str] | None = None,
    prefix: str | None = None,
    dtype: Any = None,
    tensors_only: bool = False,
    metadata: Mapping[str, Any] | None = None,
    compression: CompressionOption = None,
    chunks: ChunksOption = None,
    pack: PackOption | None = None,
    max_shard_size: int | None = None,
    tag: str | None = None,
    dst_tag: str | None = None,
    storage_options: StorageOptions = None,
    dst_storage_options: StorageOptions = None,
    progress: Progress = None,
    concurrency: int | None = None,
    memory_budget: int | None = None,
) -> Version | None:
    """Stream a checkpoint into another format or place. Give the new version, if it is ours.

    Args:
        src: Anything that `open` reads.
        dst: A name ending in `.safetensors`, `.safetensors.index.json` (split) or `.npz`, or
            else a folder for our format.
        select: Patterns for the names to convert. Nothing else is fetched.
        prefix: Convert just the branch of this name, which is taken off the names.
        dtype: Cast real floating-point tensors to this.
        tensors_only: Leave out plain values, which safetensors and npz cannot hold.
        metadata: Replaces the source's metadata.
        compression: As for `save`. npz takes "zlib", with or without a level.
        chunks: As for `save`.
        pack: As for `save`.
        max_shard_size: The most bytes of tensors in each file of a split; by default 5 GB.
        tag: The version to read; by default the newest.
        dst_tag: The slot to save to.
        storage_options: Passed to the filesystem of `src`.
        dst_storage_options: Passed to the filesystem of `dst`.
        progress: True for a bar, or a function of the bytes done and the bytes in all.
        concurrency: The most requests in flight.
        memory_budget: The most bytes of tensors to hold.
    """
    target = Location.of(dst, dst_storage_options)
    kind = _kind_of(target)
    _check_keywords(
        kind,
        compression=compression,
        chunks=chunks,
        pack=pack,
        dst_tag=dst_tag,
        max_shard_size=max_shard_size,
    )
    shard_size = positive(max_shard_size, "max_shard_size") or _DEFAULT_SHARD_SIZE
    options, cast = (
        ArrayOptions(compression, chunks, "auto" if pack is None else pack),
        parse_float(dtype),
    )
    source = restarting(lambda: open_source(src, storage_options, tag))
    tree = source.tree() if select is None else selection.select(source.tree(), select)
    tree = matching.descend(tree, prefix, source.url).value
    notes = dict(source.metadata) if metadata is None else stored_metadata(metadata)
    limits = Limits.of(
        concurrency,
        memory_budget,
        max(source.concurrency, Policy().concurrency_for(target.store)),
        meter_for(progress, "converting"),
    )

    with closing(limits.meter), blaming(f"cannot convert {source.url} to {kind}"):
        if tensors_only:
            tree = {name: ref for name, (_, ref) in _by_name(tree).items()}
        if kind == _OURS:
            _refuse_foreign_values(tree)
            draft = Draft(target, dst_tag, notes, options, Policy(), limits)
            return _save(draft, source, tree, cast)
        _refuse_plain_values(tree)
        readings = {
            name: _reading(source, ref, path, cast) for name, (path, ref) in _by_name(tree).items()
        }
        limits.meter.expect(sum(reading.stored_nbytes for reading in readings.values()))
        if kind == _NPZ:
            _refuse_metadata([key for key in notes if key != _FRAMEWORK_KEY], "no metadata")
            export.write_npz(target, readings, _deflate_level(compression, options), limits)
        elif kind == _SPLIT:
            notes = _safetensors_metadata(notes, readings)
            export.write_split_safetensors(target, readings, notes, limits, shard_size)
        else:
            notes = _safetensors_metadata(notes, readings)
            export.write_safetensors(target, readings, notes, limits)
        limits.meter.catch_up()
    return None


def _kind_of(target: Location) -> str:
    if getattr(target.store, "read_only", False):
        raise AccessError(f"{target.url} is read-only; convert to another place")
    name = target.name.lower()
    kind = next((kind for suffix, kind in _SUFFIXES.items() if name.endswith(suffix)), _OURS)
    if kind == _OURS and name.endswith(_ONLY_READ):
        raise ArgumentError(
            f"{target.url} names a format that is not written; end it in {', '.join(_SUFFIXES)},"
            " or name a folder"
        )
    return kind


def _check_keywords(kind: str, **given: object) -> None:
    for keyword, value in given.items():
        if value is not None and kind not in _TAKEN_BY[keyword]:
            raise ArgumentError(
                f"{keyword}= is for {' or '.join(_TAKEN_BY[keyword])}, and dst names {kind};"
                f" the format follows from its ending: {', '.join(_SUFFIXES)}"
            )


def _reading(source: Source, ref: TensorRef, path: Path, cast: DType | None) -> Reading:
    reading = Reading.whole(source, ref.key, dotted(path))
    source.check(ref.key)
    if cast is None or not _dtypes.is_real_float(reading.dtype):
        return reading
    return reading.cast(cast)


def _save(draft: Draft, source: Source, tree: Any, cast: DType | None) -> Version:
    keys: dict[TensorRef, str] = {}
    leaves: dict[str, Leaf] = {}
    for path, ref in tensor_paths(tree):
        if ref not in keys:
            keys[ref] = draft.key_for(dotted(path))
            tensor = LazyTensor(_reading(source, ref, path, cast), None, None)
            stored = source.tensors[ref.key]
            info = dataclasses.replace(stored, shape=tensor.shape, dtype=tensor.dtype)
            leaves[keys[ref]] = Leaf([], tensor, LAZY, info, draft.options.default_compression)
        leaves[keys[ref]].names.append(dotted(path))
    return draft.save(map_tensors(tree, lambda ref: TensorRef(keys[ref])), leaves)


def _by_name(tree: Any) -> dict[str, tuple[Path, TensorRef]]:
    found: dict[str, tuple[Path, TensorRef]] = {}
    for path, ref in tensor_paths(tree):
        if (name := dotted(path)) in found:
            raise ArgumentError(
                f"{found[name][0]!r} and {path!r} would both be named {name!r}; leave them out"
                " with select=, or give each a name of its own through writer()"
            )
        found[name] = path, ref
    return found


def _refuse_foreign_values(tree: Any) -> None:
    """Find now what the commit could not encode, such as a `torch.dtype` in a `.pth` file."""
    for leaf in Cursor(tree).leaves():
        try:
            encoding.encode([leaf.path, leaf.value])
        except KeyError as error:
            raise UnsupportedError(
                f"it cannot hold the {error} at {shown(leaf.path)}; leave it out with"
                " tensors_only=True, select= or prefix="
            ) from None


def _refuse_plain_values(tree: Any) -> None:
    leaves = () if isinstance(tree, dict) and not tree else Cursor(tree).leaves()
    if paths := [leaf.path for leaf in leaves if not isinstance(leaf.value, TensorRef)]:
        more = f" and {len(paths) - 3} more" if len(paths) > 3 else ""
        raise UnsupportedError(
            f"it holds only tensors, and there are plain values at"
            f" {', '.join(map(shown, paths[:3]))}{more}; leave them out with tensors_only=True,"
            " select= or prefix="
        )


def _refuse_metadata(keys: list[Any], holds: str) -> None:
    if keys:
        raise UnsupportedError(
            f"it holds {holds}, which rules out {', '.join(map(repr, keys))}; pass metadata= to"
            " replace the source's, or metadata={} to drop it"
        )


def _safetensors_metadata(notes: dict[Any, Any], readings: export.Readings) -> dict[str, str]:
    others = [key for key, value in notes.items() if {type(key), type(value)} != {str}]
    _refuse_metadata(others, "only strings as metadata")
    from_torch = any(reading.stored.backend == "torch" for reading in readings.values())
    return {_FRAMEWORK_KEY: "pt", **notes} if from_torch else notes


def _deflate_level(compression: CompressionOption, options: ArrayOptions) -> int | None:
    choice = options.default_compression
    is_deflate = choice.codec.name in ("none", "zlib", "gzip") and not choice.is_automatic
    if isinstance(compression, Mapping) or not is_deflate:
        raise ArgumentError(f"it takes compression='zlib' or none, not {compression!r}")
    return None if choice.codec.name == "none" else choice.effective_level
