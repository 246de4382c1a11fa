"""Consecutive rows of one request, in groups that a kernel scores against one read of the keys."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from pallas_kernels import checks
from pallas_kernels.gpu import lanes
from pallas_kernels.gpu.ptx import Value


def check(rows: int, rows_per_request: Any) -> None:
    checks.integer("rows_per_request", rows_per_request, 1, lanes.INT_MAX)
    if rows % rows_per_request:
        raise ValueError(f"rows_per_request must divide the {rows} rows, got {rows_per_request}")


class Group(NamedTuple):
    first: Value
    count: Value


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Groups:
    """Each request's rows, cut into groups of `size`, which is at most 32."""

    per_request: int = dataclasses.field(metadata={"static": True})
    size: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, rows_per_request: int, most: int) -> "Groups":
        """As few groups as `most` rows in each allows, and those as small as can be."""
        return cls(rows_per_request, -(-rows_per_request // -(-rows_per_request // most)))

    @property
    def _parts(self) -> int:
        return -(-self.per_request // self.size)

    def count(self, rows: Value) -> Value:
        return lanes.divide(rows, self.per_request) * self._parts

    def __getitem__(self, index: Value) -> Group:
        if self.per_request % self.size == 0:
            return Group(index * self.size, self.size)
        request = lanes.divide(index, self._parts)
        within = (index - request * self._parts) * self.size
        return Group(request * self.per_request + within, lanes.least(self.per_request - within, self.size))

    def longest(self, index: Value, length: Callable[[Value], Value]) -> Value:
        """The largest `length(row)` in a group."""
        first, count = self[index]
        return lanes.largest([length(first + lanes.least(i, count - 1)) for i in range(self.size)])

    def leader(self, group: Group, lane: Value, lengths: Value) -> Value:
        """A longest row, whose line of the table serves the group. Lane `i` of the warp has row `i`'s length."""
        if self.size == 1:
            return group.first
        return group.first + (lanes.warp_reduce("max", lanes.pick(lane < group.count, lengths << 5 | lane, 0)) & 31)
