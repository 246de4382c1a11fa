"""How a call is cut into jobs, segments and tiles.

A row's tiles form a few *segments*, whose number depends only on the widths of the call. Each is summed from nothing,
and they are then joined in order. So a row has the same bits whether one CTA takes it *whole*, or it is *split* over
several and `join` follows. Nor does a head depend on which others share its team.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from pallas_kernels.attention.lists import Listing, Lists
from pallas_kernels.attention.rows import PIECE, Row, Run
from pallas_kernels.attention.softmax import Target
from pallas_kernels.gpu import lanes
from pallas_kernels.gpu.memory import Global
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.gpu.pytree import pytree, static

FEW_HEADS = 16
"""Of the smallest team."""


@dataclasses.dataclass(frozen=True)
class Config:
    heads: int
    """Of a CTA."""
    is_split: bool = False
    is_paired: bool = False
    """Two CTAs share a multiprocessor."""


class Place(NamedTuple):
    """A CTA's heads of one row."""

    row: Value
    kv_head: Value
    first_head: Value
    heads: Value
    """How many of the KV head's there are from there on."""


@pytree
class Results:
    out: Global | None
    """None for a kernel that leaves its rows to another."""
    lse: Global | None
    sink: Global | None
    first_row: Value
    kv_heads: Value
    group: Value
    """The heads of q for each KV head."""
    value_scale: float = static()
    config: Config = static()

    def place(self, whole: Value) -> Place:
        parts = lanes.divide_up(self.group, self.config.heads)
        listing = lanes.divide(whole, parts)
        row = lanes.divide(listing, self.kv_heads)
        kv_head, first = listing - row * self.kv_heads, (whole - listing * parts) * self.config.heads
        return Place(self.first_row + row, kv_head, kv_head * self.group + first, self.group - first)

    def target(self, place: Place) -> Target:
        assert self.out
        row, _, first, count = place
        lse, sink = self.lse and self.lse[row].run(first, count), self.sink and self.sink.run(first, count)
        return Target(count, self.out[row].run(first, count), lse, sink, self.value_scale)


class Job(NamedTuple):
    """Consecutive segments of one place."""

    whole: Value
    place: Place
    listing: Listing
    segments: tuple[Value, Value]
    first: Value
    stop: Value
    """Its tiles, less any empty ones at the end."""


class Segment(NamedTuple):
    job: Job
    number: Value

    @property
    def is_last(self) -> Value:
        return self.number + 1 == self.job.segments[1]


class Role(Protocol):
    """What a team does. It carries a `total` from segment to segment, and a `running` value from tile to tile."""

    def begin_job(self, job: Job) -> Any: ...

    def begin_segment(self) -> Any: ...

    def take(self, segment: Segment, tile: Value, turn: Value, running: Any) -> Any:
        """A `turn` counts the tiles that the CTA has taken."""

    def end_segment(self, segment: Segment, total: Any, running: Any) -> Any: ...


@pytree
class Work:
    q: Global
    lists: Lists
    results: Results
    shelves: Global | None
    """One for each segment if the rows are split. Otherwise one for each CTA, unless registers hold the totals."""
    wholes: Value
    ctas: Value
    share: Value
    """The segments of a CTA, if the rows are split."""
    segments: Value
    tiles_each: Value
    """Of a segment."""
    scale: float = static()

    @property
    def config(self) -> Config:
        return self.results.config

    def query(self, place: Place, head: Value) -> Row:
        exists = head < lanes.least(place.heads, self.config.heads)
        return Row(exists, [Run(self.q.at(place.row, place.first_head + head), self.lists.key_pieces)])

    def for_each_job[T](self, cta: Value, body: Callable[[Job, T], T], carry: T, hinting: Value | None = None) -> T:
        """A thread that is `hinting` gives its number. Its warpgroup starts each job's first reads on their way."""
        is_split, low = self.config.is_split, cta * self.share
        high = lanes.least(low + self.share, self.wholes * self.segments)

        def take(whole: Value, carry: T) -> T:
            place, before = self.results.place(whole), whole * self.segments
            mine = lanes.greatest(low - before, 0), lanes.least(high - before, self.segments)
            first, stop = (x * self.tiles_each for x in (mine if is_split else (0, self.segments)))
            if hinting is not None:
                self.lists.prefetch(place.row, place.kv_head, first, stop, hinting)
                exists, ((start, pieces, _),), _ = self.query(place, hinting >> 1)
                for piece in range(0, pieces, 2):
                    line = piece + (hinting & 1)
                    start.advance(line, 2 * PIECE).prefetch(where=exists & (line < pieces))
            lanes.await_previous_kernel()
            stop = (listing := self.lists.open(place.row, place.kv_head)).stop(first, stop)
            segments = mine if is_split else (0, lanes.divide_up(lanes.greatest(stop, 1), self.tiles_each))
            return body(Job(whole, place, listing, segments, first, stop), carry)

        if is_split:
            return lanes.repeat(lanes.divide(low, self.segments), lanes.divide_up(high, self.segments), 1, take, carry)
        return lanes.repeat(cta, self.wholes, self.ctas, take, carry)

    def play(self, cta: Value, roles: Sequence[Role]) -> None:
        """One warpgroup does every step in each role in turn."""
        type State = tuple[list[Any], Value]

        def take_tile(segment: Segment, tile: Value, state: State) -> State:
            running, turn = state
            return [role.take(segment, tile, turn, x) for role, x in zip(roles, running, strict=True)], turn + 1

        def take_segment(segment: Segment, state: State) -> State:
            (totals, turn), first = state, segment.number * self.tiles_each
            stop, start = lanes.least(first + self.tiles_each, segment.job.stop), [x.begin_segment() for x in roles]
            running, turn = lanes.repeat(first, stop, 1, lambda *x: take_tile(segment, *x), (start, turn))
            return [role.end_segment(segment, *x) for role, *x in zip(roles, totals, running, strict=True)], turn

        def take_job(job: Job, turn: Value) -> Value:
            start = [role.begin_job(job) for role in roles], turn
            return lanes.repeat(*job.segments, 1, lambda i, x: take_segment(Segment(job, i), x), start)[1]

        self.for_each_job(cta, take_job, lanes.ZERO)
