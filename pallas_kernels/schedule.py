"""Shares rows of uneven length evenly among a fixed number of workers, from lengths that only the device knows.

A row is cut into chunks. All rows' chunks are laid end to end, with a gap before each row for the time that starting on
it takes, and each worker (a CTA or a warp) takes an equal part of the line:

    rows       |..000000000000000|..111|..2222222222|
    workers    |    0    |    1    |    2    |   3  |      worker 1 has a stretch of row 0, and worker 2 two stretches

Every warp works this out for itself, with a row for each lane, so there is no planning kernel. If there are many
rows, a CTA's warps can each add up a span of the line and compare notes (`Crew`).
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.gpu import lanes
from pallas_kernels.gpu.kernel import Cta
from pallas_kernels.gpu.memory import Shared
from pallas_kernels.gpu.ptx import Value

_READS_IN_FLIGHT = 4


class Job(NamedTuple):
    """What a row asks of the workers."""

    length: Value
    effort: Value | None = None
    """How many places on the line each of its chunks takes, if not one."""


class Stretch(NamedTuple):
    """The chunks from `first` to `stop` of one row."""

    row: Value
    length: Value
    first: Value
    stop: Value


class Crew(NamedTuple):
    """All warps of a CTA."""

    warps: int
    warp: Value
    sums: Shared
    """A word for each."""

    @classmethod
    def of(cls, cta: Cta, threads: int) -> "Crew":
        return cls(threads // 32, lanes.warp_index(cta.thread), cta.shared.sums)


class _Share(NamedTuple):
    """A worker's part of the line."""

    begin: Value
    end: Value

    @classmethod
    def of(cls, worker: Value, workers: int, total: Value) -> "_Share":
        each = lanes.divide(total, workers)
        extra = total - each * workers
        begin = worker * each + lanes.least(worker, extra)
        return cls(begin, begin + each + lanes.pick(worker < extra, 1, 0))


class _Walk(NamedTuple):
    """Along the line, 32 rows at a time."""

    first_row: Value
    position: Value
    jobs: Job
    """Lane `i` has that of row `first_row + i`."""


@dataclasses.dataclass(frozen=True)
class Schedule:
    rows: Value
    """Or whatever else is shared out, such as groups of rows."""
    job: Callable[[Value], Job]
    """Of a row. It must tolerate rows past the last."""
    chunks: Callable[[Value], Value]
    """In a row of a length."""
    gap: Value
    """About how many places' time it takes to start on a row with any chunks. It matters with many short rows."""

    def for_each_stretch(
        self, thread: Value, worker: Value, workers: int, crew: Crew | None = None
    ) -> Callable[[Callable[[Stretch], None]], None]:
        """A decorator, which runs its function for each stretch that falls to a worker."""
        lane, share_of = thread & 31, functools.partial(_Share.of, worker, workers)
        start = self._start_together(lane, share_of, crew) if crew else self._start_alone(lane, share_of)
        return functools.partial(self._walk, lane, *start)

    def _cost(self, row: Value, job: Job) -> Value:
        places = self.chunks(job.length) if job.effort is None else self.chunks(job.length) * job.effort
        return lanes.pick((row < self.rows) & (places > 0), places + self.gap, 0)

    def _total_cost(self, row: Value, stop: Value, first_jobs: Job, in_flight: int) -> Value:
        """Of the rows before `stop`, from the lanes' own on, whose jobs are given."""

        def add_rows(first: Value, total: Value) -> Value:
            jobs = [self.job(first + 32 * i) for i in range(in_flight)]
            return sum((self._cost(first + 32 * i, job) for i, job in enumerate(jobs)), total)

        mine = lanes.repeat(row + 32, stop, 32 * in_flight, add_rows, self._cost(row, first_jobs))
        return lanes.warp_reduce("add", mine)

    def _start_alone(self, lane: Value, share_of: Callable[[Value], _Share]) -> tuple[_Share, _Walk]:
        jobs = self.job(lane)
        return share_of(self._total_cost(lane, self.rows, jobs, _READS_IN_FLIGHT)), _Walk(lanes.ZERO, lanes.ZERO, jobs)

    def _start_together(self, lane: Value, share_of: Callable[[Value], _Share], crew: Crew) -> tuple[_Share, _Walk]:
        """The walk starts with the span in which the share does."""
        are_many, span = self.rows > 32, 32 * lanes.divide_up(self.rows, 32 * crew.warps)
        first = lanes.pick(are_many, crew.warp * span, 0)
        jobs = self.job(first + lane)
        mine = self._total_cost(first + lane, lanes.least(first + span, self.rows), jobs, in_flight=1)

        def compare_notes() -> tuple[_Share, _Walk]:
            crew.sums.store(crew.warp, mine, where=lane == 0)
            lanes.sync_cta()  # Every span's sum is there.
            sums = lanes.pick(lane < crew.warps, crew.sums.load(lanes.least(lane, crew.warps - 1))[0], 0)
            ends = lanes.warp_scan(sums)
            share = share_of(lanes.shuffle(ends, 31))
            passed = lanes.least(lanes.warp_count(ends <= share.begin), crew.warps - 1)
            return share, _Walk(passed * span, lanes.shuffle(ends - sums, passed), self.job(passed * span + lane))

        return lax.cond(are_many, compare_notes, lambda: (share_of(mine), _Walk(lanes.ZERO, lanes.ZERO, jobs)))

    def _walk(self, lane: Value, share: _Share, start: _Walk, work: Callable[[Stretch], None]) -> None:
        begin, end = share

        def is_unfinished(walk: _Walk) -> Value:
            return (walk.position < end) & (begin < end) & (walk.first_row < self.rows)

        def visit_rows(walk: _Walk) -> _Walk:
            costs = self._cost(walk.first_row + lane, walk.jobs)
            ends = walk.position + lanes.warp_scan(costs)
            starts = ends - costs + self.gap
            reached = lanes.warp_count((walk.first_row + lane < self.rows) & (starts < end))

            @lanes.for_each(lanes.warp_count(ends <= begin), reached)
            def _(i: Value) -> None:
                start, job = jax.tree.map(lambda x: lanes.shuffle(x, i), (starts, walk.jobs))
                first, stop = lanes.greatest(begin - start, 0), end - start
                if job.effort is not None:  # A chunk goes to the worker that has its first place.
                    first, stop = lanes.divide_up(first, job.effort), lanes.divide_up(stop, job.effort)
                stop = lanes.least(stop, self.chunks(job.length))
                pl.when(first < stop)(lambda: work(Stretch(walk.first_row + i, job.length, first, stop)))

            walk = _Walk(walk.first_row + 32, lanes.shuffle(ends, 31), walk.jobs)
            return lax.cond(
                is_unfinished(walk), lambda: walk._replace(jobs=self.job(walk.first_row + lane)), lambda: walk
            )

        lax.while_loop(is_unfinished, visit_rows, start)
