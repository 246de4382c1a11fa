"""What is done with a tile, whichever way it is multiplied. A scorer weighs its keys, and adders sum its values.

The scorer keeps the softmax, and sends the adders only the weights and factors to multiply by.
"""

import dataclasses
import functools
from collections.abc import Iterable, Iterator
from typing import NamedTuple, Protocol

from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.attention import rows
from pallas_kernels.attention.rows import Operand
from pallas_kernels.attention.shelf import Shelf
from pallas_kernels.attention.softmax import LOG2_E, Factors, Softmax, constant, spread
from pallas_kernels.attention.teams import THREADS, Team
from pallas_kernels.attention.work import Job, Segment, Work
from pallas_kernels.gpu import lanes, memory, tensor_core
from pallas_kernels.gpu.floats import Floats
from pallas_kernels.gpu.memory import Shared
from pallas_kernels.gpu.ptx import Value

_TILE_FACTOR, _EARLIER, _LATER, _FINAL, _FACTORS = range(5)
_EXCHANGES = 3
"""For the greatest logits of even and of odd turns, and for closing."""


class Mailbox(Protocol):
    """Guards some shared memory. The scorer claims and posts it, and each adder collects and releases it."""

    def claim(self) -> None: ...

    def post(self) -> None: ...

    def collect(self) -> None: ...

    def release(self) -> None: ...


class Products(Protocol):
    def logits(self, team: Team, job: Job, tile: Value, turn: Value) -> tuple[Floats, Shared]:
        """With the words that say which keys exist."""

    def add_values(self, team: Team, turn: Value, first_piece: Value, sums: list[Floats]) -> list[Floats]: ...


def note_words(heads: int) -> int:
    return _FACTORS * heads + _EXCHANGES * Team.exchange_words(heads)


class Common(NamedTuple):
    """To the roles of a CTA."""

    work: Work
    cta: Value
    products: Products
    queries: Operand
    weights: Operand
    notes: Shared
    of_tile: Mailbox
    of_segment: Mailbox

    def shelf(self, team: Team, segment: Segment, first_piece: Value = 0) -> Shelf:
        assert self.work.shelves
        if not self.work.config.is_split:
            return Shelf(self.work.shelves[self.cta], team.afresh(), first_piece)
        index = segment.job.whole * self.work.segments + segment.number
        return Shelf(self.work.shelves[index], team.afresh(), first_piece, segment.job.place.heads)


@dataclasses.dataclass(frozen=True)
class Scorer:
    """A `work.Role`."""

    common: Common
    team: Team

    def _exchange(self, index: Value) -> Shared:
        return self.common.notes + _FACTORS * self.team.heads + index * Team.exchange_words(self.team.heads)

    def _note(self, kind: int, by_head: Floats) -> None:
        self.team.store_by_head(self.common.notes, kind * self.team.heads, by_head)

    def begin_job(self, job: Job) -> Softmax:
        thread = self.team.afresh().thread
        heads = rows.numbers(thread, THREADS, self.team.heads)
        found = [self.common.work.query(job.place, head) for head in heads]
        self.team.sync()
        rows.start_copies(self.common.queries, thread, heads, found)
        memory.await_copies(0)
        tensor_core.publish_operand()
        self.team.sync()
        return Softmax.empty(self.team, is_closed=True)

    def begin_segment(self) -> Softmax:
        return Softmax.empty(self.team, is_closed=False)

    def take(self, segment: Segment, tile: Value, turn: Value, running: Softmax) -> Softmax:
        common, team = self.common, self.team
        logits, exist = common.products.logits(team, segment.job, tile, turn)
        scaled = logits * (common.work.scale * LOG2_E)
        running, weights, factor = running.weigh(team, scaled, exist, self._exchange(turn & 1))
        pairs = team.pairs(weights)
        common.of_tile.claim()
        for head, start, offset, word in pairs:
            common.weights.chunk(head, 0, (start + offset) >> 3).store(start >> 1 & 3, word)
        self._note(_TILE_FACTOR, factor)
        tensor_core.publish_operand()
        common.of_tile.post()
        return running

    def end_segment(self, segment: Segment, total: Softmax, running: Softmax) -> Softmax:
        common, team = self.common, self.team.afresh()
        if common.work.config.is_split:
            team.sync()  # The segment may have had no tile.
            common.shelf(team, segment).store_softmax(running.closed(team, self._exchange(_EXCHANGES - 1)))
            return total
        total, factors = total.joined(running.closed(team, self._exchange(_EXCHANGES - 1)))
        common.of_segment.claim()
        self._note(_EARLIER, factors.earlier)
        self._note(_LATER, factors.later)

        @pl.when(segment.is_last)
        def finish() -> None:
            self._note(_FINAL, total.finish(team, common.work.results.target(segment.job.place)))

        common.of_segment.post()
        return total


