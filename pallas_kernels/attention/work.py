"""How a call is cut into jobs, and what a team does for one, whichever way it multiplies.

A row's tiles form a few *segments*, whose number depends only on the widths of the call. Each is summed from nothing,
and they are then joined in order. So a row has the same bits whether one CTA takes it *whole*, or it is *split* over a
CTA for each segment and `join` follows. Nor does a head depend on which others share its team.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, Protocol

from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.attention import rows
from pallas_kernels.attention.lists import Listing, Lists
from pallas_kernels.attention.rows import TILE, Operand, Row, Run, Step
from pallas_kernels.attention.softmax import LOG2_E, Shelf, Summary, Target, Team
from pallas_kernels.gpu import lanes
from pallas_kernels.gpu.floats import Floats
from pallas_kernels.gpu.memory import Global, Shared
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.gpu.pytree import pytree, static

FEW_HEADS = 16
"""Of the smallest team."""


@dataclasses.dataclass(frozen=True)
class Config:
    heads: int
    """Of a team."""
    teams: int = 1
    """In a CTA. They share its keys."""
    is_split: bool = False
    is_paired: bool = False
    """Two CTAs share a multiprocessor."""

    @property
    def spare_registers(self) -> int:
        """Of a team's thread, for loading a shelf. With more, the assembler spills."""
        return 64 if self.teams == 1 else 16


class Place(NamedTuple):
    """A CTA's heads of one row."""

    row: Value
    kv_head: Value
    first_head: Value
    """Among those of the KV head."""


@pytree
class Results:
    out: Global | None
    """None for a kernel that leaves its rows to `join`."""
    lse: Global | None
    sink: Global | None
    first_row: Value
    kv_heads: Value
    group: Value
    """The heads of q for each KV head."""
    value_scale: float = static()
    config: Config = static()

    def place(self, index: Value) -> Place:
        each = self.config.heads * self.config.teams
        parts = lanes.divide_up(self.group, each)
        listing = lanes.divide(index, parts)
        row = lanes.divide(listing, self.kv_heads)
        return Place(self.first_row + row, listing - row * self.kv_heads, (index - listing * parts) * each)

    def heads_of(self, place: Place, team: Value) -> tuple[Value, Value]:
        """A team's first head, and how many exist from there on."""
        first = place.first_head + team * self.config.heads
        return place.kv_head * self.group + first, self.group - first

    def target(self, place: Place, team: Value) -> Target:
        assert self.out
        (first, count), row = self.heads_of(place, team), place.row
        lse, sink = self.lse and self.lse[row].run(first, count), self.sink and self.sink.run(first, count)
        return Target(count, self.out[row].run(first, count), lse, sink, self.value_scale)


class Job(NamedTuple):
    number: Value
    place: Place
    listing: Listing
    first: Value
    stop: Value
    """Its tiles, less any empty ones at the end."""


@pytree
class Work:
    q: Global
    lists: Lists
    results: Results
    shelves: Global | None
    """`[jobs, teams, words]` if the rows are split. Otherwise it has one for each CTA, unless shared memory has."""
    jobs: Value
    ctas: Value
    segments: Value
    tiles_each: Value
    """Of a segment."""
    prefetches: Value
    """1 if producers prefetch their next tiles, or 0."""
    scale: float = static()

    @property
    def config(self) -> Config:
        return self.results.config

    def for_each_job[T](self, cta: Value, body: Callable[[Job, T], T], carry: T) -> T:
        def take(index: Value, carry: T) -> T:
            whole = lanes.divide(index, self.segments) if self.config.is_split else index
            first = (index - whole * self.segments) * self.tiles_each if self.config.is_split else 0
            stop = first + self.tiles_each * (1 if self.config.is_split else self.segments)
            listing = self.lists.open((place := self.results.place(whole)).row, place.kv_head)
            return body(Job(index, place, listing, first, listing.stop(first, stop)), carry)

        return lanes.repeat(cta, self.jobs, self.ctas, take, carry)


