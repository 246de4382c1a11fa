"""A vector of 128 on its way to a cache or a scorer: loading, the norms and RoPE, by 8, 16 or 32 lanes.

A lane has the same run of each half of the vector, so all have equal parts in RoPE, which turns one half:

    element    0 .. 7   8 .. 15   ..   56 .. 63 | 64 .. 71   72 .. 79   ..   120 .. 127
    lane         0         1              7     |    0          1                7

Every sum has one order, however many lanes share it.
"""

import dataclasses
from collections.abc import Callable

from pallas_kernels.gpu import floats, lanes, memory
from pallas_kernels.gpu.floats import Floats
from pallas_kernels.gpu.memory import Global
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.records import LayerNorm, LeadingRope, RmsNorm, Rope

HEAD_DIM = 128
HALF = HEAD_DIM // 2
_PAIRS = HALF // 2

type Halves = list[Floats]
type AnyRope[A] = Rope[A] | LeadingRope[A]
type AnyNorm[A] = RmsNorm[A] | LayerNorm[A]


def rounded(x: Floats) -> Floats:
    """To BF16."""
    return Floats.unpack(x.pack())


@dataclasses.dataclass(frozen=True)
class Share:
    """The elements of a vector that one lane holds."""

    lanes: int
    lane: Value

    @property
    def run(self) -> int:
        return HALF // self.lanes

    def load(self, vector: Global, where: Value = True) -> Halves:
        words = [vector.words(half + self.lane * self.run, self.run, where=where) for half in (0, HALF)]
        return [floats.widen(half, vector.dtype) for half in words]

    def total(self, sums: Floats) -> Floats:
        """Over the lanes, and then over what each holds."""
        sums = floats.sum_lanes(sums, self.lanes)
        while (half := len(sums) // 2) > 0:
            sums = sums[:half] + sums[half:]
        return sums


@dataclasses.dataclass(frozen=True)
class Norm:
    """A lane's part of a norm."""

    share: Share
    record: AnyNorm[Global]
    weight: Halves
    bias: Halves | None

    @classmethod
    def load(cls, share: Share, record: AnyNorm[Global]) -> "Norm":
        bias = record.bias if isinstance(record, LayerNorm) else None
        return cls(share, record, share.load(record.weight), share.load(bias) if bias else None)

    def apply(self, x: Halves) -> Halves:
        return self._layer_norm(x) if isinstance(self.record, LayerNorm) else self._rms_norm(x)

    def _reciprocal_size(self, squares: Floats) -> Floats:
        return floats.reciprocal_root(floats.fma(self.share.total(squares), 1 / HEAD_DIM, self.record.eps))

    def _rms_norm(self, x: Halves) -> Halves:
        first, second = x
        squares = first[::2] * first[::2]
        for part in (first[1::2], second[::2], second[1::2]):
            squares = floats.fma(part, part, squares)
        factor = self._reciprocal_size(squares)
        return [w * (part * factor) for part, w in zip(x, self.weight, strict=True)]

    def _layer_norm(self, x: Halves) -> Halves:
        """Every four consecutive elements are summed in turn, and then the halves. So at most 16 lanes may share it."""

        def sum_of(half: Floats) -> Floats:
            return half[::4] + half[1::4] + half[2::4] + half[3::4]

        def squares_of(half: Floats) -> Floats:
            squares = half[::4] * half[::4]
            for i in (1, 2, 3):
                squares = floats.fma(half[i::4], half[i::4], squares)
            return squares

        mean = self.share.total(sum_of(x[0]) + sum_of(x[1])) * (1 / HEAD_DIM)
        x = [half - mean for half in x]
        factor = self._reciprocal_size(squares_of(x[0]) + squares_of(x[1]))
        bias = self.bias or [Floats.full(1, 0.0)] * 2
        return [floats.fma(half * factor, w, b) for half, w, b in zip(x, self.weight, bias, strict=True)]


def angles_of(rope: AnyRope[Global], token: Value, where: Value) -> Global:
    """The table's row for a token."""
    position = lanes.clamp(rope.positions.integer(token, where=where), 0, lanes.INT_MAX)
    if isinstance(rope, Rope):
        position = lanes.divide(position, rope.ratio) * rope.ratio
    return rope.table[lanes.least(position, rope.table.shape[0] - 1)]


@dataclasses.dataclass(frozen=True)
class Turn:
    """A lane's part of RoPE, for one token."""

    share: Share
    rope: AnyRope[Global]
    cos: Floats
    sin: Floats

    @classmethod
    def load(cls, share: Share, rope: AnyRope[Global], token: Value, where: Value) -> "Turn":
        row, lane, run = angles_of(rope, token, where), share.lane, share.run
        if isinstance(rope, LeadingRope):  # If the two of a pair lie apart, a lane has an angle for every element.
            first, count = (lane * (run // 2), run // 2) if rope.interleaved else (lane * run & _PAIRS - 1, run)
            return cls(share, rope, *(floats.widen(row.words(at + first, count), row.dtype) for at in (0, _PAIRS)))
        if len(row.shape) == 1:
            words = row.words(lane * run, run)
        else:
            size, pairs = row.dtype.itemsize, run // 2
            words = memory.pack([row.at(lane * pairs + i, j).load(size)[0] for i in range(pairs) for j in (0, 1)], size)
        angles = floats.widen(words, row.dtype)
        return cls(share, rope, angles[::2], angles[1::2])

    def apply(self, x: Halves, then: Callable[[Floats], Floats]) -> Halves:
        """The half that is turned also goes through `then`."""
        first, second = x
        if isinstance(self.rope, Rope):
            return [first, then(self._adjacent(second))]
        return [then(self._adjacent(first) if self.rope.interleaved else self._apart(first)), second]

    def _adjacent(self, x: Floats) -> Floats:
        a, b, cos, sin = x[::2], x[1::2], self.cos, self.sin
        turned = floats.fma(a, cos, (b * sin) * -1.0), floats.fma(a, sin, b * cos)
        return Floats([word for pair in zip(*(part.words for part in turned), strict=True) for word in pair])

    def _apart(self, x: Floats) -> Floats:
        distance = self.share.lanes // 2
        sign = floats.pick(self.share.lane < distance, Floats.full(1, -1.0), Floats.full(1, 1.0))
        return floats.fma(x, self.cos, (x.shuffle_xor(distance) * self.sin) * sign)