@dataclasses.dataclass(frozen=True)
class Adder:
    """A `work.Role`, for some of the value's pieces. Its total is in registers, or else on the CTA's shelf."""

    common: Common
    team: Team
    first_piece: Value
    pieces: int

    @property
    def _shelves_total(self) -> bool:
        return self.common.work.shelves is not None and not self.common.work.config.is_split

    def _noted(self, kind: int) -> Floats:
        return self.team.load_by_head(self.common.notes, kind * self.team.heads)

    def begin_job(self, job: Job) -> list[Floats]:
        return [] if self._shelves_total or self.common.work.config.is_split else self.begin_segment()

    def begin_segment(self) -> list[Floats]:
        return [constant(self.team.words, 0)] * self.pieces

    def take(self, segment: Segment, tile: Value, turn: Value, running: list[Floats]) -> list[Floats]:
        common = self.common
        common.of_tile.collect()
        factor = spread(self._noted(_TILE_FACTOR), running[0])
        running = common.products.add_values(self.team, turn, self.first_piece, [x * factor for x in running])
        common.of_tile.release()
        return running

    def end_segment(self, segment: Segment, total: list[Floats], running: list[Floats]) -> list[Floats]:
        common = self.common
        if common.work.config.is_split:
            self._shelve(segment, running)
            return total
        common.of_segment.collect()
        factors = Factors(self._noted(_EARLIER), self._noted(_LATER))
        if self._shelves_total:
            sums = functools.partial(self._after_shelf, segment, factors, running)
            lax.cond(segment.is_last, lambda: self._finish(segment, sums()), lambda: self._shelve(segment, sums()))
        else:
            total = list(map(factors.join, total, running))
            pl.when(segment.is_last)(lambda: self._finish(segment, total))
        common.of_segment.release()
        return total

    def _shelve(self, segment: Segment, sums: Iterable[Floats]) -> None:
        shelf = self.common.shelf(self.team, segment, self.first_piece)
        for piece, x in enumerate(sums):
            shelf.store(piece, x)

    def _after_shelf(self, segment: Segment, factors: Factors, later: list[Floats]) -> Iterator[Floats]:
        """Each piece that the caller has stored frees registers to load more at once."""
        shelf, done = self.common.shelf(self.team, segment, self.first_piece), 0
        while pieces := range(done, min(max(2 * done, 1), len(later))):
            lanes.sync_warp()  # Or the assembler would start every load at once, and run out of registers.
            earlier = [shelf.load(i, segment.number > 0, in_halves=not i) for i in pieces]
            yield from map(factors.join, earlier, later[done:])
            done = pieces.stop

    def _finish(self, segment: Segment, sums: Iterable[Floats]) -> None:
        team, target = self.team.afresh(), self.common.work.results.target(segment.job.place)
        factor = self._noted(_FINAL)
        for piece, x in enumerate(sums):
            target.store(team, self.first_piece, piece, x, factor)
