"""What each query row may see: its line of the table, its length and its candidates.

A row's scores are its "columns". Without candidates a column is a position. With them, every eight are a listed block.
"""

import dataclasses
from typing import Literal

from pallas_kernels import tables
from pallas_kernels.gpu import lanes
from pallas_kernels.gpu.memory import Global
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.gpu.pytree import pytree, static
from pallas_kernels.records import Table
from pallas_kernels.scoring.slab import OpenSlab

BLOCK = 8
"""Positions in a candidate block."""


@pytree
class Kept:
    """So many positions at each end of a row rank as +inf."""

    first: Value
    last: Value

    def has(self, position: Value, length: Value) -> Value:
        return (position < self.first) | (position >= length - self.last)


@pytree
class Context:
    table: Table[Global]
    lengths: Global
    from_positions: bool = static()
    """`lengths` holds token positions."""
    candidates: Global | None = None
    is_sorted: bool = static(default=False)
    lists_are_scratch: bool = static(default=False)
    """`candidates` has only the rows of the current slab."""
    reach: Value | None = None
    """Rows up to this length are scored whole in spite of their candidates, because they can then share their reads."""
    only: Literal["within reach", "beyond reach"] | None = static(default=None)
    """Other rows seem empty."""
    kept: Kept | None = None
    starts: Global | None = None
    """Where each row's scores go in its row of the result, which is as wide as the capacity. Not in slabs."""

    def within(self, slab: OpenSlab) -> "Context":
        lists = self.candidates if self.lists_are_scratch else self.candidates and slab.of_input(self.candidates)
        table, lengths = tables.map_rows(self.table, slab.of_input), slab.of_input(self.lengths)
        return dataclasses.replace(self, table=table, lengths=lengths, candidates=lists)

    @property
    def rows(self) -> Value:
        return self.lengths.shape[0]

    def length(self, row: Value) -> Value:
        """Visible keys; 0 for a row past the last."""
        given = self.lengths.integer(row, where=row < self.rows)
        if self.from_positions:
            given = lanes.divide(lanes.clamp(given, -1, lanes.INT_MAX - 1) + 1, self.table.ratio)
        room = tables.capacity(self.table)
        length = lanes.clamp(given, 0, room if self.starts is None else room - self.start(row))
        if self.only is None:
            return length
        assert self.reach is not None
        return lanes.pick(length <= self.reach, *((length, 0) if self.only == "within reach" else (0, length)))

    def start(self, row: Value) -> Value:
        if self.starts is None:
            return 0
        return lanes.clamp(self.starts.integer(row, where=row < self.rows), 0, tables.capacity(self.table))

    def columns(self, length: Value) -> Value:
        """How many scores a row of this length has. The visible blocks of a sorted list are its first."""
        if self.candidates is None:
            return length
        listed = self.candidates.shape[1]
        return BLOCK * (lanes.least(listed, lanes.divide_up(length, BLOCK)) if self.is_sorted else listed)

    def block_of(self, row: Value, column: Value, where: Value) -> Value:
        """The block that holds a column, as listed; -1 where there is none."""
        if self.candidates is None:
            return lanes.pick(where, lanes.divide(column, BLOCK), -1)
        return self.candidates.integer(row, lanes.divide(column, BLOCK), where=where)
