"""Scores as "ordinals": int32 values that compare by the selection rule. They are read eight at a time.

An ordinal is a float's magnitude bits, negated if the float is negative, so -0 equals +0. NaN becomes -inf first.

    score       -inf           -1.0           -0.0, 0.0    1.0           inf
    ordinal     -0x7F800000    -0x3F800000    0            0x3F800000    0x7F800000

16-bit floats fill the high half. An int16 or int32 array is taken to hold ordinals already.

Other libraries' rules, and integer scores, need every int32 as an ordinal: see `Ranking`.
"""

import dataclasses
import functools
import operator
from collections.abc import Sequence

import numpy as np
from jax import lax

from pallas_kernels.axes import vector_at
from pallas_kernels.gpu import lanes, memory, packed
from pallas_kernels.gpu.memory import Global, Pointer
from pallas_kernels.gpu.ptx import Value

ABSENT = lanes.INT_MIN
"""The ordinal of a position that must never be chosen. It is below that of -inf."""

LOWEST, HIGHEST = -0x7F800000, 0x7F800000
"""By the selection rule, all other ordinals lie between these."""

_SIGN = lanes.INT_MIN

type Octet = list[Value]
"""The ordinals of eight consecutive positions."""


def ordinal_dtype(scores: np.dtype) -> np.dtype:
    return np.dtype(f"i{scores.itemsize}")


def _parts(word: Value, dtype: np.dtype) -> list[Value]:
    return [word] if dtype.itemsize == 4 else packed.halves(word)


def to_ordinals(word: Value, dtype: np.dtype) -> list[Value]:
    """The ordinal of each score in a word."""
    is_float = dtype.name in packed.NEGATIVE_INFINITY
    parts = _parts(packed.replace_nan(word, dtype) if is_float else word, dtype)
    # As an integer, a negative float with magnitude bits m is m - 2^31. Its absolute value is 2^31 - m, and with the
    # sign bit flipped that is -m.
    return [lanes.magnitude(x) ^ (x & _SIGN) for x in parts] if is_float else parts


@dataclasses.dataclass(frozen=True)
class Ranking:
    """A rule in place of the selection rule. Integers are their own ordinals, and floats are in IEEE's total order:

        score       -NaN       -inf           -0.0    0.0    inf           NaN
        ordinal     lowest     -0x7F800001    -1      0      0x7F800000    highest

    So the very lowest score has the ordinal ABSENT, and no search finds it. Where a row comes up short, the kernel that
    orders its picks adds the first positions that are missing, since all of those have that score.
    """

    nan_is_largest: bool = False
    """Whatever its sign."""
    reverse: bool = False

    def ordinals(self, word: Value, dtype: np.dtype) -> list[Value]:
        lowest, used = packed.NEGATIVE_INFINITY.get(dtype.name), -1 if dtype.itemsize == 4 else packed.HIGH_HALF
        if lowest and self.nan_is_largest:
            word = packed.greater_float(word, lowest, dtype, nan_wins=True)
        parts = _parts(word, dtype)
        if lowest:  # A negative float has all its bits flipped but the sign.
            parts = [x ^ (x >> 31 & (used & lanes.INT_MAX)) for x in parts]
        return [x ^ used for x in parts] if self.reverse else parts