def gather_tile(
    job: Job, tile: Value, thread: Value, keys: Operand, exist: Shared, in_flight: int, claim: Step, ahead: Value = 0
) -> None:
    """`exist` gets a word for each key. The tile that is so many `ahead` starts on its way to L2."""
    found = job.listing.rows(tile, numbers := rows.numbers(thread, TILE))

    def begin() -> None:
        claim()
        for number, row in zip(numbers, found, strict=True):
            exist.store(number, lanes.pick(row.exists, 1, 0), where=thread & 7 == 0)

    def look_ahead() -> None:
        @pl.when((ahead > 0) & (tile + ahead < job.stop))
        def prefetch() -> None:
            rows.prefetch(job.listing.rows(tile + ahead, [thread >> 1])[0], thread & 1)

    rows.gather(keys, thread, found, in_flight, begin, look_ahead)


class Products(Protocol):
    """A `turn` counts the tiles that the CTA has taken."""

    def logits(self, job: Job, tile: Value, turn: Value) -> tuple[Floats, Shared]:
        """With the words that say which keys exist."""

    def add_values(self, turn: Value, sums: list[Floats]) -> list[Floats]: ...


@dataclasses.dataclass(frozen=True)
class Consumer:
    work: Work
    team: Team
    products: Products
    queries: Operand
    weights: Operand
    own_shelf: Shared | None
    cta: Value

    def run(self) -> None:
        self.work.for_each_job(self.cta, self._take, lanes.ZERO)

    def _gather_queries(self, place: Place) -> None:
        (first, count), thread = self.work.results.heads_of(place, self.team.index), self.team.afresh().thread
        heads, q = rows.numbers(thread, self.team.heads), self.work.q[place.row]
        found = [Row(head < count, [Run(q.at(first + head), self.queries.pieces)]) for head in heads]
        rows.gather(self.queries, thread, found, len(found))
        self.team.sync()

    def _summarise(self, job: Job, first: Value, turn: Value) -> tuple[Summary, Value]:
        """One segment."""

        def take(tile: Value, state: tuple[Summary, Value]) -> tuple[Summary, Value]:
            (before, turn), team = state, self.team
            logits, words = self.products.logits(job, tile, turn)
            exist = [words.load(team.top + half)[0] != 0 for half in (0, 8)]
            summary = team.weigh(before, logits * (self.work.scale * LOG2_E), exist, self.weights)
            return summary._replace(sums=self.products.add_values(turn, summary.sums)), turn + 1

        empty = Summary.empty(self.team.heads, len(self.work.lists.value_pieces))
        return lanes.repeat(first, lanes.least(first + self.work.tiles_each, job.stop), 1, take, (empty, turn))

    def _shelf(self, index: Value) -> Shelf:
        shelves = self.work.shelves
        memory = shelves[index][self.team.index] if shelves else self.own_shelf
        assert memory
        return Shelf(memory, self.team.afresh())

    def _take(self, job: Job, turn: Value) -> Value:
        self._gather_queries(job.place)
        if self.work.config.is_split:
            summary, turn = self._summarise(job, job.first, turn)
            self._shelf(job.number).store(summary)
            return turn

        def take_segment(first: Value, turn: Value) -> Value:
            (latest, turn), shelf = self._summarise(job, first, turn), self._shelf(self.cta)
            summary = lax.cond(
                first > 0, lambda: shelf.before(latest, self.work.config.spare_registers), lambda: latest
            )
            lax.cond(
                first + self.work.tiles_each < job.stop,
                lambda: shelf.store(summary),
                lambda: self.team.afresh().finish(summary, self.work.results.target(job.place, self.team.index)),
            )
            return turn

        return lanes.repeat(0, lanes.greatest(job.stop, 1), self.work.tiles_each, take_segment, turn)
