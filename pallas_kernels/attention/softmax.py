"""The running softmax of a warpgroup's heads, in each thread's registers.

Keys are the tall operand of both products, so few heads waste nothing. The results lie as `tensor_core` draws them:

    logits    64 keys x heads             a thread has a top key and a bottom one
    sums      64 channels x heads         likewise, for each piece of the value

A thread has two of every eight heads. Its `Floats` hold the top row's heads and then the bottom row's.
Every rounding is spelled out, and so the kernels that share this get the same bits.
"""

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

from pallas_kernels.attention.rows import PIECE, Operand
from pallas_kernels.gpu import floats, lanes, packed, tensor_core
from pallas_kernels.gpu.floats import Floats
from pallas_kernels.gpu.memory import Global, Shared
from pallas_kernels.gpu.ptx import Value

THREADS, _WARPS = 128, 4
LOG2_E = math.log2(math.e)
_LOWEST = -(2.0**100)
"""The greatest of no logits. It is finite, so that subtracting it gives no NaN."""
_FIRST_BARRIER = 8
"""Pallas has those below for itself."""
_SWAPPED_HIGH_HALVES = 0x3276


def _constant(count: int, value: float) -> Floats:
    """With a type, as a loop's carry needs."""
    return Floats(list(map(lanes.i32, Floats.full(count, value).words)))


def _for_both_rows(by_head: Floats) -> Floats:
    return Floats.join([by_head, by_head])


