"""Writes stored arrays. Each shard has one writer, and is never read back."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from tensorstore_py._dtypes import Array
from tensorstore_py._engine.buffers import BLOCK_BYTES, BufferPool
from tensorstore_py._engine.tiles import tile
from tensorstore_py._errors import PluginError
from tensorstore_py._layout import arrays, shards
from tensorstore_py._layout.arrays import StoredArray
from tensorstore_py._layout.documents import DOCUMENT_NAME, seal
from tensorstore_py._layout.grid import Shard
from tensorstore_py._plan.blocks import Merging, shard_blocks
from tensorstore_py.plugin import Codec, Location, Task

# A host copy of the values, the shard's bytes, and an HTTP client's copy of those.
_COPIES = 3


@dataclass(frozen=True, slots=True)
class ArrayWriter:
    folder: Location
    array: StoredArray
    codec: Codec
    values_in: Callable[[tuple[slice, ...]], Array]
    """Gives a box of the array's values, on the host."""

    def tasks(self, pool: BufferPool) -> Iterator[Task]:
        # The document goes with the first shard, so that two threads do not race for its folder.
        document = seal(arrays.to_node(self.array))
        all_shards = self.array.grid.shards()
        first = next(all_shards, None)
        yield Task(partial(self._write_start, document, first, pool), self._memory(first))
        for shard in all_shards:
            yield Task(partial(self._write_shard, shard, pool), self._memory(shard))

    def written(self) -> list[Location]:
        """Give the objects that `tasks` writes, and their folder."""
        keys = [DOCUMENT_NAME, *(shard.key for shard in self.array.grid.shards())]
        return [*(self.folder / key for key in keys), self.folder]

    def _memory(self, shard: Shard | None) -> int:
        return _COPIES * shard.slots * shards.slot_bytes(self.array) if shard else 0

    def _write_start(self, document: bytes, shard: Shard | None, pool: BufferPool) -> None:
        (self.folder / DOCUMENT_NAME).write(document)
        if shard is not None:
            self._write_shard(shard, pool)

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
