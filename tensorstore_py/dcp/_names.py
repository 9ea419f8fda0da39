"""Between nested trees and DCP's flat names."""

from collections.abc import Iterator, Mapping
from typing import Any

from tensorstore_py._tree.cursor import Cursor
from tensorstore_py._tree.nodes import Record, key_text
from tensorstore_py.plugin import TensorRef

PICKLED = "torch.distributed.checkpoint.pickled"
"""In a checkpoint's metadata: the names of the `bytes` values that DCP pickled."""

DcpPath = tuple[str | int, ...]
"""A number is a place in a list, and every key of a mapping is a string."""


def nested(flat: Mapping[str, Any], paths: Mapping[str, DcpPath]) -> dict[Any, Any]:
    top: dict[Any, Any] = {}
    for name, value in flat.items():
        *parents, last = paths.get(name, (name,))
        branch = top
        for key in parents:
            branch = branch.setdefault(key, _Branch())
        branch[last] = value
    return {key: _finished(value) for key, value in top.items()}


def flattened(cursor: Cursor, path: DcpPath = ()) -> Iterator[tuple[DcpPath, Cursor]]:
    """Go as deep as DCP goes in a state dict."""
    if _is_terminal(cursor.value):
        yield path, cursor
        return
    for key, entry in cursor.entries.items():
        step = key if isinstance(cursor.value, list) else key_text(key)
        yield from flattened(entry, (*path, step))


class _Branch(dict[Any, Any]):
    pass


def _finished(node: Any) -> Any:
    if not isinstance(node, _Branch):
        return node
    if all(isinstance(key, int) for key in node):  # DCP leaves out items that are empty dicts
        return [_finished(node.get(place, {})) for place in range(max(node) + 1)]
    return {key: _finished(value) for key, value in node.items()}


def _is_terminal(node: Any) -> bool:
    if isinstance(node, list):
        return all(_is_terminal(item) and not isinstance(item, TensorRef) for item in node)
    return not (isinstance(node, dict) or (isinstance(node, Record) and not node.is_tuple))
