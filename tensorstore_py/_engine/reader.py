"""Reads selections of stored arrays, checking every tile that they depend on."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from tensorstore_py._dtypes import Array
from tensorstore_py._engine.buffers import BufferPool
from tensorstore_py._engine.tiles import untile
from tensorstore_py._errors import CorruptError, add_context
from tensorstore_py._layout import shards
from tensorstore_py._layout.arrays import StoredArray
from tensorstore_py._layout.grid import Shard
from tensorstore_py._plan.blocks import Block, Merging, plan_blocks
from tensorstore_py._plan.tiling import LARGE_ARRAY_BYTES
from tensorstore_py.plugin import Location, Task
from tensorstore_py.plugin._registry import registry
from tensorstore_py.plugin._source import Selection


def read_tasks(
    folder: Location, array: StoredArray, selection: Selection, out: Array, pool: BufferPool
) -> Iterator[Task]:
    """Give one task for each byte range. Together they fill `out`."""
    store, slot = folder.store, shards.slot_bytes(array)
    merging = Merging(
        max_slots=store.request_size // array.tile_bytes,
        max_gap=0 if array.nbytes >= LARGE_ARRAY_BYTES else store.max_gap // slot,
    )
    kind = _CompressedShardReader if array.compression else _ShardReader
    reader = None
    for block in plan_blocks(array.grid, selection, merging):
        if reader is None or reader.shard is not block.shard:
            reader = kind(folder / block.shard.key, array, block.shard, pool)
        yield Task(partial(reader.read, block, out), kind.COPIES * len(block.slots) * slot)


class _ShardReader:
    """Without compression a tile's offset follows from its slot, and no index is read."""

    COPIES = 2
    """HTTP clients hold a body twice while they join its pieces."""

    def __init__(self, file: Location, array: StoredArray, shard: Shard, pool: BufferPool) -> None:
        self.shard = shard
        self._file = file
        self._array = array
        self._pool = pool

    def read(self, block: Block, out: Array) -> None:
        array, slot = self._array, shards.slot_bytes(self._array)
        start = shards.index_bytes(array.grid) + block.slots.start * slot
        with self._pool.borrow(len(block.slots) * slot) as scratch:
            slots = memoryview(self._file.read_into(start, scratch))
            with self._blaming_file():
                wanted = ((number, at * slot, (at + 1) * slot) for at, number in block.tiles)
                shards.check_slots(array, slots, wanted)
            untile(block, slots, out)

    @contextmanager
    def _blaming_file(self) -> Iterator[None]:
        try:
            yield
        except CorruptError as error:
            add_context(error, before=f"in {self._file.url}, ")
            raise


class _CompressedShardReader(_ShardReader):
    """Offsets come from the index, which the blocks of a shard fetch once between them."""

    COPIES = 3

    def __init__(self, file: Location, array: StoredArray, shard: Shard, pool: BufferPool) -> None:
        super().__init__(file, array, shard, pool)
        assert array.compression is not None
        self._codec = registry().stored_codec(array.compression.name)
        self._configuration = array.compression.configuration
        self._index_lock = threading.Lock()
        self._offsets: list[int] | None = None

    def read(self, block: Block, out: Array) -> None:
        array, slot = self._array, shards.slot_bytes(self._array)
        data, offsets = self._fetch(block.slots)
        ends = [offset - offsets[0] for offset in offsets]
        tiles = block.tiles
        with self._pool.borrow(len(block.slots) * slot) as slots, self._blaming_file():
            shards.check_slots(array, data, ((n, ends[at], ends[at + 1]) for at, n in tiles))
            for at, number in tiles:
                payload = data[ends[at] : ends[at + 1] - shards.TRAILER_BYTES]
                self._decode(number, payload, slots[at * slot :][: array.tile_bytes])
            untile(block, slots, out)

    def _fetch(self, slots: range) -> tuple[memoryview, list[int]]:
        """Give the bytes of these slots, and the offsets in the shard that bound each."""
        index_bytes = shards.index_bytes(self._array.grid)
        if len(slots) == self.shard.slots:  # the index and the tiles come in one request
            longest = index_bytes + len(slots) * (
                shards.longest_slot(self._array) + shards.TRAILER_BYTES
            )
            data = memoryview(self._file.read_at_most(longest))
            offsets = self._decode_index(data[:index_bytes])
            if len(data) != offsets[-1]:
                raise CorruptError(f"{self._file.url} has {len(data)} bytes, not {offsets[-1]}")
            return data[index_bytes:], offsets
        with self._index_lock:
            if self._offsets is None:
                self._offsets = self._decode_index(memoryview(self._file.read(0, index_bytes)))
        offsets = self._offsets[slots.start : slots.stop + 1]
        return memoryview(self._file.read(offsets[0], offsets[-1])), offsets

    def _decode_index(self, data: memoryview) -> list[int]:
        with self._blaming_file():
            return shards.decode_index(self._array, self.shard, data)

    def _decode(self, number: int, payload: memoryview, out: memoryview) -> None:
        try:
            self._codec.decode(payload, self._configuration, out)
        except (ImportError, MemoryError):
            raise
        except Exception as error:
            raise CorruptError(f"tile {number} does not decompress: {error}") from error
