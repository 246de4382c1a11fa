"""Selects the best `k` of one row, inside a kernel.

A team (`team`) of one CTA, or of a cluster, holds the row's ordinals (`ordinals`) in its registers. A search finds the
cut between winners and losers (`cut`), and lists the winners in order (`collect`). Then they are written (`output`).

A long row is not searched whole. It is cut into segments, and its best `k` positions lie in the `k` segments with the
best maxima, ties included, because segments are consecutive and tie to the lower index too. So there are two searches:

    scores      3 1 | 9 2 | 4 4 | 8 9 | 0 7      k = 2
    maxima       3  |  9  |  4  |  9  |  7       the first search lists segments 1 and 3
    listed            9 2         8 9            the second picks positions 2 and 7

A few segments too many do no harm, so the first search need not be exact. It also gives the second one its range.
A cluster deals the listed segments out afresh between the two, because they often lie together.

Shared memory, in words:
    dealt       k / cluster + 1    this CTA's part of the listed segments
    listed      k                  the segments that won in this CTA
    maxima      one a segment      only if the team works them out itself
    searches    2,316 each         what `cut` and `collect` need
    winners     k                  indices within this CTA's part

A few rows are bound by the latency of barriers, three or so for each histogram. Many long rows are bound by memory.
"""

import dataclasses
from collections.abc import Callable, Sequence

from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.gpu import lanes
from pallas_kernels.gpu.kernel import Cta
from pallas_kernels.gpu.launcher import Resources
from pallas_kernels.gpu.memory import Shared
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.topk import collect, cut
from pallas_kernels.topk.collect import Winners
from pallas_kernels.topk.config import Config
from pallas_kernels.topk.maxima import reduce_locally
from pallas_kernels.topk.ordinals import Octet, Row
from pallas_kernels.topk.output import Destination
from pallas_kernels.topk.team import Loader, Part, Team

_SEARCH_WORDS = cut.WORDS + collect.WORDS
_AMONG_SCORES, _AMONG_MAXIMA = 0, 1
"""Each search has shared memory of its own."""


