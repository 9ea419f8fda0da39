"""Chooses an array's tiles and shards, so that tensor-parallel shares cost their own bytes."""

import math
from functools import lru_cache

from tensorstore_py._dtypes import Shape
from tensorstore_py._layout.grid import Grid, ceil_div

_SHARES = 8
_MIN_TILE_BYTES = 8 << 10
_MIN_BAND_BYTES = 32 << 10
_MAX_TILE_BYTES = 256 << 10
_MAX_ROW_COST = _SHARES * _MAX_TILE_BYTES
_MAX_SHARD_BYTES = 16 << 20
_MAX_SHARD_TILES = 4096
# Below this length, an axis is cut only where it divides: padding would be a large part of it.
_PADDABLE_LENGTH = 256
# A side that does not divide a share stays under this fraction of it, to bound the overlap.
_MISALIGNED_FRACTION = 32

LARGE_ARRAY_BYTES = 16 << 20
"""From this size on, an array is laid out and read for fewest bytes, not fewest requests."""


@lru_cache(maxsize=4096)
def choose_grid(shape: Shape, itemsize: int, tile: Shape | None = None) -> Grid:
    """Lay out an array, in tiles of the given shape or of a good one."""
    lengths = tuple(max(length, 1) for length in shape)  # Zarr allows no side of zero
    tile = _choose_tile(lengths, itemsize) if tile is None else tuple(map(min, tile, lengths))
    counts = list(map(ceil_div, lengths, tile))
    order = tuple(range(len(shape)))
    if math.prod(shape) * itemsize >= LARGE_ARRAY_BYTES:
        # A shard stays within one row share and keeps each column of tiles together. Both
        # kinds of share are then one range in each shard that they touch.
        counts[0] = ceil_div(counts[0], _SHARES)
        order = (*order[1:], 0)
    room = min(_MAX_SHARD_BYTES // (math.prod(tile) * itemsize), _MAX_SHARD_TILES)
    return Grid(shape, tile, _fit_shard(counts, max(room, 1)), order)


def _choose_tile(shape: Shape, itemsize: int) -> Shape:
    sides = list(shape)
    is_small = math.prod(shape) * itemsize <= _SHARES * _MAX_TILE_BYTES
    # A small array's columns would be fetched in one request anyway, so only its rows are cut.
    cut, least = (shape[:1], _MIN_BAND_BYTES) if is_small else (shape, _MIN_TILE_BYTES)
    for axis, length in enumerate(cut):
        for parts in (2, 4, _SHARES):
            side = _share_length(length, parts)
            if math.prod(sides) // sides[axis] * side * itemsize >= least:
                sides[axis] = side
    # Leading axes shrink first: that keeps one row cheap, and runs of bytes long.
    for axis, share in enumerate(tuple(sides)):
        layer_bytes = math.prod(sides) // share * itemsize
        sides[axis] = _shrink(share, max(_MAX_TILE_BYTES // layer_bytes, 1))
        if axis == 0:
            rows = _MAX_ROW_COST // (math.prod(shape[1:]) * itemsize)
            thin = _shrink(share, max(rows, ceil_div(_MIN_TILE_BYTES, layer_bytes)))
            if 2 * thin * layer_bytes >= _MIN_TILE_BYTES:  # a prime share may shrink much too far
                sides[0] = min(sides[0], thin)
    return tuple(sides)


def _share_length(length: int, parts: int) -> int:
    return ceil_div(length, parts if length >= _PADDABLE_LENGTH else math.gcd(length, parts))


def _shrink(share: int, limit: int) -> int:
    """Give a side of at most `limit` whose tiles reach little or nowhere beyond a share."""
    fewest = ceil_div(share, limit)
    for pieces in range(fewest, max(min(2 * fewest, fewest + 1024), _MISALIGNED_FRACTION)):
        if share % pieces == 0:
            return share // pieces
    return max(min(limit, share // _MISALIGNED_FRACTION), 1)


def _fit_shard(counts: list[int], room: int) -> Shape:
    """Cut a block of tiles into equal parts of at most `room` tiles, leading axes first."""
    for axis, count in enumerate(counts):
        most = max(room // (math.prod(counts) // count), 1)
        counts[axis] = ceil_div(count, ceil_div(count, most))
    return tuple(counts)
