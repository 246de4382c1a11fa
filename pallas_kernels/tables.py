"""Page tables, token tables, slot lists and spans: their checks on the host, and how a kernel reads them."""

import dataclasses
from collections.abc import Callable
from typing import overload

from pallas_kernels import axes, checks
from pallas_kernels.gpu import lanes
from pallas_kernels.gpu.buffer import Buffer, Size, elementwise
from pallas_kernels.gpu.memory import Global
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.gpu.pytree import pytree
from pallas_kernels.records import PagedTokenTable, PageTable, SlotList, Span, Table, TokenTable

AXES = axes.vectors("table.requests", "table.starts")


@pytree
class _PassedSlotList(SlotList[Buffer]):
    """Its capacity is a leaf, and so can be a `Size`."""

    capacity: int | None = None


@pytree
class _PassedSpan(Span[Buffer]):
    """Likewise."""

    capacity: int = 0


def operand(table: Table[Buffer]) -> Table[Global]:
    """The form in which a kernel takes a table."""
    if isinstance(table, SlotList):
        table = _PassedSlotList(table.slots, table.starts, Size(capacity(table)), table.ratio)
    elif isinstance(table, Span):
        table = _PassedSpan(table.starts, Size(table.capacity), table.ratio)
    return elementwise(table)


def by_row(table: Table[Global]) -> str:
    """The member that has an element for each row."""
    if isinstance(table, SlotList | Span):
        return "starts"
    return "requests" if table.requests is not None else "pages" if isinstance(table, PageTable) else "slots"


def map_rows(table: Table[Global], cut: Callable[[Global], Global]) -> Table[Global]:
    name = by_row(table)
    return type(table)(**{**vars(table), name: cut(getattr(table, name))})


def prefetch_lines(table: Table[Global], thread: Value) -> None:
    if len((lines := getattr(table, by_row(table))).shape) == 1:
        lines.at(thread).prefetch(where=thread < lines.shape[0])


def entries[A](table: PageTable[A] | TokenTable[A]) -> A:
    return table.pages if isinstance(table, PageTable) else table.slots


@overload
def capacity(table: Table[Buffer]) -> int: ...
@overload
def capacity(table: Table[Global]) -> Value: ...
def capacity(table: Table[Global]) -> Value:
    """How many keys a line of the table can address."""
    if isinstance(table, Span):
        return table.capacity
    if isinstance(table, SlotList):
        return max(table.slots.shape[0], 1) if table.capacity is None else table.capacity
    width = entries(table).shape[1]
    if isinstance(table, PageTable):
        return width * table.page_size
    return lanes.divide_up(width, table.ratio) if isinstance(table.slots, Global) else -(-width // table.ratio)


def check(table: Table[Buffer], rows: int) -> None:
    if not isinstance(table, PageTable | TokenTable | SlotList | Span):
        raise TypeError(
            "table must be a PageTable or a TokenTable or a SlotList or a Span; wrap a bare array in one of them"
        )
    checks.integer("table.ratio", table.ratio, 1, 128)
    if isinstance(table, Span):
        checks.array("table.starts", table.starts, checks.INDEX, rows)
        checks.integer("table.capacity", table.capacity, 1, checks.MAX_WIDTH)
        return
    if isinstance(table, SlotList):
        checks.array("table.slots", table.slots, checks.INDEX, "keys")
        checks.array("table.starts", table.starts, checks.INDEX, rows)
        checks.integer("table.capacity (by default the length of table.slots)", capacity(table), 1, checks.MAX_WIDTH)
        return
    name = "table.pages" if isinstance(table, PageTable) else "table.slots"
    lines = checks.array(name, entries(table), checks.INDEX, rows if table.requests is None else "lines", "width")
    if rows and not lines.shape[0]:
        raise ValueError(f"{name} must have at least one line, got none")
    checks.optional("table.requests", table.requests, checks.INDEX, rows)
    if isinstance(table, PageTable | PagedTokenTable):
        checks.integer("table.page_size", table.page_size, 1, checks.MAX_WIDTH)
    checks.width(name, capacity(table))


@dataclasses.dataclass(frozen=True)
class Line:
    """One row's line of a table. Reading an entry and using it are two steps, so that other work can go between."""

    table: Table[Global]
    entries: Global
    exists: Value
    start: Value = -1
    """Of a span, which has no other entry."""

    @classmethod
    def of(cls, table: Table[Global], row: Value, where: Value = True) -> "Line":
        if isinstance(table, Span):
            return cls(table, table.starts, where, table.starts.integer(row, where=where))
        if isinstance(table, SlotList):
            start = table.starts.integer(row, where=where)
            return cls(table, table.slots.run(start, table.slots.shape[0] - start), start >= 0)
        if table.requests is None:
            return cls(table, entries(table)[row], where)
        line = table.requests.integer(row, where=where)
        return cls(table, entries(table)[line], lanes.below(line, entries(table).shape[0]))

    def fetch(self, position: Value, where: Value) -> Value:
        """The entry for a position within the capacity; -1 where there is none."""
        table = self.table
        if isinstance(table, Span):
            return lanes.pick(where, self.start, -1)
        if isinstance(table, SlotList):
            return self.entries.integer(position, where=where & self.exists & (position < self.entries.shape[0]))
        if isinstance(table, PagedTokenTable):
            column = lanes.divide(position, table.page_size) * table.page_size
        else:
            column = lanes.divide(position, table.page_size) if isinstance(table, PageTable) else position * table.ratio
        return self.entries.integer(column, where=where if self.exists is True else where & self.exists)

    def slot(self, position: Value, entry: Value) -> Value:
        """The slot that `entry` gives the position; -1 if it is negative or would not fit an int32."""
        if isinstance(self.table, Span):
            return lanes.pick(lanes.below(entry, lanes.INT_MAX - checks.MAX_WIDTH), entry + position, -1)
        if isinstance(self.table, SlotList):
            return lanes.pick(lanes.below(entry, lanes.INT_MAX), entry, -1)
        if isinstance(self.table, PagedTokenTable):
            size = self.table.page_size
            slot = entry + position - lanes.divide(position, size) * size
            return lanes.pick(lanes.below(entry, 2**31 - size), slot, -1)
        if isinstance(self.table, TokenTable):
            return lanes.pick(lanes.below(entry, lanes.INT_MAX), lanes.divide(entry, self.table.ratio), -1)
        size = self.table.page_size
        slot = (entry - lanes.divide(position, size)) * size + position
        return lanes.pick(lanes.below(entry, 2**31 // size), slot, -1)

    def slots(self, positions: list[Value], exist: list[Value]) -> list[Value]:
        fetched = list(map(self.fetch, positions, exist))
        return list(map(self.slot, positions, fetched))
