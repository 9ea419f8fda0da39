"""A version on its way to being committed. `save`, `writer` and `convert` all write through it."""

import dataclasses
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from functools import partial
from typing import Any, Self

from tensorstore_py._api.lazy import frameworks
from tensorstore_py._api.opening import Url, check_tag
from tensorstore_py._api.save_options import ArrayOptions, SaveOptions
from tensorstore_py._engine import roots
from tensorstore_py._engine.commit import Policy, commit_for
from tensorstore_py._engine.scheduler import Limits, positive, run_tasks
from tensorstore_py._engine.writer import ArrayWriter, sync_all, write_tasks
from tensorstore_py._errors import UnsupportedError, suggest
from tensorstore_py._layout.manifest import Manifest, StoredTensor
from tensorstore_py._layout.names import ArrayNamer, new_version_id
from tensorstore_py._layout.root import VersionEntry
from tensorstore_py._tree import encoding
from tensorstore_py._tree.flatten import Flattener, Leaf, plain
from tensorstore_py._tree.nodes import Path
from tensorstore_py.plugin import Location
from tensorstore_py.plugin._limits import TENSORS
from tensorstore_py.plugin._source import Version


def stored_metadata(metadata: object) -> Any:
    if not isinstance(metadata, Mapping | None):
        raise UnsupportedError(f"metadata must be a mapping, not {type(metadata).__name__}")
    return plain(dict(metadata or {}), ("<metadata>",))


class Draft:
    """Touches no storage until `begin`, which is followed by `commit` or by `abandon`."""

    def __init__(
        self,
        checkpoint: Location,
        tag: str | None,
        metadata: Any,
        options: ArrayOptions,
        policy: Policy,
        limits: Limits,
    ) -> None:
        check_tag(tag)
        time = datetime.now(UTC)
        self.url = checkpoint.url
        self.options = options
        self.key_for = ArrayNamer().name
        self._entry = VersionEntry(new_version_id(time), tag, time, 0, policy.keep is not None)
        self._commit = commit_for(checkpoint, self._entry, policy)
        self._metadata = encoding.encode(metadata)
        self._durable = policy.durable
        self._limits = limits
        self._tensors: dict[str, StoredTensor] = {}
        self._unsynced: list[Location] = []

    @classmethod
    def of(cls, url: Url, options: SaveOptions) -> Self:
        """Check the keywords of a save, and give its draft."""
        known = SaveOptions.__optional_keys__
        for keyword in options.keys() - known:
            raise UnsupportedError(f"a save takes no keyword {keyword!r}{suggest(keyword, known)}")
        policy = Policy(
            keep=positive(options.get("keep"), "keep"),
            overwrite=options.get("overwrite", True),
            durable=options.get("durable", True),
            versioned=options.get("versioned", True),
        )
        arrays = ArrayOptions(options.get("compression"), options.get("chunks"))
        location = Location.of(url, options.get("storage_options"))
        limits = Limits.of(
            options.get("concurrency"), options.get("memory_budget"), location.store.concurrency
        )
        metadata = stored_metadata(options.get("metadata"))
        return cls(location, options.get("tag"), metadata, arrays, policy, limits)

    def flatten(self, obj: Any, path: Path = ()) -> tuple[Any, dict[str, Leaf]]:
        """Give an object's stored tree and its tensors. Ties are found within one call only."""
        flattener = Flattener(frameworks(), self.key_for)
        tree = flattener.flatten(obj, path, Any, self.options.default_compression)
        return tree, flattener.leaves

    def save(self, tree: Any, leaves: Mapping[str, Leaf]) -> Version:
        """Take every step, for tensors that are all at hand."""
        self.options.check_patterns(list(leaves.values()))
        writers = self.plan(leaves)
        self.begin()
        try:
            self.write(writers)
            return self.commit(tree)
        except BaseException:
            self.abandon()
            raise

    def plan(self, leaves: Mapping[str, Leaf]) -> list[ArrayWriter]:
        """Make the tensors part of the version, and give what will write them."""
        TENSORS.check(len(self._tensors) + len(leaves))
        writers = []
        for key, leaf in leaves.items():
            array, codec = self.options.array_for(leaf)
            self._tensors[key] = StoredTensor(array, leaf.info.backend, leaf.info.variant)
            values_in = partial(leaf.backend.to_numpy, leaf.tensor)
            writers.append(ArrayWriter(self._commit.folder / key, array, codec, values_in))
        return writers

    def begin(self) -> None:
        self._commit.begin()

    def write(self, writers: Sequence[ArrayWriter]) -> None:
        run_tasks(write_tasks(writers, self._limits.concurrency), self._limits)
        if self._durable:
            self._unsynced += (place for writer in writers for place in writer.written())

    def commit(self, tree: Any) -> Version:
        nbytes = sum(tensor.array.nbytes for tensor in self._tensors.values())
        entry = dataclasses.replace(self._entry, nbytes=nbytes)
        manifest = Manifest(entry, self._tensors, encoding.encode(tree), self._metadata)
        sync_all(self._unsynced)
        self._commit.publish(entry, manifest.encode())
        return roots.version_of(entry, self._commit.folder)

    def abandon(self) -> None:
        self._commit.abandon()
