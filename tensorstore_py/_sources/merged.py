"""Several sources, in any formats, seen as one."""

from collections.abc import Mapping, Sequence
from typing import Any

from tensorstore_py._errors import ArgumentError
from tensorstore_py._sources.composite import Composite
from tensorstore_py._tree.cursor import Cursor
from tensorstore_py._tree.nodes import dotted
from tensorstore_py.plugin import Source, TensorRef


def named_leaves(source: Source) -> dict[str, Any]:
    """Give a source's tensors and plain values by their dotted names."""
    leaves: dict[str, Any] = {}
    for leaf in Cursor(source.tree()).leaves():
        name = dotted(leaf.path)
        if not leaf.path and isinstance(leaf.value, dict):
            continue  # the source is empty
        if not leaf.path or name in leaves:
            fault = f"two values named {name!r}" if leaf.path else "one value with no name"
            raise ArgumentError(f"{source.url} holds {fault}, so it can only be opened alone")
        leaves[name] = leaf.value
    return leaves


class MergedSource(Composite):
    """A flat dict of dotted names. The last part to hold a name wins, unless `owners` says."""

    def __init__(
        self, url: str, parts: Sequence[Source], owners: Mapping[str, Source] | None = None
    ) -> None:
        self.url = url
        self.metadata = {name: value for part in parts for name, value in part.metadata.items()}
        self._parts = parts
        self._tree: dict[str, Any] = {}
        self._origins: dict[str, tuple[Source, str]] = {}
        for number, part in enumerate(parts):
            for name, value in named_leaves(part).items():
                if owners is None or owners.get(name, part) is part:
                    self._tree[name] = self._adopt(value, part, number)
        self.tensors = {ours: part.tensors[key] for ours, (part, key) in self._origins.items()}

    def _adopt(self, value: Any, part: Source, number: int) -> Any:
        if not isinstance(value, TensorRef):
            return value
        ours = f"{number}/{value.key}"
        self._origins[ours] = part, value.key
        return TensorRef(ours)

    @property
    def concurrency(self) -> int:
        return max((part.concurrency for part in self._parts), default=1)

    def tree(self) -> dict[str, Any]:
        return self._tree

    def holder(self, key: str) -> tuple[Source, str]:
        return self._origins[key]
