"""Page and token tables: their checks on the host, and how a kernel reads them."""

import dataclasses
from typing import Any

from pallas_kernels import checks
from pallas_kernels.gpu import lanes
from pallas_kernels.gpu.memory import Global
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.records import PageTable, Table, TokenTable


def entries(table: Table) -> Any:
    return table.pages if isinstance(table, PageTable) else table.slots


def capacity(table: Table) -> Value:
    """How many keys a line of the table can address."""
    width = entries(table).shape[1]
    return width * table.page_size if isinstance(table, PageTable) else lanes.divide_up(width, table.ratio)


def check(table: Any, rows: int) -> None:
    if not isinstance(table, PageTable | TokenTable):
        raise TypeError("table must be a PageTable or a TokenTable; wrap a bare array in one of them")
    name = "table.pages" if isinstance(table, PageTable) else "table.slots"
    lines = checks.array(name, entries(table), ["int32"], rows if table.requests is None else "lines", "width").shape[0]
    if rows and not lines:
        raise ValueError(f"{name} must have at least one line, got none")
    checks.optional("table.requests", table.requests, checks.INDEX, rows)
    checks.integer("table.ratio", table.ratio, 1, 128)
    if isinstance(table, PageTable):
        checks.integer("table.page_size", table.page_size, 1, checks.MAX_WIDTH)
    checks.width(name, capacity(table))


@dataclasses.dataclass(frozen=True)
class Line:
    """One row's line of a table. Reading an entry and using it are two steps, so that other work can go between."""

    table: Table
    entries: Global
    exists: Value

    @classmethod
    def of(cls, table: Table, row: Value, where: Value = True) -> "Line":
        if table.requests is None:
            return cls(table, entries(table)[row], where)
        line = table.requests.integer(row, where=where)
        return cls(table, entries(table)[line], lanes.below(line, entries(table).shape[0]))

    def fetch(self, position: Value, where: Value) -> Value:
        """The entry for a position within the capacity; -1 where there is none."""
        table = self.table
        column = lanes.divide(position, table.page_size) if isinstance(table, PageTable) else position * table.ratio
        return self.entries.integer(column, where=where if self.exists is True else where & self.exists)

    def slot(self, position: Value, entry: Value) -> Value:
        """The slot that `entry` gives the position; -1 if it is negative or would not fit an int32."""
        if isinstance(self.table, TokenTable):
            return lanes.pick(entry >= 0, lanes.divide(entry, self.table.ratio), -1)
        size = self.table.page_size
        slot = (entry - lanes.divide(position, size)) * size + position
        return lanes.pick(lanes.below(entry, 2**31 // size), slot, -1)

    def slots(self, positions: list[Value], exist: list[Value]) -> list[Value]:
        fetched = list(map(self.fetch, positions, exist))
        return list(map(self.slot, positions, fetched))
