"""Streams one row's keys from the paged cache into shared memory, a chunk of `64 * tiles` columns at a time.

A quad of lanes owns `2 * tiles` consecutive columns of a chunk, two in each tensor-core tile, and copies them itself,
so only its warp need wait for them. Table entries are read a chunk ahead of the copies, and candidate ids another.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

from pallas_kernels import scalars, tables
from pallas_kernels.fp4.context import BLOCK, PAYLOAD_BYTES, SLOT_BYTES, Context
from pallas_kernels.gpu import lanes, memory
from pallas_kernels.gpu.memory import Global, Pointer, Shared
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.records import PageTable, Table

THREADS = 128
_TILE_WORDS = 64 * SLOT_BYTES // 4  # Each thread's two 16-byte payloads, then each quad's two scale words.
_SCALES = 8 * THREADS


@dataclasses.dataclass(frozen=True)
class Pool:
    """The layer of the cache that is being read."""

    pages: Global
    page_size: int
    slots: Value

    @classmethod
    def of(cls, cache: Global, layer: Any, page_size: int) -> "Pool":
        pages, count = scalars.layer_of(cache, layer)
        return cls(pages, page_size, count * page_size)

    def locate(self, slot: Value) -> tuple[Pointer, Value]:
        """A slot's page, and its place in it."""
        page = lanes.divide(slot, size := self.page_size)
        return self.pages.at(page), slot & (size - 1) if size.bit_count() == 1 else slot - page * size


class Cursor(NamedTuple):
    """What a thread has read ahead for the next two chunks to be copied."""

    position: Value
    """The first of its keys in the next chunk; the row's length if there is none."""
    entries: list[Value]
    block: Value
    """Its block in the chunk after."""


def has_runs(table: Table) -> bool:
    """Whether one entry locates a whole block of keys."""
    return isinstance(table, PageTable) and table.page_size % BLOCK == 0


def stage_words(tiles: int) -> int:
    return tiles * _TILE_WORDS


class KeyStream:
    def __init__(
        self, thread: Value, tiles: int, pool: Pool, context: Context, row: Value, length: Value, stop: Value
    ) -> None:
        """Nothing is read from chunk `stop` on."""
        self.thread, self.tiles, self.pool, self.context = thread, tiles, pool, context
        self.row, self.length, self.stop = row, length, stop
        self.line = tables.Line.of(context.table, row)
        self.end = lanes.least(stop * (64 * tiles), context.columns(length))
        self.run = 2 * tiles if has_runs(context.table) else 1  # Keys that one table entry locates.

    def column(self, chunk: Value) -> Value:
        """The first of this thread's quad."""
        return chunk * (64 * self.tiles) + (self.thread >> 2) * (2 * self.tiles)

    def block(self, chunk: Value) -> Value:
        column = self.column(chunk)
        return self.context.block_of(self.row, column, column < self.end)

    def cursor(self, block: Value, following: Value) -> Cursor:
        listed = lanes.below(block, lanes.divide_up(self.length, BLOCK))
        position = lanes.pick(listed, block * BLOCK + (self.column(0) & (BLOCK - 1)), self.length)
        keys = [position + i for i in range(0, 2 * self.tiles, self.run)]
        return Cursor(position, [self.line.fetch(key, key < self.length) for key in keys], following)

    def begin(self, first: Value) -> Cursor:
        return self.cursor(self.block(first), self.block(first + 1))

    def pipeline(
        self,
        first: Value,
        cursor: Cursor,
        stages: Shared,
        prepare: Callable[[], None],
        consume: Callable[[Value, Shared, Value], None],
    ) -> None:
        """Calls `consume(chunk, its stage, visibility bits)` for each chunk, through two stages.

        `prepare` runs between two block barriers, while the first chunk is on its way.
        """
        words = stage_words(self.tiles)
        lanes.sync_block()  # Every warp has finished with the previous stretch.
        cursor, visible = self.copy(first, cursor, stages)
        prepare()
        lanes.sync_block()

        def step(chunk: Value, state: tuple[Any, ...]) -> tuple[Any, ...]:
            cursor, visible, current, free = state
            lanes.sync_warp()  # The free stage's scales have been read.
            cursor, following = self.copy(chunk + 1, cursor, stages + free)
            memory.await_copies(1)
            lanes.sync_warp()  # The scales that other lanes copied have arrived.
            consume(chunk, stages + current, visible)
            return cursor, following, free, current

        lanes.repeat(first, self.stop, 1, step, (cursor, visible, lanes.i32(0), lanes.i32(words)))

    def copy(self, chunk: Value, cursor: Cursor, stage: Shared) -> tuple[Cursor, Value]:
        """Starts a chunk's copies as one group. Returns the next cursor, and a bit for each visible key of the quad."""
        size, quarter, visible = self.pool.page_size, self.thread & 3, 0
        for first, entry in zip(range(0, 2 * self.tiles, self.run), cursor.entries, strict=True):
            slot = self.line.slot(cursor.position + first, entry)
            exists = lanes.below(slot, self.pool.slots)
            page, within = self.pool.locate(slot)
            payload = page.advance(within * PAYLOAD_BYTES + quarter * 16)
            for i in range(first, first + self.run):
                index = i // 2 * _TILE_WORDS + (i % 2 * THREADS + self.thread) * 4
                stage.copy_from(index, payload, 16, offset=(i - first) * PAYLOAD_BYTES, where=exists)
            scales = stage + _SCALES + (self.thread >> 2) * 2
            if self.run == 1:
                index, source, mine = first // 2 * _TILE_WORDS + first % 2, page.advance(within, 4), quarter == 0
                count = 1
            else:  # Each lane copies the scales of one tile.
                index, source, mine = quarter * _TILE_WORDS, page.advance(within + 2 * quarter, 4), quarter < self.tiles
                count = lanes.least(self.length - cursor.position, self.run)
            scales.copy_from(index, source, 4 * min(self.run, 2), offset=size * PAYLOAD_BYTES, where=exists & mine)
            visible |= lanes.pick(exists, ((1 << count) - 1) << first, 0)
        memory.commit_copies()
        return self.cursor(cursor.block, self.block(chunk + 2)), visible

    def prefetch(self, column: Value) -> None:
        """Brings the block at a column into L2, supposing that its slots are consecutive."""
        block = self.context.block_of(self.row, column, column < self.end)
        entry = self.line.fetch(block * BLOCK, lanes.below(block, lanes.divide_up(self.length, BLOCK)))
        slot, size = self.line.slot(block * BLOCK, entry), self.pool.page_size
        exists = lanes.below(slot, self.pool.slots)
        page, within = self.pool.locate(slot & -BLOCK)
        payload = page.advance(within, PAYLOAD_BYTES)
        for offset in range(0, BLOCK * PAYLOAD_BYTES, 128):
            payload.prefetch(offset=offset, where=exists)
        page.advance(within, 4).prefetch(offset=size * PAYLOAD_BYTES, where=exists)

    def read(self, stage: Shared, tile: int) -> tuple[list[list[Value]], list[Value]]:
        """This lane's scale group of the quad's two keys in a tile: their payload words and scale bytes."""
        stage += tile * _TILE_WORDS
        scales = stage + _SCALES + (self.thread >> 2) * 2
        payloads = [stage.load((i * THREADS + self.thread) * 4, 4) for i in (0, 1)]
        return payloads, [scales.load_byte(4 * i + (self.thread & 3)) for i in (0, 1)]
