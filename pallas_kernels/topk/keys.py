"""Scores as int32 keys that compare by the selection rule, read eight at a time.

A key is the float's magnitude bits, negated if the float is negative, so -0 equals +0. NaN becomes -inf first.
16-bit floats fill the high half. An int16 or int32 array is taken to hold keys already.
"""

import dataclasses
import functools
import operator
from collections.abc import Sequence

import numpy as np
from jax import lax

from pallas_kernels.gpu import lanes, packed
from pallas_kernels.gpu.memory import Global, Pointer
from pallas_kernels.gpu.ptx import Value

ABSENT = lanes.INT_MIN
"""The key of a position that must never be chosen. It is below that of -inf."""

LOWEST = -0x7F800000
"""No other key is lower."""

type Octet = list[Value]
"""The keys of eight consecutive positions."""


def key_dtype(scores: np.dtype) -> np.dtype:
    return np.dtype(f"i{scores.itemsize}")


def to_keys(word: Value, dtype: np.dtype) -> list[Value]:
    """The key of each score in a word."""
    is_float = dtype.name in packed.NEGATIVE_INFINITY
    if is_float:
        word = packed.replace_nan(word, dtype)
    parts = [word] if dtype.itemsize == 4 else [word << 16, word & -65536]
    # As integers, a negative float's absolute value is 2^31 minus its magnitude bits.
    return [lanes.magnitude(x) ^ (x & ABSENT) for x in parts] if is_float else parts


@dataclasses.dataclass(frozen=True)
class Row:
    """A window of one row. Octets count from `base`, the 16-byte boundary `skew` scores before the window."""

    base: Pointer
    dtype: np.dtype
    skew: Value
    end: Value
    vectors: bool = True
    lowest_is_absent: bool = False
    """For float32: -inf and NaN mark what must not be chosen."""
    ceiling: int | None = None
    """See `cut.KeyFormat`. Only for rows that are ranked without group maxima."""

    @classmethod
    def window(cls, array: Global, row: Value, start: Value, length: Value) -> "Row":
        first = array.at(row, start)
        if array.aligned and isinstance(start, int) and start == 0:
            return cls(first, array.dtype, 0, length)
        skew = lanes.divide(first.low & 15, array.dtype.itemsize)
        return cls(Pointer(first.low & -16, first.high), array.dtype, skew, lanes.pick(length > 0, skew + length, 0))

    @classmethod
    def unskewed(cls, array: Global, row: Value, length: Value) -> "Row":
        """For when octets must be blocks of the row. An unaligned one is then read a score at a time."""
        return cls(array.at(row), array.dtype, 0, length, vectors=array.aligned)

    def load(self, octets: Sequence[Value], wanted: Sequence[Value]) -> list[Octet]:
        """Positions outside the window, and octets that are not wanted, come back ABSENT."""
        firsts = [octet * 8 for octet in octets]
        ends = [lanes.pick(want, self.end, 0) for want in wanted]
        keys = list(map(self._keys, list(map(self._words, firsts, ends))))
        whole = [want & self._inside(first) for want, first in zip(wanted, firsts, strict=True)]
        masked = lambda: list(map(self._mask, keys, firsts, ends))  # noqa: E731
        return list(lax.cond(functools.reduce(operator.and_, whole), lambda: keys, masked))

    def best(self, octets: Sequence[Value]) -> list[Value]:
        """The largest key of each octet. Comparing floats first leaves only one word to convert."""

        def reduce(first: Value, words: list[Value]) -> Value:
            greater = functools.partial(packed.greater_float, dtype=self.dtype)
            return lax.cond(
                self._inside(first),
                lambda: lanes.largest(self._keys([functools.reduce(greater, words)])),
                lambda: lanes.largest(self._mask(self._keys(words), first, self.end)),
            )

        firsts = [octet * 8 for octet in octets]
        return list(map(reduce, firsts, [self._words(first, self.end) for first in firsts]))

    def _inside(self, first: Value) -> Value:
        return (first >= self.skew) & (first + 8 <= self.end)

    def _keys(self, words: list[Value]) -> Octet:
        keys = [key for word in words for key in to_keys(word, self.dtype)]
        return [lanes.pick(key == LOWEST, ABSENT, key) for key in keys] if self.lowest_is_absent else keys

    def _mask(self, keys: Octet, first: Value, end: Value) -> Octet:
        offset, count = first - self.skew, lanes.greatest(end - self.skew, 0)
        return [lanes.pick(lanes.below(offset + i, count), key, ABSENT) for i, key in enumerate(keys)]

    def _words(self, first: Value, end: Value) -> list[Value]:
        size = self.dtype.itemsize
        pointer = self.base.advance(first, size)
        if self.vectors:
            steps = range(0, 8, 16 // size)
            return [w for i in steps for w in pointer.load(16, offset=i * size, where=lanes.below(first + i, end))]
        values = [pointer.load(size, offset=i * size, where=lanes.below(first + i, end), other=0)[0] for i in range(8)]
        return values if size == 4 else [values[i] | values[i + 1] << 16 for i in range(0, 8, 2)]
