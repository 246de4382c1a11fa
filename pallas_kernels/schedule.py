"""Shares rows of uneven length evenly among a fixed number of workers, from lengths that only the device knows.

A row is cut into chunks. All rows' chunks are laid end to end, with a gap before each row for the time that starting on
it takes, and each worker (a CTA or a warp) takes an equal part of the line:

    rows       |..000000000000000|..111|..2222222222|
    workers    |    0    |    1    |    2    |   3  |      worker 1 has a stretch of row 0, and worker 2 two stretches

Every warp works this out for itself, with a row for each lane, so there is no barrier and no planning kernel.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.gpu import lanes
from pallas_kernels.gpu.ptx import Value

_READS_IN_FLIGHT = 4


class Stretch(NamedTuple):
    """The chunks from `first` to `stop` of one row."""

    row: Value
    length: Value
    first: Value
    stop: Value


class _Walk(NamedTuple):
    """Along the line, 32 rows at a time."""

    first_row: Value
    position: Value
    lengths: Value
    """Lane `i` has that of row `first_row + i`."""


@dataclasses.dataclass(frozen=True)
class Schedule:
    rows: Value
    """Or whatever else is shared out, such as groups of rows."""
    length: Callable[[Value], Value]
    """Of a row. It must tolerate rows past the last."""
    chunks: Callable[[Value], Value]
    """In a row of a length."""
    gap: int
    """About how many chunks' time it takes to start on a row; at least one. It matters with many short rows."""

    def for_each_stretch(
        self, thread: Value, worker: Value, workers: int
    ) -> Callable[[Callable[[Stretch], None]], None]:
        """A decorator, which runs its function for each stretch that falls to a worker."""
        return lambda work: self._walk(thread & 31, worker, workers, work)

    def _cost(self, row: Value, length: Value) -> Value:
        return lanes.pick(row < self.rows, self.chunks(length) + self.gap, 0)

    def _total_cost(self, lane: Value, first_lengths: Value) -> Value:
        def add_rows(first: Value, total: Value) -> Value:
            lengths = [self.length(first + 32 * i) for i in range(_READS_IN_FLIGHT)]
            return sum((self._cost(first + 32 * i, n) for i, n in enumerate(lengths)), total)

        mine = lanes.repeat(lane + 32, self.rows, 32 * _READS_IN_FLIGHT, add_rows, self._cost(lane, first_lengths))
        return lanes.warp_reduce("add", mine)

    def _walk(self, lane: Value, worker: Value, workers: int, work: Callable[[Stretch], None]) -> None:
        first_lengths = self.length(lane)
        total = self._total_cost(lane, first_lengths)
        each = lanes.divide(total, workers)
        extra = total - each * workers
        begin = worker * each + lanes.least(worker, extra)
        end = begin + each + lanes.pick(worker < extra, 1, 0)

        def visit_rows(walk: _Walk) -> _Walk:
            costs = self._cost(walk.first_row + lane, walk.lengths)
            ends = walk.position + lanes.warp_scan(costs)
            starts = ends - costs + self.gap
            reached = lanes.warp_count((costs > 0) & (starts < end))

            @lanes.for_each(lanes.warp_count(ends <= begin), reached)
            def _(i: Value) -> None:
                start, length = lanes.shuffle(starts, i), lanes.shuffle(walk.lengths, i)
                first, stop = lanes.greatest(begin - start, 0), lanes.least(end - start, self.chunks(length))
                pl.when(first < stop)(lambda: work(Stretch(walk.first_row + i, length, first, stop)))

            return _Walk(walk.first_row + 32, lanes.shuffle(ends, 31), self.length(walk.first_row + 32 + lane))

        def is_unfinished(walk: _Walk) -> Value:
            return (walk.position < end) & (begin < end) & (walk.first_row < self.rows)

        lax.while_loop(is_unfinished, visit_rows, _Walk(lanes.i32(0), lanes.i32(0), first_lengths))
