"""Copies between an array and a block of tiles, many tiles in one numpy call."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from tensorstore_py._dtypes import Array, as_bits, boxed
from tensorstore_py._layout.arrays import StoredArray
from tensorstore_py._layout.grid import strides
from tensorstore_py._layout.shards import slot_bytes
from tensorstore_py._plan.blocks import Block, Span


def untile(array: StoredArray, block: Block, slots: memoryview, out: Array) -> None:
    """Copy what the block selects from its uncompressed slots to the result."""
    for tiles, part in _pair_up(array, block, slots, as_bits(out)):
        np.copyto(part, tiles)


def tile(array: StoredArray, block: Block, slots: memoryview, values: Array) -> None:
    """Fill the payloads of a block's slots from the values of its shard."""
    sides = zip(block.spans, array.grid.tile, strict=True)
    if any(spans[-1].width < side for spans, side in sides):
        np.frombuffer(slots, np.uint8).fill(0)  # edge tiles are stored full-size
    for tiles, part in _pair_up(array, block, slots, as_bits(values)):
        np.copyto(tiles, part)


def _pair_up(
    array: StoredArray, block: Block, slots: memoryview, values: Array
) -> Iterator[tuple[Array, Array]]:
    """Give matching views of slots and of values, each axis split in (tile, position)."""
    grid, slot = array.grid, slot_bytes(array)
    tile_steps = [step * slot for step in block.shard.slot_strides]
    steps = [step * values.itemsize for step in strides(grid.tile, tuple(range(values.ndim)))]
    for spans in itertools.product(*block.spans):
        start = sum(span.first_tile * step for span, step in zip(spans, tile_steps, strict=True))
        tiles: Array = np.ndarray(
            _interleave([span.tiles for span in spans], grid.tile),
            values.dtype,
            slots,
            start - block.slots.start * slot,
            _interleave(tile_steps, steps),
        )
        for axis, span in enumerate(spans):
            if span.width < grid.tile[axis]:
                tiles = tiles[(slice(None),) * (2 * axis + 1) + (span.within,)]
        yield tiles, boxed(values, map(_out_slice, spans)).reshape(tiles.shape, copy=False)


def _out_slice(span: Span) -> slice:
    return slice(span.out_start, span.out_start + span.tiles * span.width)


def _interleave(first: Sequence[int], second: Sequence[int]) -> list[int]:
    return [value for pair in zip(first, second, strict=True) for value in pair]
