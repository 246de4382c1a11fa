"""Streams one row's keys from the paged cache into a warpgroup's shared memory, a chunk at a time.

A chunk is 1, 2 or 4 tiles of 64 keys, the tensor cores' left operand. A quad of lanes has two keys of each tile, which
are consecutive columns of the row, and copies them itself, so only its warp need wait for them. With two tiles:

    column    0 1   2 3   4 5   6 7   ..   124 125   126 127
    quad       0     0     1     1            31        31
    tile       0     1     0     1             0         1

Any gather therefore costs the same. Finding a key takes up to three dependent reads, so each is a chunk further ahead:

    chunk     c            c + 1        c + 2          c + 3
              is scored    is copied    its entries    its candidate id is read

A stage holds a chunk, and there are two. For each tile it has every thread's payloads, in pieces of 16 bytes that are
interleaved so as to avoid bank conflicts, and then every quad's two scales.
"""

from collections.abc import Callable
from typing import NamedTuple

from pallas_kernels import tables
from pallas_kernels.gpu import floats, lanes, memory
from pallas_kernels.gpu.memory import Global, Pointer, Shared
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.records import PageTable, Table
from pallas_kernels.scoring.context import BLOCK, Context
from pallas_kernels.scoring.format import SCALE_BYTES, KeyFormat, Quarter, slot_bytes
from pallas_kernels.scoring.pages import Pool

THREADS, TILE = 128, 64
_PIECE_BYTES, _LINE_BYTES = 16, 128
_QUAD_BYTES = 4 * _PIECE_BYTES
_NO_SCALE = floats.bits_of(1.0)


class Cursor(NamedTuple):
    """What a thread has read ahead for the next two chunks to be copied."""

    position: Value
    """The first of its keys in the next chunk; the row's length if there is none."""
    entries: list[Value]
    block: Value
    """Its block in the chunk after."""


class Flight(NamedTuple):
    """A chunk that is on its way."""

    cursor: Cursor
    visible: Value
    """A bit for each of the quad's keys."""
    stage: Value
    free_stage: Value
    """Both as offsets, in words."""


class Chunk(NamedTuple):
    """One that has arrived."""

    stream: "KeyStream"
    stage: Shared
    column: Value
    """The quad's first."""
    visible: Value

    def scales(self, tile: int) -> list[Value]:
        return self.stream.read_scales(self.stage, tile)

    def keys(self, tile: int) -> list[Quarter]:
        """This lane's part of the quad's two keys in a tile."""
        return list(map(Quarter, self.stream.read_payloads(self.stage, tile), self.scales(tile)))


def has_runs(table: Table[Global], page_size: int) -> bool:
    """Whether one entry locates a whole block of keys, in a cache with pages of this size."""
    return isinstance(table, PageTable) and table.page_size % BLOCK == page_size % BLOCK == 0


def stage_words(tiles: int, key_format: KeyFormat) -> int:
    return tiles * TILE * slot_bytes(key_format) // 4


