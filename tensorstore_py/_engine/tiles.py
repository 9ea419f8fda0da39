"""Copies between an array and a block of tiles, many tiles in one numpy call."""

import itertools
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from tensorstore_py._dtypes import Array, as_bits
from tensorstore_py._layout.grid import strides
from tensorstore_py._plan.blocks import Block, Span


def untile(block: Block, slots: memoryview, out: Array) -> None:
    """Copy what the block selects from its uncompressed slots to the result."""
    for tiles, part in _pair_up(block, slots, as_bits(out)):
        part[...] = tiles


def tile(block: Block, slots: memoryview, values: Array) -> None:
    """Fill the payloads of a block's slots from the values of its shard."""
    sides = zip(block.spans, block.grid.tile, strict=True)
    if any(spans[-1].width < side for spans, side in sides):
        np.frombuffer(slots, np.uint8).fill(0)  # edge tiles are stored full-size
    for tiles, part in _pair_up(block, slots, as_bits(values)):
        tiles[...] = part


class _Copy(NamedTuple):
    """A box of tiles, seen as one array in which each axis is split in (tile, position)."""

    shape: list[int]
    offset: int
    strides: list[int]
    narrowings: list[Any]
    """Indices, one axis at a time, that leave the wanted positions."""
    box: Any
    """Where those are among the values."""


def _pair_up(block: Block, slots: memoryview, values: Array) -> Iterator[tuple[Array, Array]]:
    for copy in _copies(block, len(slots) // len(block.slots), values.itemsize):
        tiles: Array = np.ndarray(copy.shape, values.dtype, slots, copy.offset, copy.strides)
        for index in copy.narrowings:
            tiles = tiles[index]
        yield tiles, values[copy.box].reshape(tiles.shape, copy=False)


@lru_cache(maxsize=64)
def _copies(block: Block, slot_bytes: int, itemsize: int) -> list[_Copy]:
    sides = block.grid.tile
    tile_steps = [step * slot_bytes for step in block.shard.slot_strides]
    steps = [step * itemsize for step in strides(sides, tuple(range(len(sides))))]
    return [
        _Copy(
            shape=_interleave([span.tiles for span in spans], sides),
            offset=sum(span.first_tile * step for span, step in zip(spans, tile_steps, strict=True))
            - block.slots.start * slot_bytes,
            strides=_interleave(tile_steps, steps),
            narrowings=[
                (slice(None),) * (2 * axis + 1) + (span.within,)
                for axis, span in enumerate(spans)
                if span.width < sides[axis]
            ],
            box=(*map(_out_slice, spans), ...),
        )
        for spans in itertools.product(*block.spans)
    ]


def _out_slice(span: Span) -> slice:
    return slice(span.out_start, span.out_start + span.tiles * span.width)


def _interleave(first: Sequence[int], second: Sequence[int]) -> list[int]:
    return [value for pair in zip(first, second, strict=True) for value in pair]
