"""Planners under which plain values pass as they are, and nothing is pickled."""

import io
from typing import Any

from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, DefaultSavePlanner
from torch.distributed.checkpoint.planner import ReadItem

from tensorstore_py._errors import UnsupportedError


class SavePlanner(DefaultSavePlanner):
    """Has our writer store plain values as `save` does: readable, and compared across ranks."""


class LoadPlanner(DefaultLoadPlanner):
    """Takes plain values from our reader as they are, and refuses to unpickle."""

    def load_bytes(self, read_item: ReadItem, value: io.BytesIO) -> None:
        raise UnsupportedError(
            f"{read_item.storage_index.fqn!r} was pickled by torch's default planner; if you trust"
            " the checkpoint, load it with torch's default planner too"
        )


def put_value(planner: LoadPlanner, name: str, value: Any) -> None:
    if not planner.flatten_state_dict:
        planner.state_dict[name] = planner.original_state_dict[name] = value
        return
    *parents, last = planner.mappings[name]
    branch: Any = planner.original_state_dict
    for key in parents:
        branch = branch[_own_key(branch, key)]
    branch[_own_key(branch, last)] = value


def _own_key(branch: Any, key: str | int) -> Any:
    """Undo DCP's turning of every key into a string."""
    if isinstance(key, int) or key in branch:
        return key
    return next(own for own in branch if str(own) == key)
