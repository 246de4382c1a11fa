"""How a warpgroup's registers hold a block of 64 keys, or of 64 channels, for its heads.

A product's result has 64 rows, and lies as `tensor_core` draws it. So there are two ways, which give the same bits:

    `KeysTall`     64 keys x heads     few heads waste nothing, but a sum over keys crosses the warps
    `HeadsTall`    64 heads x 64 keys  shared memory is read less, and a warp has all of a head's keys

Either way a thread's `Floats` have all its heads for one key, and then for the next. Its keys of the second half are
those of the first plus 8.
"""

import abc
import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import ClassVar, NamedTuple, Self

from pallas_kernels.attention.rows import TILE
from pallas_kernels.gpu import lanes, packed
from pallas_kernels.gpu.floats import Floats
from pallas_kernels.gpu.memory import Global, Shared
from pallas_kernels.gpu.ptx import Value

THREADS, _WARPS = 128, 4
_BARRIER = 8
"""Pallas has those below for itself."""
_SWAPPED_HIGH_HALVES = 0x3276

type Combine = Callable[[Floats, Floats], Floats]


class Pair(NamedTuple):
    """The BF16 of a head's two columns from `start + offset` on."""

    head: Value
    start: Value
    offset: int
    word: Value


@dataclasses.dataclass(frozen=True)
class Team(abc.ABC):
    heads: int
    thread: Value

    keys_are_tall: ClassVar[bool]

    @staticmethod
    def of(heads: int, thread: Value) -> "Team":
        return (HeadsTall if heads == TILE else KeysTall)(heads, thread)

    @staticmethod
    def exchange_words(heads: int) -> int:
        return 0 if heads == TILE else _WARPS * heads

    @property
    def top(self) -> Value:
        """The thread's top row."""
        return (self.thread >> 5) * 16 + (self.thread >> 2 & 7)

    @property
    def words(self) -> int:
        """That a thread has of a block."""
        return self.heads * TILE // THREADS

    def afresh(self) -> Self:
        """The same, in a way that the assembler cannot see, or it would hold every address in a register throughout."""
        return dataclasses.replace(self, thread=lanes.shuffle(self.thread, self.thread))

    def sync(self) -> None:
        """Only one team of a CTA may use it."""
        lanes.all_of(THREADS, _BARRIER, True)

    def by_key(self, x: Floats) -> list[Floats]:
        each = len(self.own_heads)
        return [x[first : first + each] for first in range(0, len(x), each)]

    def store_by_head(self, memory: Shared | Global, offset: int, x: Floats) -> None:
        for i in range(0, len(x), 4):
            place, words = self._circle * len(x) + (offset + i), x.words[i : i + 4]
            if isinstance(memory, Shared):
                memory.store(place, *words, where=self.is_speaker)
            else:
                memory.at(place).store(4 * len(words), words, where=self.is_speaker)

    def load_by_head(self, memory: Shared | Global, offset: int) -> Floats:
        heads = len(self.own_heads)
        places, count = [self._circle * heads + (offset + i) for i in range(0, heads, 4)], min(heads, 4)
        fours = (memory.load(x, count) if isinstance(memory, Shared) else memory.at(x).load(4 * count) for x in places)
        return Floats(list(itertools.chain(*fours)))

    @property
    @abc.abstractmethod
    def own_heads(self) -> list[Value]: ...

    @property
    @abc.abstractmethod
    def _circle(self) -> Value:
        """Threads of one circle have the same heads."""

    @property
    @abc.abstractmethod
    def is_speaker(self) -> Value:
        """One thread of each circle is."""

    @abc.abstractmethod
    def own_notes(self, by_key: Shared) -> list[Value]:
        """The words of the thread's keys."""

    @abc.abstractmethod
    def over_keys(self, runs: list[Floats], combine: Combine, exchange: Shared) -> Floats:
        """By head, in every thread. The team must have met since it last used `exchange`.

        With one run for each key of the first half, every team combines them in the same order: by bits 0, 1 and 2 of
        the key, and then the sixteens one after another.
        """

    @abc.abstractmethod
    def from_halves(self, top: list[Value], bottom: list[Value]) -> Floats: ...

    @abc.abstractmethod
    def halves(self, x: Floats) -> tuple[list[Value], list[Value]]: ...

    @abc.abstractmethod
    def pairs(self, x: Floats) -> list[Pair]: ...

    def pairs_in_sectors(self, x: Floats) -> list[Pair]:
        """Dealt so that the warp's stores fill whole runs of 32 bytes."""
        return self.pairs(x)


