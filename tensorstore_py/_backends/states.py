"""Compares an optimizer's variables with the stored ones."""

from collections.abc import Iterator, Mapping
from typing import Any

from tensorstore_py.plugin import TensorInfo


def misfits(
    wanted: Mapping[str, TensorInfo], stored: Mapping[Any, Any], owner: str
) -> Iterator[str]:
    """Give each difference in names, shapes and dtypes."""
    for name in stored:
        if name not in wanted:
            yield f"{name} is stored, and {owner} has no place for it"
    for name, ours in wanted.items():
        theirs = stored.get(name)
        if not isinstance(theirs, TensorInfo):
            yield f"{name} of {owner} is missing from the checkpoint"
        elif (theirs.shape, theirs.dtype) != (ours.shape, ours.dtype):
            yield (
                f"{name} is stored as {theirs.dtype} of shape {theirs.shape},"
                f" and {owner} has {ours.dtype} of shape {ours.shape}"
            )
