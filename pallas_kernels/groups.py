"""Consecutive rows of one request, in groups that a kernel scores against one read of the keys."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

from jax import lax

from pallas_kernels import checks
from pallas_kernels.gpu import lanes
from pallas_kernels.gpu.memory import Global
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.gpu.pytree import pytree, static

MOST_DRAFTS = 16
"""Up to this many rows a request are a speculative draft, whose length is fixed and worth a kernel of its own."""


def check_starts(name: str, starts: object) -> int:
    """Returns the number of requests."""
    requests = checks.array(name, starts, checks.INDEX, "requests + 1").shape[0] - 1
    if requests < 0:
        raise ValueError(f"{name} must have an entry for each request and one more, got {requests + 1}")
    return requests


def check(rows: int, rows_per_request: int, row_starts: object = None) -> None:
    checks.integer("rows_per_request", rows_per_request, 1, lanes.INT_MAX)
    if rows % rows_per_request:
        raise ValueError(f"rows_per_request must divide the {rows} rows, got {rows_per_request}")
    if row_starts is not None:
        check_starts("row_starts", row_starts)
        if rows_per_request != 1:
            raise ValueError("give either rows_per_request or row_starts, and not both")


def even_size(rows_per_request: int, most: int) -> int:
    """The size of as few groups as `most` rows in each allows, if they are as small as can be."""
    return -(-rows_per_request // -(-rows_per_request // most))


class _Bounds(NamedTuple):
    low: Value
    high: Value


def last_at_most(limit: Value, count: Value, value: Callable[[Value], Value]) -> Value:
    """The last `i` up to `count` whose ascending `value(i)` is at most `limit`; 0 if there is none."""

    def halve(bounds: _Bounds) -> _Bounds:
        middle = (bounds.low + bounds.high + 1) >> 1
        reached = value(middle) <= limit
        return _Bounds(lanes.pick(reached, middle, bounds.low), lanes.pick(reached, bounds.high, middle - 1))

    return lax.while_loop(lambda bounds: bounds.low < bounds.high, halve, _Bounds(lanes.i32(0), lanes.i32(count))).low


@dataclasses.dataclass(frozen=True)
class Group:
    first: Value
    count: Value


@pytree
class Groups:
    """Each request's rows, cut into groups of `size`, some of which may be empty. `leader` needs a size up to 32."""

    size: int = static()
    per_request: Value = 1
    starts: Global | None = None
    """If given, the requests are ragged, and each row from the last entry on is alone."""
    offset: Value | None = None
    """A kernel's rows begin at this one of the batch."""

    @property
    def all_full(self) -> bool:
        is_plain = self.starts is None and self.offset is None
        return is_plain and isinstance(self.per_request, int) and self.per_request % self.size == 0

    def within(self, offset: Value, rows: Value) -> "Groups":
        """For a slab of the batch. It keeps only the requests that reach into the slab, or its cost would be theirs."""
        whole = dataclasses.replace(self, offset=offset)
        if self.starts is None:
            return whole
        requests, start = self.starts.shape[0] - 1, lambda request: whole._start(request, rows)
        first, last = (last_at_most(row, requests, start) for row in (0, rows - 1))
        entries = lanes.clamp(last + 1, first, requests) - first + 1
        return dataclasses.replace(whole, starts=self.starts.run(first, entries))

    def count(self, rows: Value) -> Value:
        if self.starts is not None:
            requests = self.starts.shape[0] - 1
            return self._first_index(requests, rows) + rows - self._start(requests, rows)
        if self.offset is None:
            return lanes.divide(rows, self.per_request) * self._parts
        return lanes.pick(rows > 0, self._index_of(self.offset + rows - 1) + 1 - self._index_of(self.offset), 0)

    def get(self, index: Value, rows: Value) -> Group:
        if self.all_full:
            return Group(index * self.size, self.size)
        first, end = self._uniform(index) if self.starts is None else self._ragged(index, rows)
        start = lanes.greatest(first, 0)
        return Group(start, lanes.greatest(lanes.least(lanes.least(end, first + self.size), rows) - start, 0))

    def longest(self, group: Group, length: Callable[[Value], Value]) -> Value:
        """The largest `length(row)`, which must be 0 for a row past the last."""
        rows = [lanes.pick(i < group.count, group.first + i, lanes.INT_MAX) for i in range(self.size)]
        return lanes.largest(list(map(length, rows)))

    def leader(self, group: Group, lane: Value, lengths: Value) -> Value:
        """A longest row, whose line of the table serves the group. Lane `i` of the warp has row `i`'s length."""
        if self.size == 1:
            return group.first
        # With its lane in the low five bits, the greatest length also says whose it is.
        return group.first + (lanes.warp_reduce("max", lanes.pick(lane < group.count, lengths << 5 | lane, 0)) & 31)

    @property
    def _parts(self) -> Value:
        return lanes.divide_up(self.per_request, self.size)

    def _index_of(self, row: Value) -> Value:
        request = lanes.divide(row, self.per_request)
        return request * self._parts + lanes.divide(row - request * self.per_request, self.size)

    def _uniform(self, index: Value) -> tuple[Value, Value]:
        """A group's first row, and the end of its request."""
        offset = 0 if self.offset is None else self.offset
        index += self._index_of(offset) if self.offset is not None else 0
        request = lanes.divide(index, self._parts)
        start = request * self.per_request - offset
        return start + (index - request * self._parts) * self.size, start + self.per_request

    def _start(self, request: Value, rows: Value) -> Value:
        assert self.starts
        offset = 0 if self.offset is None else self.offset
        given = self.starts.integer(request, where=lanes.below(request - 1, self.starts.shape[0] - 1), other=0)
        return lanes.clamp(given, offset, offset + rows) - offset

    def _first_index(self, request: Value, rows: Value) -> Value:
        """This leaves every request room for its groups, with no sum over the earlier ones."""
        return lanes.divide(self._start(request, rows), self.size) + request

    def _ragged(self, index: Value, rows: Value) -> tuple[Value, Value]:
        assert self.starts
        requests = self.starts.shape[0] - 1
        request = last_at_most(index, requests, lambda i: self._first_index(i, rows))
        nth, alone = index - self._first_index(request, rows), request == requests
        first = self._start(request, rows) + lanes.pick(alone, nth, nth * self.size)
        return first, lanes.pick(alone, first + 1, self._start(request + 1, rows))
