"""Several sources, in any formats, seen as one."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tensorstore_py._dtypes import Shape
from tensorstore_py._errors import ArgumentError
from tensorstore_py._tree.cursor import Cursor
from tensorstore_py._tree.nodes import dotted
from tensorstore_py.plugin import ReadRequest, Source, Task, TensorRef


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


class MergedSource(Source):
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

    def check(self, key: str) -> None:
        part, its_key = self._origins[key]
        part.check(its_key)

    def was_checksummed(self, key: str) -> bool:
        part, its_key = self._origins[key]
        return part.was_checksummed(its_key)

    def chunks(self, key: str) -> Shape | None:
        part, its_key = self._origins[key]
        return part.chunks(its_key)

    def tensor_url(self, key: str) -> str | None:
        part, its_key = self._origins[key]
        return part.tensor_url(its_key)

    def plan(self, requests: Sequence[ReadRequest]) -> Iterator[Task]:
        by_part: dict[int, list[ReadRequest]] = {}
        for request in requests:
            part, its_key = self._origins[request.key]
            by_part.setdefault(id(part), []).append(replace(request, key=its_key))
        for part in self._parts:
            if its_requests := by_part.pop(id(part), None):
                yield from part.plan(its_requests)
