"""The bytes of a shard: an index, then each tile followed by its trailer."""

import math
import struct

import numpy as np
from fastcrc.crc32 import iscsi as crc32c

from tensorstore_py._dtypes import Array
from tensorstore_py._errors import CorruptError
from tensorstore_py._layout.arrays import StoredArray
from tensorstore_py._layout.grid import Grid, Shard, strides

# The CRC32C that Zarr expects, then our stamp: the tile's number and the array's identity.
_TRAILER = struct.Struct("<IIQ")
TRAILER_BYTES = _TRAILER.size
_CRC_BYTES = 4
_STAMP_BYTES = TRAILER_BYTES - _CRC_BYTES
_ABSENT = 2**64 - 1


def trailer(array: StoredArray, number: int, payload: bytes | memoryview) -> bytes:
    crc = crc32c(payload)
    # Mixing the CRC in ties the stamp to this payload as well as to this place.
    return _TRAILER.pack(crc, number & 0xFFFFFFFF, array.identity ^ crc)


def checked_payload(array: StoredArray, number: int, slot: memoryview) -> memoryview:
    """Give a slot's payload, if it is intact and belongs here."""
    payload = slot[:-TRAILER_BYTES]
    expected, found = trailer(array, number, payload), bytes(slot[-TRAILER_BYTES:])
    if found == expected:
        return payload
    if found[:_CRC_BYTES] != expected[:_CRC_BYTES]:
        raise CorruptError(f"tile {number} fails its checksum")
    raise CorruptError(f"tile {number} has the wrong stamp: it is damaged or belongs elsewhere")


def tile_number_strides(grid: Grid) -> tuple[int, ...]:
    """Tiles are numbered across the whole array, in row-major order."""
    return strides(grid.tile_counts, tuple(range(len(grid.shape))))


def index_bytes(grid: Grid) -> int:
    return 16 * math.prod(grid.tiles_per_shard) + _CRC_BYTES


def slot_bytes(array: StoredArray) -> int:
    """Give the length of an uncompressed tile with its trailer."""
    return array.tile_bytes + TRAILER_BYTES


def encode_index(grid: Grid, shard: Shard, slot_lengths: Array) -> bytes:
    """Index slots of these lengths, trailers included, that follow the index without a gap."""
    starts = index_bytes(grid) + np.cumsum(slot_lengths) - slot_lengths
    table = np.full((*grid.tiles_per_shard, 2), _ABSENT, "<u8")
    entries = _entries_by_slot(table, grid, shard)
    entries[..., 0] = starts.reshape(entries.shape[:-1])
    entries[..., 1] = (slot_lengths - _STAMP_BYTES).reshape(entries.shape[:-1])
    data = table.tobytes()
    return data + crc32c(data).to_bytes(_CRC_BYTES, "little")


def decode_index(array: StoredArray, shard: Shard, data: memoryview) -> list[int]:
    """Give the offset at which each slot starts, and then the shard's length."""
    grid = array.grid
    if len(data) != index_bytes(grid):
        raise CorruptError("the shard index is cut short")
    table = np.frombuffer(data[:-_CRC_BYTES], "<u8").reshape(*grid.tiles_per_shard, 2)
    lengths = _entries_by_slot(table, grid, shard)[..., 1].reshape(-1)
    if lengths.min() >= _CRC_BYTES and lengths.max() <= longest_slot(array):
        slot_lengths = lengths.astype(np.int64) + _STAMP_BYTES
        if encode_index(grid, shard, slot_lengths) == bytes(data):
            return [len(data), *(len(data) + np.cumsum(slot_lengths)).tolist()]
    raise CorruptError("the shard index is damaged")


def longest_slot(array: StoredArray) -> int:
    """No codec may grow a tile beyond this, so that a reader can bound what it fetches."""
    return 2 * array.tile_bytes + 1024


def _entries_by_slot(table: Array, grid: Grid, shard: Shard) -> Array:
    present = table[tuple(slice(count) for count in shard.tile_counts)]
    return present.transpose(*grid.order, len(grid.order))
