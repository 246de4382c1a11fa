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


type Fold[T] = Callable[[Callable[[Stretch, T], T], T], T]
"""`fold(work, carry)` runs `carry = work(stretch, carry)` for each of a worker's stretches."""


class Crew(NamedTuple):
    """All warps of a CTA, or of one of its warpgroups."""

    warps: int
    warp: Value
    sums: Shared
    """A word for each."""
    sync: Callable[[], object] = lanes.sync_cta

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
        fold: Fold[None] = self.fold(thread, worker, workers, crew)
        return lambda work: fold(lambda stretch, _: work(stretch), None)

    def fold[T](self, thread: Value, worker: Value, workers: int, crew: Crew | None = None) -> Fold[T]:
        """`for_each_stretch`, with a carry."""
        lane, share_of = thread & 31, functools.partial(_Share.of, worker, workers)
        start = self._start_together(lane, share_of, crew) if crew else self._start_alone(lane, share_of)
        return functools.partial(self._walk, lane, *start)

    def fold_row_by_row[T](self, worker: Value, workers: int) -> Fold[T]:
        """`fold` for Pallas's interpreter, which has no warps."""

        def add_row(row: Value, total: Value) -> Value:
            return total + self._cost(row, self.job(row))

        share = _Share.of(worker, workers, lanes.repeat(0, self.rows, 1, add_row, lanes.ZERO))

        def fold(work: Callable[[Stretch, T], T], carry: T) -> T:
            def visit(row: Value, state: tuple[Value, T]) -> tuple[Value, T]:
                (position, carry), job = state, self.job(row)
                return position + self._cost(row, job), self._visit(share, row, position + self.gap, job, work, carry)

            return lanes.repeat(0, self.rows, 1, visit, (lanes.ZERO, carry))[1]

        return fold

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
            crew.sync()  # Every span's sum is there.
            sums = lanes.pick(lane < crew.warps, crew.sums.load(lanes.least(lane, crew.warps - 1))[0], 0)
            ends = lanes.warp_scan(sums)
            share = share_of(lanes.shuffle(ends, 31))
            passed = lanes.least(lanes.warp_count(ends <= share.begin), crew.warps - 1)
            return share, _Walk(passed * span, lanes.shuffle(ends - sums, passed), self.job(passed * span + lane))

        return lax.cond(are_many, compare_notes, lambda: (share_of(mine), _Walk(lanes.ZERO, lanes.ZERO, jobs)))

    def _visit[T](
        self, share: _Share, row: Value, start: Value, job: Job, work: Callable[[Stretch, T], T], carry: T
    ) -> T:
        """For a row whose first chunk is at `start` on the line."""
        first, stop = lanes.greatest(share.begin - start, 0), share.end - start
        if job.effort is not None:  # A chunk goes to the worker that has its first place.
            first, stop = (lanes.divide_up(x, job.effort) for x in (first, lanes.greatest(stop, 0)))
        stop = lanes.least(stop, self.chunks(job.length))
        return lax.cond(first < stop, lambda: work(Stretch(row, job.length, first, stop), carry), lambda: carry)

    def _walk[T](self, lane: Value, share: _Share, start: _Walk, work: Callable[[Stretch, T], T], carry: T) -> T:
        begin, end = share

        def is_unfinished(walk: _Walk) -> Value:
            return (walk.position < end) & (begin < end) & (walk.first_row < self.rows)

        def visit_rows(state: tuple[_Walk, T]) -> tuple[_Walk, T]:
            walk, carry = state
            costs = self._cost(walk.first_row + lane, walk.jobs)
            ends = walk.position + lanes.warp_scan(costs)
            starts = ends - costs + self.gap
            reached = lanes.warp_count((walk.first_row + lane < self.rows) & (starts < end))

            def visit(i: Value, carry: T) -> T:
                start, job = jax.tree.map(lambda x: lanes.shuffle(x, i), (starts, walk.jobs))
                return self._visit(share, walk.first_row + i, start, job, work, carry)

            carry = lanes.repeat(lanes.warp_count(ends <= begin), reached, 1, visit, carry)
            on = _Walk(walk.first_row + 32, lanes.shuffle(ends, 31), walk.jobs)
            return lax.cond(
                is_unfinished(on), lambda: on._replace(jobs=self.job(on.first_row + lane)), lambda: on
            ), carry

        return lax.while_loop(lambda state: is_unfinished(state[0]), visit_rows, (start, carry))[1]
