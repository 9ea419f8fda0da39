"""Writes stored arrays. Each shard has one writer, and is never read back."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from tensorstore_py._dtypes import Array
from tensorstore_py._engine.buffers import BLOCK_BYTES, BufferPool
from tensorstore_py._engine.scheduler import Limits, run_tasks
from tensorstore_py._engine.tiles import tile
from tensorstore_py._errors import PluginError
from tensorstore_py._layout import arrays, shards
from tensorstore_py._layout.arrays import StoredArray
from tensorstore_py._layout.documents import DOCUMENT_NAME, seal
from tensorstore_py._layout.grid import Shard, ceil_div
from tensorstore_py._plan.blocks import Merging, shard_blocks
from tensorstore_py.plugin import Codec, Location, Task

# A host copy of the values, the shard's bytes, and an HTTP client's copy of those.
_COPIES = 3
_LONGEST_BURST = 512
_SYNCS_IN_FLIGHT = 32  # a journal commits many of them at once


@dataclass(frozen=True, slots=True)
class ArrayWriter:
    folder: Location
    array: StoredArray
    codec: Codec
    values_in: Callable[[tuple[slice, ...]], Array]
    """Gives a box of the array's values, on the host."""

    def shard_tasks(self, pool: BufferPool) -> Iterator[Task]:
        for shard in self.array.grid.shards():
            size = shard.slots * shards.slot_bytes(self.array)
            yield Task(partial(self._write_shard, shard, pool), _COPIES * size)

    def written(self) -> list[Location]:
        """Give the objects that this writes, and their folder."""
        keys = [DOCUMENT_NAME, *(shard.key for shard in self.array.grid.shards())]
        return [*(self.folder / key for key in keys), self.folder]

    def write_document(self) -> None:
        (self.folder / DOCUMENT_NAME).write(seal(arrays.to_node(self.array)))

    def _write_shard(self, shard: Shard, pool: BufferPool) -> None:
        values = self._values(shard)
        file = self.folder / shard.key
        if self.array.compression:
            file.write_parts(self._compressed_parts(shard, values, pool))
        else:
            file.write_parts(self._plain_parts(shard, values, pool))

    def _values(self, shard: Shard) -> Array:
        box, dtype = self.array.grid.box(shard), self.array.dtype
        values = np.asarray(self.values_in(box))
        if not values.dtype.isnative:
            values = values.byteswap().view(values.dtype.newbyteorder("="))
        shape = tuple(side.stop - side.start for side in box)
        if values.shape != shape or values.dtype != dtype:
            raise PluginError(
                f"the tensor for {self.folder.url} changed during the save, or its backend is"
                f" faulty: expected {dtype} {shape}, got {values.dtype} {values.shape}"
            )
        return values

    def _plain_parts(
        self, shard: Shard, values: Array, pool: BufferPool
    ) -> Iterator[bytes | memoryview]:
        array, size, slot = self.array, self.array.tile_bytes, shards.slot_bytes(self.array)
        yield shards.uniform_index(array.grid, shard, slot)
        for slots, numbers in self._tiled_blocks(shard, values, pool):
            for start, number in zip(range(0, len(slots), slot), numbers, strict=True):
                end = start + size
                slots[end : start + slot] = shards.trailer(array, number, slots[start:end])
            yield slots

    def _compressed_parts(self, shard: Shard, values: Array, pool: BufferPool) -> list[bytes]:
        array, size, slot = self.array, self.array.tile_bytes, shards.slot_bytes(self.array)
        assert array.compression is not None
        parts = []
        for slots, numbers in self._tiled_blocks(shard, values, pool):
            for start, number in zip(range(0, len(slots), slot), numbers, strict=True):
                payload = self.codec.encode(slots[start:][:size], array.compression.configuration)
                parts.append(b"".join([payload, shards.trailer(array, number, payload)]))
        lengths = np.array(list(map(len, parts)))
        if lengths.max() > shards.longest_slot(array):
            raise PluginError(f"codec {self.codec.name!r} more than doubled a tile's size")
        return [shards.encode_index(array.grid, shard, lengths), *parts]

    def _tiled_blocks(
        self, shard: Shard, values: Array, pool: BufferPool
    ) -> Iterator[tuple[memoryview, list[int]]]:
        """Give the shard's slots in order, a block at a time, with their tiles' numbers."""
        array, slot = self.array, shards.slot_bytes(self.array)
        merging = Merging(max_slots=BLOCK_BYTES // array.tile_bytes, max_gap=0)
        for block in shard_blocks(array.grid, shard, merging):
            with pool.borrow(len(block.slots) * slot) as slots:
                tile(block, slots, values)
                yield slots, [number for _, number in block.tiles]


def write_tasks(writers: Sequence[ArrayWriter], concurrency: int) -> Iterator[Task]:
    """Give tasks that write the arrays whole."""
    # Small documents cost far less in a burst than between shards, which empty the caches.
    # Meanwhile the other threads take the largest arrays, which need the GIL least.
    lanes = min(max(concurrency // 2, ceil_div(len(writers), _LONGEST_BURST)), len(writers))
    for lane in range(lanes):
        yield Task(partial(_write_documents, writers[lane::lanes]))
    pool = BufferPool()
    for writer in sorted(writers, key=lambda writer: -writer.array.nbytes):
        yield from writer.shard_tasks(pool)


def sync_all(places: Iterable[Location]) -> None:
    run_tasks((Task(place.sync) for place in places), Limits.of(_SYNCS_IN_FLIGHT, None, 1))


def _write_documents(writers: Sequence[ArrayWriter]) -> None:
    for writer in writers:
        writer.write_document()