@dataclasses.dataclass(frozen=True)
class Row:
    """The part of one row that competes. Octets count from `base`, the last 16-byte boundary before it.

    base      skew                    end
    | . . . . | s s s | s s s s s s s | . |        the dots are loaded too, and come back ABSENT
    """

    base: Pointer
    dtype: np.dtype
    skew: Value
    end: Value
    vectors: bool = True
    lowest_is_absent: bool = False
    """For float32: -inf and NaN mark what must not be chosen."""
    ceiling: int | None = None
    """See `cut.survey`. Only for rows that are searched without maxima."""
    ranking: Ranking | None = None

    @classmethod
    def of(cls, array: Global, row: Value, start: Value, length: Value) -> "Row":
        first = vector_at(array, row).at(start)
        if array.aligned and isinstance(start, int) and start == 0:
            return cls(first, array.dtype, 0, length)
        skew = lanes.divide(first.low & 15, array.dtype.itemsize)
        return cls(Pointer(first.low & -16, first.high), array.dtype, skew, lanes.pick(length > 0, skew + length, 0))

    @classmethod
    def unskewed(cls, array: Global, row: Value, length: Value) -> "Row":
        """For when octets must be the row's own blocks. An unaligned one is then read a score at a time."""
        return cls(array.at(row), array.dtype, 0, length, vectors=array.aligned)

    @property
    def bounds(self) -> tuple[int, int]:
        """Of the ordinals that are not ABSENT."""
        return (ABSENT + 1, lanes.INT_MAX) if self.ranking else (LOWEST, HIGHEST)

    def count_up_to(self, most: Value) -> Value:
        """Of the positions that compete."""
        return lanes.clamp(self.end - self.skew, 0, most)

    def score(self, position: Value, where: Value) -> Value:
        """The bits of one score. The position counts from the row's start."""
        size = self.dtype.itemsize
        return self.base.advance(position + self.skew, size).load(size, where=where)[0]

    def ordinal(self, position: Value, where: Value) -> Value:
        return lanes.pick(where, self.ordinals([self.score(position, where)])[0], ABSENT)

    def load(self, octets: Sequence[Value], wanted: Sequence[Value]) -> list[Octet]:
        """Positions that do not compete, and octets that are not wanted, come back ABSENT."""
        firsts = [octet * 8 for octet in octets]
        ends = [lanes.pick(want, self.end, 0) for want in wanted]
        words = list(map(self._words, firsts, ends))  # All loads start before any is needed.
        ordinals = list(map(self.ordinals, words))
        whole = [want & self._inside(first) for want, first in zip(wanted, firsts, strict=True)]
        all_whole = functools.reduce(operator.and_, whole)
        return list(lax.cond(all_whole, lambda: ordinals, lambda: list(map(self._mask, ordinals, firsts, ends))))

    def best(self, octets: Sequence[Value]) -> list[Value]:
        """The largest ordinal of each octet."""

        def reduce(first: Value, words: list[Value]) -> Value:
            return lax.cond(
                self._inside(first),
                lambda: lanes.largest(self.ordinals(self._greatest(words))),
                lambda: lanes.largest(self._mask(self.ordinals(words), first, self.end)),
            )

        firsts = [octet * 8 for octet in octets]
        return list(map(reduce, firsts, [self._words(first, self.end) for first in firsts]))

    def _greatest(self, words: list[Value]) -> list[Value]:
        """If the GPU compares floats as the rule does, only one word is left to convert."""
        if self.dtype.name not in packed.NEGATIVE_INFINITY or self.ranking not in (None, Ranking(nan_is_largest=True)):
            return words
        greater = functools.partial(packed.greater_float, dtype=self.dtype, nan_wins=bool(self.ranking))
        return [functools.reduce(greater, words)]

    def sample(self, lane: Value, where: Value) -> list[Value]:
        """Starts loading a few words for each lane, from all over a row of at least three octets."""
        octet = 1 + lanes.divide(lane * (lanes.divide(self.end, 8) - 2), 31)
        return self.base.advance(octet, 8 * self.dtype.itemsize).load(16, where=where)

    def _inside(self, first: Value) -> Value:
        return (first >= self.skew) & (first + 8 <= self.end)

    def ordinals(self, words: list[Value]) -> Octet:
        convert = self.ranking.ordinals if self.ranking else to_ordinals
        ordinals = [x for word in words for x in convert(word, self.dtype)]
        return [lanes.pick(x == LOWEST, ABSENT, x) for x in ordinals] if self.lowest_is_absent else ordinals

    def _mask(self, ordinals: Octet, first: Value, end: Value) -> Octet:
        offset, count = first - self.skew, lanes.greatest(end - self.skew, 0)
        return [lanes.pick(lanes.below(offset + i, count), x, ABSENT) for i, x in enumerate(ordinals)]

    def _words(self, first: Value, end: Value) -> list[Value]:
        size = self.dtype.itemsize
        pointer = self.base.advance(first, size)
        if self.vectors:
            steps = range(0, 8, 16 // size)
            return [w for i in steps for w in pointer.load(16, offset=i * size, where=lanes.below(first + i, end))]
        values = [pointer.load(size, offset=i * size, where=lanes.below(first + i, end), other=0)[0] for i in range(8)]
        return memory.pack(values, size)