class KeysTall(Team):
    """A thread has two keys, and two of every eight heads."""

    keys_are_tall = True

    @property
    def own_heads(self) -> list[Value]:
        return [2 * self._circle + (octet + i) for octet in range(0, self.heads, 8) for i in (0, 1)]

    @property
    def _circle(self) -> Value:
        return self.thread & 3

    @property
    def is_speaker(self) -> Value:
        return self.thread < 4

    def own_notes(self, by_key: Shared) -> list[Value]:
        return [by_key.load(self.top + half)[0] for half in (0, 8)]

    def over_keys(self, runs: list[Floats], combine: Combine, exchange: Shared) -> Floats:
        (x,) = runs
        x = x.across(lanes.BETWEEN_QUADS, combine)
        within_warp = dataclasses.replace(self, thread=self.thread & 31)
        within_warp.store_by_head(exchange + (self.thread >> 5) * self.heads, 0, x)
        self.sync()
        by_warp = (self.load_by_head(exchange, warp * self.heads) for warp in range(_WARPS))
        return functools.reduce(combine, by_warp)

    def from_halves(self, top: list[Value], bottom: list[Value]) -> Floats:
        return Floats(top + bottom)

    def halves(self, x: Floats) -> tuple[list[Value], list[Value]]:
        return x.words[: len(x) // 2], x.words[len(x) // 2 :]

    def pairs(self, x: Floats) -> list[Pair]:
        """Neighbouring quads trade to get them.

        even quad    top, bottom   ->   top, its neighbour's top
        odd quad     top, bottom   ->   its neighbour's bottom, bottom
        """
        is_odd = self.thread & 4 != 0
        selector = lanes.pick(is_odd, _SWAPPED_HIGH_HALVES, lanes.LOW_HALVES)
        start = self.top + lanes.pick(is_odd, 7, 0)
        return [
            Pair(head, start, 0, lanes.permute_bytes(pair, lanes.shuffle_xor(pair, 4), selector))
            for head, pair in zip(self.own_heads, map(packed.round_to_pair, *self.halves(x)), strict=True)
        ]


class HeadsTall(Team):
    """A thread has two heads, and two of every eight keys."""

    keys_are_tall = False
    _OCTETS = 0, 2, 4, 6, 1, 3, 5, 7
    """In the order of its keys."""

    @property
    def own_heads(self) -> list[Value]:
        return [self.top, self.top + 8]

    @property
    def _circle(self) -> Value:
        return self.thread >> 2

    @property
    def is_speaker(self) -> Value:
        return self.thread & 3 == 0

    def own_notes(self, by_key: Shared) -> list[Value]:
        return [word for octet in self._OCTETS for word in by_key.load(2 * (self.thread & 3) + 8 * octet, 2)]

    def over_keys(self, runs: list[Floats], combine: Combine, exchange: Shared) -> Floats:
        x = Floats.join(functools.reduce(combine, pair) for pair in itertools.batched(runs, 2))
        return functools.reduce(combine, self.by_key(x.across(lanes.WITHIN_QUADS, combine)))

    def from_halves(self, top: list[Value], bottom: list[Value]) -> Floats:
        return Floats([half[2 * octet + i] for octet in self._OCTETS for i in (0, 1) for half in (top, bottom)])

    def halves(self, x: Floats) -> tuple[list[Value], list[Value]]:
        places = [4 * self._OCTETS.index(octet) + 2 * i for octet in range(8) for i in (0, 1)]
        return [x.words[i] for i in places], [x.words[i + 1] for i in places]

    def pairs(self, x: Floats) -> list[Pair]:
        return [
            Pair(head, 2 * (self.thread & 3), 8 * octet, word)
            for head, half in zip(self.own_heads, self.halves(x), strict=True)
            for octet, word in enumerate(Floats(half).pack())
        ]

    def pairs_in_sectors(self, x: Floats) -> list[Pair]:
        """Neighbouring quads trade, so that the even one has the even octets of both their heads."""
        is_odd, dealt = self.thread & 4 != 0, []
        for even, odd in itertools.batched(self.pairs(x), 2):
            traded = lanes.shuffle_xor(lanes.pick(is_odd, even.word, odd.word), 4)
            start = even.start + lanes.pick(is_odd, 8, 0)
            dealt.append(Pair(even.head & ~1, start, even.offset, lanes.pick(is_odd, traded, even.word)))
            dealt.append(Pair(even.head | 1, start, even.offset, lanes.pick(is_odd, odd.word, traded)))
        return dealt