class Summary(NamedTuple):
    """Of some keys. Their weights are `2 ** (logit - greatest)`, with logits to base 2."""

    greatest: Floats
    weight: Floats
    """The sum over the thread's own keys only."""
    sums: list[Floats]

    @classmethod
    def empty(cls, heads: int, pieces: int) -> "Summary":
        return cls(_constant(heads // 4, _LOWEST), _constant(heads // 4, 0), [_constant(heads // 2, 0)] * pieces)

    def joined(self, later: "Summary") -> "Summary":
        greatest = floats.maximum(self.greatest, later.greatest)
        mine, its = (floats.exp2(x.greatest - greatest) for x in (self, later))
        weight = floats.fma(self.weight, mine, later.weight * its)
        pairs = zip(self.sums, later.sums, strict=True)
        sums = [floats.fma(a, _for_both_rows(mine), b * _for_both_rows(its)) for a, b in pairs]
        return Summary(greatest, weight, sums)


class Target(NamedTuple):
    """Where a warpgroup's results go. Each array begins with its first head."""

    heads: Value
    """How many exist."""
    out: Global
    lse: Global | None
    sink: Global | None
    value_scale: float


@dataclasses.dataclass(frozen=True)
class Team:
    """A warpgroup."""

    heads: int
    index: Value
    thread: Value
    exchange: Shared

    @staticmethod
    def exchange_words(heads: int) -> int:
        return _WARPS * heads

    @property
    def top(self) -> Value:
        """The thread's top row."""
        return (self.thread >> 5) * 16 + (self.thread >> 2 & 7)

    @property
    def _own_heads(self) -> list[Value]:
        return [2 * (self.thread & 3) + (octet + i) for octet in range(0, self.heads, 8) for i in (0, 1)]

    def afresh(self) -> "Team":
        """The same, in a way that the assembler cannot see, or it would hold every address in a register throughout."""
        return dataclasses.replace(self, thread=lanes.shuffle(self.thread, self.thread))

    def sync(self) -> None:
        lanes.all_of(THREADS, _FIRST_BARRIER + self.index, True)

    def _over_rows(self, x: Floats, combine: Callable[[Floats, Floats], Floats]) -> Floats:
        """By head, in every thread. The team must have met since the last call."""
        for distance in 4, 8, 16:
            x = combine(x, x.shuffle_xor(distance))
        mine, fours = self.exchange + (self.thread & 3) * len(x), range(0, len(x), 4)
        for i in fours:
            mine.store((self.thread >> 5) * self.heads + i, *x.words[i : i + 4], where=self.thread & 31 < 4)
        self.sync()
        by_warp = (Floats([w for i in fours for w in mine.load(warp * self.heads + i, 4)]) for warp in range(_WARPS))
        return functools.reduce(combine, by_warp)

    def _in_pairs_of_rows(self, x: Floats) -> tuple[Value, list[Value]]:
        """For each head, the BF16 of an even row and the next; and that row. Neighbouring quads trade to get them.

        even quad    top, bottom   ->   top, its neighbour's top
        odd quad     top, bottom   ->   its neighbour's bottom, bottom
        """
        is_odd, half = self.thread & 4 != 0, len(x) // 2
        selector = lanes.pick(is_odd, _SWAPPED_HIGH_HALVES, lanes.LOW_HALVES)
        pairs = map(packed.round_to_pair, x.words[:half], x.words[half:])
        traded = [lanes.permute_bytes(pair, lanes.shuffle_xor(pair, 4), selector) for pair in pairs]
        return self.top + lanes.pick(is_odd, 7, 0), traded

    def weigh(self, before: Summary, logits: Floats, exist: Sequence[Value], weights: Operand) -> Summary:
        """Fills `weights`, as `[heads, keys]`, and scales the sums so that its product with the values can be added."""
        half, absent = len(logits) // 2, Floats.full(len(logits) // 2, -math.inf)
        top, bottom = floats.pick(exist[0], logits[:half], absent), floats.pick(exist[1], logits[half:], absent)
        greatest = floats.maximum(before.greatest, self._over_rows(floats.maximum(top, bottom), floats.maximum))
        found = floats.exp2(Floats.join([top, bottom]) - _for_both_rows(greatest))
        factor = floats.exp2(before.greatest - greatest)
        key, pairs = self._in_pairs_of_rows(found)
        for head, pair in zip(self._own_heads, pairs, strict=True):
            weights.chunk(head, 0, key >> 3).store(key >> 1 & 3, pair)
        tensor_core.publish_operand()
        weight = floats.fma(before.weight, factor, found[:half] + found[half:])
        sums = [x * _for_both_rows(factor) for x in before.sums]
        self.sync()
        return Summary(greatest, weight, sums)

    def finish(self, summary: Summary, target: Target, first_piece: Value = 0) -> None:
        heads, greatest = self._own_heads, summary.greatest
        exist, weight = [head < target.heads for head in heads], self._over_rows(summary.weight, operator.add)
        factor = Floats.full(len(heads), target.value_scale)
        if target.sink:
            given = (target.sink.at(head).load(4, where=x, other=0) for head, x in zip(heads, exist, strict=True))
            sinks = Floats([word for (word,) in given]) * LOG2_E
            greatest = floats.maximum(greatest, sinks)
            kept = floats.exp2(summary.greatest - greatest)
            weight, factor = floats.fma(weight, kept, floats.exp2(sinks - greatest)), factor * kept
        factor /= Floats([lanes.pick(x == 0, floats.bits_of(1), x) for x in weight.words])
        for piece, sums in enumerate(summary.sums):
            attended = floats.fma(sums, _for_both_rows(factor), 0.0)  # Adding 0 leaves no -0.
            channel, pairs = self._in_pairs_of_rows(attended)
            for head, pair, exists in zip(heads, pairs, exist, strict=True):
                place = target.out.at(head, first_piece * PIECE + channel)
                place.store(4, [pair], offset=2 * PIECE * piece, where=exists)
        if target.lse:
            logarithms = (greatest + floats.log2(weight)) * (1 / LOG2_E)
            for head, word, exists in zip(heads, logarithms.words, exist, strict=True):
                target.lse.at(head).store(4, [word], where=exists & (self.top + first_piece == 0))


@dataclasses.dataclass(frozen=True)
class Shelf:
    """Keeps a `Summary` as `[1 + pieces, heads / 8, 128 threads, 4]`. Entry 0 has the greatest and the weight.

    The four are two heads of the top row and of the bottom row, which the tensor cores leave in consecutive registers.
    """

    memory: Shared | Global
    team: Team

    @staticmethod
    def words(heads: int, pieces: int) -> int:
        return (1 + pieces) * heads // 2 * THREADS

    def _places(self, entry: Value) -> list[Value]:
        first = entry * self.words(self.team.heads, 0) + 4 * self.team.thread
        return [first + i * THREADS for i in range(0, self.team.heads // 2, 4)]

    def _load(self, entry: Value) -> Floats:
        x = self.memory
        fours = [x.load(i, 4) if isinstance(x, Shared) else x.at(i).load(16) for i in self._places(entry)]
        return Floats([word for half in (0, 2) for four in fours for word in four[half : half + 2]])

    def load(self, pieces: list[Value]) -> Summary:
        both, half = self._load(0), self.team.heads // 4
        return Summary(both[:half], both[half:], [self._load(1 + piece) for piece in pieces])

    def before(self, later: Summary, at_once: int) -> Summary:
        """What it keeps, joined with `later`. A thread has registers to load so many words `at_once`."""
        sums = []
        for pieces in itertools.batched(range(len(later.sums)), at_once // len(later.sums[0])):
            lanes.sync_warp()  # Or the assembler would start every load at once, and run out of registers.
            joined = self.load(list(pieces)).joined(later._replace(sums=[later.sums[piece] for piece in pieces]))
            sums += joined.sums
        return joined._replace(sums=sums)

    def store(self, summary: Summary) -> None:
        for entry, values in enumerate([Floats.join([summary.greatest, summary.weight]), *summary.sums]):
            for i, place in enumerate(self._places(entry)):
                four = [values.words[row + 2 * i + head] for row in (0, len(values) // 2) for head in (0, 1)]
                if isinstance(self.memory, Shared):
                    self.memory.store(place, *four)
                else:
                    self.memory.at(place).store(16, four)
