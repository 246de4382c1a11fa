"""Blocks of a request's positions, whose keys and values are found through a table."""

import dataclasses

from pallas_kernels import tables
from pallas_kernels.attention import lists
from pallas_kernels.attention.rows import PIECE, TILE, Row, Run
from pallas_kernels.gpu import lanes
from pallas_kernels.gpu.memory import Global
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.gpu.pytree import pytree, static
from pallas_kernels.records import Table

DIM = 128
_PIECES = DIM // PIECE


@pytree
class BlockLists:
    """A `lists.Lists`."""

    k: Global
    v: Global
    table: Table[Global]
    lengths: Global
    blocks: Global
    block_size: int = static()

    @property
    def key_pieces(self) -> int:
        return _PIECES

    @property
    def value_pieces(self) -> range:
        return range(_PIECES, 2 * _PIECES)

    @property
    def is_fp8(self) -> bool:
        return self.k.dtype.itemsize == 1

    def prefetch(self, row: Value, kv_head: Value, first: Value, stop: Value, thread: Value) -> None:
        lists.prefetch(self.blocks[kv_head][row], 0, lanes.INT_MAX, thread)
        for by_row in self.lengths, getattr(self.table, tables.by_row(self.table)):
            if len(by_row.shape) == 1:
                by_row.at(row).prefetch(where=thread == 0)

    def open(self, row: Value, kv_head: Value) -> "_Listing":
        length = lanes.clamp(self.lengths.integer(row), 0, tables.capacity(self.table))
        return _Listing(self, kv_head, self.blocks[kv_head][row], tables.Line.of(self.table, row), length)


@dataclasses.dataclass(frozen=True)
class _Listing:
    of: BlockLists
    kv_head: Value
    blocks: Global
    line: tables.Line
    length: Value

    def _has(self, block: Value) -> Value:
        return lanes.below(block, lanes.divide_up(self.length, self.of.block_size))

    def stop(self, first: Value, stop: Value) -> Value:
        size = self.of.block_size
        used = lists.used(self.blocks, lanes.divide(first * TILE, size), lanes.divide_up(stop * TILE, size), self._has)
        return lanes.clamp(lanes.divide_up(used * size, TILE), first, stop)

    def _position(self, tile: Value, number: Value) -> tuple[Value, Value]:
        """And whether it is visible."""
        size, place = self.of.block_size, tile * TILE + number
        entry = lanes.divide(tile, size // TILE) if size % TILE == 0 else lanes.divide(place, size)
        block = self.blocks.integer(entry, where=entry < self.blocks.shape[0])
        position = lanes.pick(self._has(block), (block - entry) * size + place, self.length)
        return position, position < self.length

    def entry(self, tile: Value, number: Value) -> Value:
        return self.line.fetch(*self._position(tile, number))

    def row(self, tile: Value, number: Value, entry: Value) -> Row:
        slot, of = self.line.slot(self._position(tile, number)[0], entry), self.of
        runs = [Run(pool.at(slot, self.kv_head), _PIECES, of.is_fp8) for pool in (of.k, of.v)]
        return Row(lanes.below(slot, of.k.shape[0]), runs)