def resources(config: Config, most_k: int = 0) -> Resources:
    """For a kernel that calls `select`. `most_k` is that of a second call, if it makes one."""
    words = {"searches": (2 if config.segment else 1) * _SEARCH_WORDS, "winners": max(config.most_k, most_k)}
    if config.segment:
        words["listed"] = config.most_listed
    if config.segment and config.cluster > 1:
        words["dealt"] = -(-config.most_listed // config.cluster) + 1
    if config.fused:
        words["maxima"] = config.longest // (config.segment * config.cluster)
    return Resources(config.threads, config.cluster, words)


def prepare(cta: Cta, config: Config) -> None:
    """Call once, first. It needs no input, so it can overlap the previous kernel."""
    for search in range(2 if config.segment else 1):
        cut.prepare(cta.thread, config.threads, cta.shared.searches + search * _SEARCH_WORDS)
    lanes.sync_cta()  # The first histograms are clear.


def select(cta: Cta, config: Config, k: Value, scores: Row, maxima: Loader | None, destination: Destination) -> None:
    """`maxima` counts segments from the scores' base. If there are segments and it is None, the team finds them."""
    selection = _Selection(cta, config, k, scores, maxima)
    if config.cluster == 1:
        selection.run(destination)
    else:
        pl.when(selection.team.spread | (cta.member == 0))(lambda: selection.run(destination))


class _Selection:
    def __init__(self, cta: Cta, config: Config, k: Value, scores: Row, maxima: Loader | None) -> None:
        self.cta, self.config, self.k, self.scores, self.maxima = cta, config, k, scores, maxima
        self.segment_octets, self.most_dealt = config.segment // 8, -(-config.most_listed // config.cluster)
        # The row's length decides, on the device, whether it needs its maxima and whether it needs the cluster.
        self.is_segmented = bool(config.segment) and scores.end > config.direct
        self.length = lanes.pick(self.is_segmented, lanes.divide_up(scores.end, config.segment or 1), scores.end)
        """Of what is searched first."""
        spread = config.cluster > 1 and (scores.end if config.fused else self.length) > config.most_alone
        self.team = Team(cta, config, spread, lanes.warp_index(cta.thread))
        self.guesses: Value = config.surveys and scores.ceiling is None and config.can_guess and spread
        """Whether a sample stands in for the row's maximum."""
        if self.guesses is not False and config.segment:
            self.guesses &= scores.end <= config.direct

    def run(self, destination: Destination) -> None:
        config, team = self.config, self.team
        self.first, count = team.part(lanes.divide_up(self.length, 8))
        floor: Value
        top: Value
        floor, top = self.scores.bounds
        most = self._most_octets(config.longest)

        # For a long row, narrow it to its best segments.
        if config.segment:
            floor, top, count = lax.cond(
                self.is_segmented, lambda: self._list_segments(count), lambda: (lanes.i32(floor), lanes.i32(top), count)
            )
            most_listed = self.most_dealt if config.fused else config.most_listed
            most = max(self._most_octets(config.direct), most_listed * self.segment_octets)

        # Search among the scores, and write the winners.
        sample = self.scores.sample(team.lane, self.guesses) if self.guesses is not False else []
        winners = self._hold(self._load_scores, count, most, lambda part: self._list_winners(part, floor, top, sample))
        destination.write(team, winners, self._position_of_winner)
        team.either(lanes.await_cluster, lambda: None)

    def _hold[T](self, load: Loader, count: Value, most: int, search: Callable[[Part], T]) -> T:
        """Loads this CTA's `count` octets for a search. A few are spread over all threads, which is quicker."""
        config = self.config

        def holding(octets: int, most: int) -> T:
            team = dataclasses.replace(self.team, config=dataclasses.replace(config, octets=octets))
            return search(Part(team, load, count, most))

        if not config.adapts:
            return holding(config.octets, most)
        if most <= config.threads:
            return holding(1, most)
        return lax.cond(
            count <= config.threads, lambda: holding(1, config.threads), lambda: holding(config.octets, most)
        )

    def _list_winners(self, part: Part, floor: Value, top: Value, sample: list[Value]) -> Winners:
        """The bounds are those of `_list_segments`, if the row has been through it."""
        team, scores = part.team, self.scores
        all_win: Value = scores.end <= self.k
        if team.spread is not False:  # CTAs learn their places by counting.
            all_win &= ~team.spread
        if self.config.surveys:
            goal = self._surveyed_goal(part, floor, top, sample, all_win | self.is_segmented)
        else:
            top = lanes.pick(self.is_segmented, cut.guess_from_floor(floor), top)
            is_whole = self.is_segmented is False or scores.end <= self.config.direct
            goal = self._goal(floor, top)._replace(is_guess=self.is_segmented, spans_all=is_whole)
        goal = goal._replace(all_win=all_win if self.config.most_k else True)
        found = cut.find(team, part, self._memory(_AMONG_SCORES), scores.dtype.name, goal)
        team.either(lanes.leave_cluster, lambda: None)
        return collect.collect(team, part, self._memory(_AMONG_SCORES) + cut.WORDS, found, self.cta.shared.winners)

    def _surveyed_goal(
        self, part: Part, floor: Value, top: Value, sample: list[Value], needs_no_survey: Value
    ) -> cut.Goal:
        scores = self.scores
        if sample:
            # Without the shuffles the compiler would wait for the sample before it began to load the part.
            guess = cut.guess(scores.ordinals([lanes.shuffle_xor(x, 1) for x in sample]), scores.dtype.name)
            top, needs_no_survey = lanes.pick(self.guesses, guess, top), needs_no_survey | self.guesses
        top = lax.cond(needs_no_survey, lambda: lanes.i32(top), lambda: self._survey(_AMONG_SCORES, part))
        if scores.ceiling is not None:
            part.cap(top)
        return self._goal(floor, top)._replace(is_guess=self.guesses)

    def _goal(self, floor: Value, top: Value) -> cut.Goal:
        return cut.Goal(self.k, floor, top, is_wide=self.scores.ranking is not None)

    def _most_octets(self, longest: int) -> int:
        """In a CTA's part of a row, whether it works alone or not."""
        return -(-max(min(longest, self.config.resident), -(-longest // self.config.cluster)) // 8)

    def _memory(self, search: int) -> Shared:
        return self.cta.shared.searches + search * _SEARCH_WORDS

    def _survey(self, search: int, part: Part) -> Value:
        return cut.survey(part.team, part, self._memory(search), self.scores.ceiling, self.k)

    def _list_segments(self, count: Value) -> tuple[Value, Value, Value]:
        """Searches among `count` octets of maxima. Returns bounds on the winners, and how many octets are ours."""
        config, team, shared, memory = self.config, self.team, self.cta.shared, self._memory(_AMONG_MAXIMA)

        def search(part: Part) -> tuple[Value, Value, Winners]:
            floor, highest = self.scores.bounds
            top = self._survey(_AMONG_MAXIMA, part) if config.surveys else lanes.i32(highest)
            goal = self._goal(floor, top)._replace(spare=config.spare, spans_all=not config.surveys)
            found = cut.find(part.team, part, memory, self.scores.dtype.name, goal)
            return found.low, goal.top, collect.collect(part.team, part, memory + cut.WORDS, found, shared.listed)

        most = self._most_octets(config.longest // config.segment)
        floor, top, listed = self._hold(self._maxima_loader(count), count, most, search)
        each = 8 * lanes.divide_up(lanes.divide_up(self.length, 8), config.cluster)  # Maxima in a member's part.
        mine = team.either(
            lambda: team.deal(shared.listed, listed.before, listed.total, config.most_listed, each, shared.dealt),
            lambda: listed.here,
        )
        return floor, top, mine * self.segment_octets

    def _maxima_loader(self, count: Value) -> Loader:
        if (maxima := self.maxima) is None:
            return reduce_locally(self.cta, self.config.threads, self.scores, self.config.segment, self.first, count)
        return lambda octets, wanted: maxima([self.first + octet for octet in octets], wanted)

    def _load_scores(self, octets: Sequence[Value], wanted: Sequence[Value]) -> list[Octet]:
        return self.scores.load(list(map(self._octet_in_row, octets)), wanted)

    def _octet_in_row(self, index: Value) -> Value:
        """From an index into the CTA's part of the scores, which are consecutive or else its listed segments."""
        config, spread = self.config, self.team.spread
        if not config.segment:
            return self.first + index
        nth, segments = lanes.divide(index, self.segment_octets), self.cta.shared.listed
        if config.cluster > 1:
            segments = Shared(lanes.pick(spread, self.cta.shared.dealt.address, segments.address))
        (segment,) = segments.load(lanes.least(nth, lanes.pick(spread, self.most_dealt, config.most_listed) - 1))
        return lanes.pick(self.is_segmented, (segment - nth) * self.segment_octets + index, self.first + index)

    def _position_of_winner(self, i: Value) -> Value:
        (index,) = self.cta.shared.winners.load(i)
        return self._octet_in_row(lanes.shift_right(index, 3)) * 8 + (index & 7) - self.scores.skew