class KeyStream:
    """Use it in the order `look_ahead`, `start`, `for_each_chunk`, with other start-up work between them."""

    def __init__(
        self, thread: Value, tiles: int, pool: Pool, context: Context, row: Value, length: Value, stop: Value
    ) -> None:
        """Nothing is read from chunk `stop` on."""
        self.thread, self.tiles, self.pool, self.context = thread, tiles, pool, context
        self.row, self.length, self.stop = row, length, stop
        self.line = tables.Line.of(context.table, row)
        self.end = lanes.least(stop * (TILE * tiles), context.columns(length))
        self.run = 2 * tiles if has_runs(context.table, pool.page_size) else 1
        """The quad's keys that one table entry locates."""
        self.payload_bytes, self.tile_words = pool.format.payload_bytes, stage_words(1, pool.format)
        self.pieces = self.payload_bytes // _QUAD_BYTES
        """Of a key, for each lane."""

    def column(self, chunk: Value) -> Value:
        """The first of this thread's quad."""
        return chunk * (TILE * self.tiles) + (self.thread >> 2) * (2 * self.tiles)

    def look_ahead(self, first: Value) -> Cursor:
        """Starts the reads that locate chunk `first`."""
        return self._cursor(self._block(first), self._block(first + 1))

    def start(self, first: Value, cursor: Cursor, stages: Shared) -> Flight:
        """Starts copying chunk `first`. Every warp must have finished with the stages."""
        cursor, visible = self._copy(first, cursor, stages)
        return Flight(cursor, visible, lanes.i32(0), lanes.i32(self.tiles * self.tile_words))

    def for_each_chunk[T](
        self, first: Value, flight: Flight, stages: Shared, carry: T
    ) -> Callable[[Callable[[Chunk, T], T]], None]:
        """A decorator, which runs `carry = consume(chunk, carry)` for each chunk."""

        def run(consume: Callable[[Chunk, T], T]) -> None:
            def step(chunk: Value, state: tuple[Flight, T]) -> tuple[Flight, T]:
                flight, carry = state
                lanes.sync_warp()  # The free stage has been read.
                cursor, visible = self._copy(chunk + 1, flight.cursor, stages + flight.free_stage)
                memory.await_copies(1)
                lanes.sync_warp()  # What other lanes copied has arrived.
                carry = consume(Chunk(self, stages + flight.stage, self.column(chunk), flight.visible), carry)
                return Flight(cursor, visible, stage=flight.free_stage, free_stage=flight.stage), carry

            lanes.repeat(first, self.stop, 1, step, (flight, carry))

        return run

    def read_scales(self, stage: Shared, tile: int) -> list[Value]:
        if not self.pool.has_scales:
            return [_NO_SCALE] * 2
        scales = self._scales(stage + tile * self.tile_words)
        return [self.pool.format.read_scale(scales, key, self.thread & 3) for key in (0, 1)]

    def read_payloads(self, stage: Shared, tile: int) -> list[list[Value]]:
        stage, size = stage + tile * self.tile_words, self.pool.format.run_bytes
        # A shorter run is half of a piece, which another lane of the quad may have copied.
        mine = stage + (self.thread * 4 if size == _PIECE_BYTES else (self.thread >> 2) * 16 + (self.thread & 3) * 2)

        def run(key: int, offset: int) -> list[Value]:
            piece, rest = divmod(offset, _QUAD_BYTES)
            return mine.load(self._piece_start(key, piece) + rest // 4, size // 4)

        return [[x for offset in range(0, self.payload_bytes, 4 * size) for x in run(key, offset)] for key in (0, 1)]

    def prefetch(self, column: Value) -> None:
        """Brings the block at a column into L2, supposing that its slots are consecutive."""
        block = self.context.block_of(self.row, column, column < self.end)
        entry = self.line.fetch(block * BLOCK, lanes.below(block, lanes.divide_up(self.length, BLOCK)))
        slot = self.line.slot(block * BLOCK, entry)
        exists = lanes.below(slot, self.pool.slots)
        if not self.pool.is_paged:  # The cache may end within the block.
            for key in range(BLOCK):
                self.pool.pages.at(slot + key).prefetch(where=exists & (slot + key < self.pool.slots))
            return
        page, within = self.pool.locate(slot & -BLOCK)
        payload = page.advance(within, self.payload_bytes)
        for offset in range(0, BLOCK * self.payload_bytes, _LINE_BYTES):
            payload.prefetch(offset=offset, where=exists)
        page.advance(within, SCALE_BYTES).prefetch(offset=self.pool.scales_offset, where=exists)

    def _piece_start(self, key: int, piece: int) -> int:
        """Within a tile; that of thread 0."""
        return (key * self.pieces + piece) * THREADS * 4

    def _scales(self, tile: Shared) -> Shared:
        return tile + TILE * self.payload_bytes // 4 + (self.thread >> 2) * 2

    def _block(self, chunk: Value) -> Value:
        column = self.column(chunk)
        return self.context.block_of(self.row, column, column < self.end)

    def _cursor(self, block: Value, following: Value) -> Cursor:
        listed = lanes.below(block, lanes.divide_up(self.length, BLOCK))
        position = lanes.pick(listed, block * BLOCK + (self.column(0) & (BLOCK - 1)), self.length)
        firsts = [position + i for i in range(0, 2 * self.tiles, self.run)]
        return Cursor(position, [self.line.fetch(first, first < self.length) for first in firsts], following)

    def _copy(self, chunk: Value, cursor: Cursor, stage: Shared) -> tuple[Cursor, Value]:
        """Starts a chunk's copies as one set. Returns the next cursor, and a bit for each visible key of the quad."""
        quarter = self.thread & 3
        visible: Value = 0
        for first, entry in zip(range(0, 2 * self.tiles, self.run), cursor.entries, strict=True):
            slot = self.line.slot(cursor.position + first, entry)
            exists = lanes.below(slot, self.pool.slots)
            page, within = self.pool.locate(slot)
            payload = page.advance(within * self.payload_bytes + quarter * _PIECE_BYTES)
            self._copy_payloads(stage, first, payload, exists)

            scales = self._scales(stage)
            count: Value = 1
            if self.run == 1:  # One lane copies the key's scale.
                index: Value = first // 2 * self.tile_words + first % 2
                source, mine = self.pool.scales_base(slot, page).advance(within, SCALE_BYTES), quarter == 0
            else:  # Each lane copies the two scales of one tile.
                index = quarter * self.tile_words
                source, mine = page.advance(within + 2 * quarter, SCALE_BYTES), quarter < self.tiles
                count = lanes.least(self.length - cursor.position, self.run)
            size = SCALE_BYTES * min(self.run, 2)
            if self.pool.has_scales:
                scales.copy_from(index, source, size, offset=self.pool.scales_offset, where=exists & mine)
            visible |= lanes.pick(exists, ((1 << count) - 1) << first, 0)
        memory.commit_copies()
        return self._cursor(cursor.block, self._block(chunk + 2)), visible

    def _copy_payloads(self, stage: Shared, first: int, source: Pointer, where: Value) -> None:
        """This lane's pieces of the run that starts with the quad's key `first`."""
        for key in range(first, first + self.run):
            for piece in range(self.pieces):
                index = key // 2 * self.tile_words + self._piece_start(key % 2, piece) + self.thread * 4
                offset = (key - first) * self.payload_bytes + piece * _QUAD_BYTES
                stage.copy_from(index, source, _PIECE_BYTES, offset=offset, where=where)
