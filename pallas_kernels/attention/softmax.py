"""The running softmax of a team's heads. Every rounding is spelled out, so all kernels that share it get the same bits.

A `Softmax` is the denominator. The numerators are *sums* of weights times values, one `Floats` for each piece.
"""

import functools
import math
import operator
from typing import NamedTuple

from pallas_kernels.attention.rows import PIECE
from pallas_kernels.attention.teams import Team
from pallas_kernels.gpu import floats, lanes
from pallas_kernels.gpu.floats import Floats
from pallas_kernels.gpu.memory import Global, Shared
from pallas_kernels.gpu.ptx import Value

LOG2_E = math.log2(math.e)
_LOWEST = -(2.0**100)
"""The greatest of no logits. It is finite, so that subtracting it gives no NaN."""


def constant(count: int, value: float) -> Floats:
    """With a type, as a loop's carry needs."""
    return Floats(list(map(lanes.i32, Floats.full(count, value).words)))


def spread(by_head: Floats, like: Floats) -> Floats:
    return Floats.join([by_head] * (len(like) // len(by_head)))


class Factors(NamedTuple):
    """By head: what brings the sums of two runs of keys to the same greatest logit."""

    earlier: Floats
    later: Floats

    def join(self, earlier: Floats, later: Floats) -> Floats:
        return floats.fma(earlier, spread(self.earlier, earlier), later * spread(self.later, later))


class Target(NamedTuple):
    """Where a team's results go. Each array begins with its first head."""

    heads: Value
    """How many exist."""
    out: Global
    lse: Global | None
    sink: Global | None
    value_scale: float

    def store(self, team: Team, first: Value, piece: int, sums: Floats, factor: Floats) -> None:
        """Piece `first + piece`."""
        attended = floats.fma(sums, spread(factor, sums), 0.0)  # Adding 0 leaves no -0.
        for head, start, offset, word in team.pairs_in_sectors(attended):
            place = self.out.at(head, first * PIECE + start)
            place.store(4, [word], offset=2 * (PIECE * piece + offset), where=head < self.heads)


class Softmax(NamedTuple):
    """Of some keys. Their weights are `2 ** (logit - greatest)`, with logits to base 2."""

    greatest: Floats
    weight: Floats
    """Their sum. Until it is `closed`, each key of a thread's first half has a part of it."""

    @classmethod
    def empty(cls, team: Team, *, is_closed: bool) -> "Softmax":
        heads = len(team.own_heads)
        return cls(constant(heads, _LOWEST), constant(heads if is_closed else team.words // 2, 0))

    def weigh(self, team: Team, logits: Floats, exist: Shared, exchange: Shared) -> tuple["Softmax", Floats, Floats]:
        """With a tile's keys; their weights; and the factor for the sums so far."""
        absent = Floats.full(len(self.greatest), -math.inf)
        noted = zip(team.own_notes(exist), team.by_key(logits), strict=True)
        by_key = [floats.pick(word != 0, x, absent) for word, x in noted]
        found = team.over_keys([functools.reduce(floats.maximum, by_key)], floats.maximum, exchange)
        greatest, half = floats.maximum(self.greatest, found), len(logits) // 2
        weights = floats.exp2(Floats.join(by_key) - spread(greatest, logits))
        factor = floats.exp2(self.greatest - greatest)
        weight = floats.fma(self.weight, spread(factor, self.weight), weights[:half] + weights[half:])
        return Softmax(greatest, weight), weights, factor

    def closed(self, team: Team, exchange: Shared) -> "Softmax":
        return self._replace(weight=team.over_keys(team.by_key(self.weight), operator.add, exchange))

    def joined(self, later: "Softmax") -> tuple["Softmax", Factors]:
        greatest = floats.maximum(self.greatest, later.greatest)
        factors = Factors(*(floats.exp2(x.greatest - greatest) for x in (self, later)))
        return Softmax(greatest, factors.join(self.weight, later.weight)), factors

    def finish(self, team: Team, target: Target, stores_lse: Value = True) -> Floats:
        """The factor that turns the sums into results."""
        heads, (greatest, weight) = team.own_heads, self
        exist, factor = [head < target.heads for head in heads], Floats.full(len(heads), target.value_scale)
        if target.sink:
            given = (target.sink.at(head).load(4, where=x, other=0) for head, x in zip(heads, exist, strict=True))
            sinks = Floats([word for (word,) in given]) * LOG2_E
            greatest = floats.maximum(greatest, sinks)
            kept = floats.exp2(self.greatest - greatest)
            weight, factor = floats.fma(weight, kept, floats.exp2(sinks - greatest)), factor * kept
        if target.lse:
            logarithms = (greatest + floats.log2(weight)) * (1 / LOG2_E)
            for head, word, exists in zip(heads, logarithms.words, exist, strict=True):
                target.lse.at(head).store(4, [word], where=exists & team.is_speaker & stores_lse)
        return factor / Floats([lanes.pick(x == 0, floats.bits_of(1), x) for x in weight.words])
