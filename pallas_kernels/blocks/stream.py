"""Streams a shard's keys into one warp's shared memory, a chunk of 32 at a time.

Each lane looks up one key of the chunk, so any table costs about the same. The warp then copies whole keys together.

A stage has the keys one after another, in pieces of 16 bytes. A quad reads four pieces of one key, and two quads share
a turn at the banks, so odd keys swap the halves of every 128 bytes:

    key 0    0 1 2 3  4 5 6 7 | ..
    key 1    4 5 6 7  0 1 2 3 | ..
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

from jax import lax

from pallas_kernels import scalars, tables
from pallas_kernels.blocks.shard import DIM, Shard
from pallas_kernels.gpu import lanes, memory
from pallas_kernels.gpu.memory import Global, Pointer, Shared
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.records import PageTable, Table

CHUNK = 32


def stage_words(itemsize: int) -> int:
    return CHUNK * DIM * itemsize // 4


def chunks_per_block(block_size: int) -> int:
    return -(-block_size // CHUNK)


def open_pool(keys: Global, layer: scalars.Scalar | None, table: Table[Global]) -> tuple[Global, Value]:
    """One layer's keys, by slot or by page, and the number of their slots."""
    pool, count = scalars.layer_of(keys, layer)
    return pool, count * table.page_size if isinstance(table, PageTable) and len(pool.shape) == 3 else count


class Flight(NamedTuple):
    """The chunks that are on their way."""

    entry: Value
    """This lane's, of the next chunk to be copied."""
    visible: list[Value]
    """For each, oldest first, a bit for each key."""
    stage: Value
    """The oldest one's, as an offset in words."""


class _Probe(NamedTuple):
    position: Value
    is_hidden: Value


@dataclasses.dataclass(frozen=True)
class KeyStream:
    """Use it in the order `look_ahead`, `start`, `drain`, with other start-up work between them."""

    lane: Value
    keys: Global
    slots: Value
    """In `keys`."""
    shard: Shard[Value]
    line: tables.Line
    length: Value
    stop: Value
    """Nothing is read from this column on."""
    team: int = 1
    teammate: Value = 0
    """A team of warps takes each block's chunks in turn. Every warp numbers only its own."""

    @property
    def chunks_per_column(self) -> int:
        return chunks_per_block(self.shard.block_size) // self.team

    @property
    def _pieces(self) -> int:
        """Of 16 bytes, in a key."""
        return DIM * self.keys.dtype.itemsize // 16

    def split(self, chunk: Value) -> tuple[Value, Value]:
        """A chunk's column, and its first key's place in that block."""
        column = lanes.divide(chunk, self.chunks_per_column)
        return column, ((chunk - column * self.chunks_per_column) * self.team + self.teammate) * CHUNK

    def position(self, chunk: Value) -> Value:
        """The position of a chunk's first key."""
        column, within = self.split(chunk)
        return self.shard.block(column) * self.shard.block_size + within

    def fetch(self, chunk: Value) -> Value:
        """The table entry of this lane's key."""
        (column, within), position = self.split(chunk), self.position(chunk) + self.lane
        inside = (column < self.stop) & (within + self.lane < self.shard.block_size)
        return self.line.fetch(position, inside & (position < self.length))

    def _slot(self, chunk: Value, entry: Value) -> Value:
        slot = self.line.slot(self.position(chunk) + self.lane, entry)
        return lanes.pick(lanes.below(slot, self.slots), slot, -1)

    def _key(self, base: Pointer, slot: Value) -> Pointer:
        if len(self.keys.shape) == 2 or not isinstance(self.line.table, PageTable):
            return base.advance(slot, self.keys.strides[0])
        page = lanes.divide(slot, size := self.line.table.page_size)
        return base.advance(page, self.keys.strides[0]).advance(slot - page * size, self.keys.strides[1])

    def first_visible(self, block: Value) -> Value:
        """The lowest visible position of this lane's own block; the length if it has none."""
        end = lanes.least((block + 1) * self.shard.block_size, self.length)

        def probe(position: Value) -> _Probe:
            slot = self.line.slot(position, self.line.fetch(position, position < end))
            return _Probe(position, (position < end) & ~lanes.below(slot, self.slots))

        first = probe(block * self.shard.block_size)
        found = lax.while_loop(lambda last: last.is_hidden, lambda last: probe(last.position + 1), first).position
        return lanes.pick(found < end, found, self.length)

    def prefetch(self, chunk: Value, entry: Value) -> None:
        slot = self._slot(chunk, entry)
        for offset in range(0, 16 * self._pieces, 128):
            self._key(self.keys.base, slot).prefetch(offset=offset, where=slot >= 0)

    def _word(self, key: Value, piece: Value) -> Value:
        """Within a stage."""
        return (key * self._pieces + (piece ^ (key & 1) * 4)) * 4

    def copy(self, chunk: Value, entry: Value, stage: Shared) -> Value:
        """Starts a chunk's copies as one set. Returns a bit for each visible key."""
        slot, pieces = self._slot(chunk, entry), self._pieces
        key, piece = lanes.divide(self.lane, pieces), self.lane & (pieces - 1)
        source, target = self.keys.base.advance(piece, 16), stage + self._word(key, piece)
        for first in range(0, CHUNK, 32 // pieces):
            its = lanes.shuffle(slot, first + key)
            target.copy_from(first * pieces * 4, self._key(source, its), 16, where=its >= 0)
        memory.commit_copies()
        return lanes.warp_ballot(slot >= 0)

    def read(self, stage: Shared, octet: int) -> list[Value]:
        """Every fourth piece of this quad's key among eight, as words."""
        key, quarter = self.lane >> 2, self.lane & 3
        halves = [stage + self._word(key, quarter + half) for half in (0, 4)]
        first = 8 * octet * self._pieces * 4
        return [word for i in range(0, self._pieces * 4, 32) for half in halves for word in half.load(first + i, 4)]

    def look_ahead(self, first: Value, depth: int) -> list[Value]:
        """The entries with which `start` fills `depth` stages, and one more."""
        return [self.fetch(first + i) for i in range(depth + 1)]

    def start(self, first: Value, entries: list[Value], stages: Shared) -> Flight:
        """Starts a copy into each stage."""
        words = stage_words(self.keys.dtype.itemsize)
        visible = [self.copy(first + i, entry, stages + i * words) for i, entry in enumerate(entries[:-1])]
        return Flight(entries[-1], visible, lanes.i32(0))

    def drain[Taken, State](
        self,
        first: Value,
        stop: Value,
        stages: Shared,
        flight: Flight,
        take: Callable[[Shared], Taken],
        absorb: Callable[[Value, Value, Taken, State], State],
        state: State,
    ) -> None:
        """For each chunk: `take(its stage)`, a refill of that stage, and `absorb(chunk, visible, taken, state)`."""
        depth, words = len(flight.visible), stage_words(self.keys.dtype.itemsize)

        def step(chunk: Value, carry: tuple[Flight, State]) -> tuple[Flight, State]:
            flight, state = carry
            memory.await_copies(depth - 1)
            lanes.sync_warp()  # What the other lanes copied has arrived.
            taken = take(stages + flight.stage)
            lanes.sync_warp()  # The stage has been read.
            newest = self.copy(chunk + depth, flight.entry, stages + flight.stage)
            entry = self.fetch(chunk + depth + 1)
            state = absorb(chunk, flight.visible[0], taken, state)
            following = lanes.pick(flight.stage == (depth - 1) * words, 0, flight.stage + words)
            return Flight(entry, [*flight.visible[1:], newest], following), state

        lanes.repeat(first, stop, 1, step, (flight, state))
