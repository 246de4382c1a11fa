"""A vector of 128 on its way to FP4: RMSNorm, RoPE and the two quantiser stages, by 8 or 32 lanes.

A lane has the same run of each half of the vector, so all have equal parts in RoPE, which turns the second half.
"""

import dataclasses
from collections.abc import Sequence

from pallas_kernels.gpu import floats, lanes, memory, packed
from pallas_kernels.gpu.floats import Floats
from pallas_kernels.gpu.memory import Global, Pointer
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.records import RmsNorm, Rope

_HALF, _GROUP = 64, 32
_MAGNITUDE, _EXPONENT, _ONE = 0x7FFFFFFF, 0x7F800000, 0x3F800000

type Halves = list[Floats]


@dataclasses.dataclass(frozen=True)
class Share:
    lanes: int
    lane: Value

    @property
    def run(self) -> int:
        return _HALF // self.lanes

    def load(self, vector: Global, where: Value = True) -> Halves:
        words = [vector.words(half + self.lane * self.run, self.run, where=where) for half in (0, _HALF)]
        return [floats.widen(half, vector.dtype) for half in words]

    def angles(self, rope: Rope, index: Value, where: Value) -> Global:
        """The table's row for a token."""
        position = lanes.clamp(rope.positions.integer(index, where=where), 0, lanes.INT_MAX)
        position = lanes.divide(position, rope.ratio) * rope.ratio
        return rope.table[lanes.least(position, rope.table.shape[0] - 1)]

    def load_angles(self, row: Global) -> Floats:
        if len(row.shape) == 1:
            return floats.widen(row.words(self.lane * self.run, self.run), row.dtype)
        size, pairs = row.dtype.itemsize, self.run // 2
        values = [row.at(self.lane * pairs + i, j).load(size)[0] for i in range(pairs) for j in (0, 1)]
        return floats.widen(memory.pack(values, size), row.dtype)

    def normalise(self, x: Halves, weight: Halves, norm: RmsNorm) -> Halves:
        """The sum has one order, however many lanes share it."""
        sums = x[0][::2] * x[0][::2]
        for part in (x[0][1::2], x[1][::2], x[1][1::2]):
            sums = floats.fma(part, part, sums)
        sums = floats.sum_lanes(sums, self.lanes)
        while (half := len(sums) // 2) > 0:
            sums = sums[:half] + sums[half:]
        factor = floats.reciprocal_root(floats.fma(sums, 1 / (2 * _HALF), norm.eps))
        return [Floats.unpack((w * (part * factor)).pack()) for part, w in zip(x, weight, strict=True)]

    def rotate(self, x: Halves, angles: Floats) -> Halves:
        a, b, cos, sin = x[1][::2], x[1][1::2], angles[::2], angles[1::2]
        turned = floats.fma(a, cos, (b * sin) * -1.0), floats.fma(a, sin, b * cos)
        return [x[0], Floats.unpack(list(map(packed.round_to_pair, *(part.words for part in turned))))]

    def _scaled(self, x: Floats, least_exponent: int) -> tuple[Floats, Value]:
        """Magnitudes over the least power of two under which none of the group exceeds 6, and its biased exponent."""
        sizes = [word & _MAGNITUDE for word in x.words]
        top = lanes.largest(sizes)
        for bit in range((_GROUP // self.run).bit_length() - 1):
            top = lanes.greatest(top, lanes.shuffle_xor(top, 1 << bit))
        # 6 is 1.5 * 4, so a mantissa above 1.5 carries into the next exponent.
        exponent = lanes.greatest(((lanes.least(top, _EXPONENT) + 0x3FFFFF) >> 23) - 2, least_exponent)
        return floats.saturate(Floats(sizes) * Floats([(254 - exponent) << 23]), 6.0), exponent

    def fake_quantise(self, x: Floats) -> Floats:
        """Stage 1."""
        sizes, exponent = self._scaled(x, 1)
        magic = _magic(_binades(sizes))
        values = ((sizes + magic) - magic) * Floats([exponent << 23])
        return Floats([lanes.merge_bits(_MAGNITUDE, *pair) for pair in zip(values.words, x.words, strict=True)])

    def quantise(self, x: Floats, ties: str) -> tuple[Value, Value]:
        """Stage 2: the run's codes in one word, and their group's scale."""
        sizes, exponent = self._scaled(x, 114)
        binades = _binades(sizes)
        magic = _magic(binades)
        sums = sizes + magic if ties == "even" else floats.add_upward(floats.fma(Floats(binades), -0.25, sizes), magic)
        # The sum's low bits count steps of the grid, and each binade above the first skips two codes.
        codes = [(total & 7) + ((binade - _ONE) >> 22) for total, binade in zip(sums.words, binades, strict=True)]
        magnitudes, signs = _nibbles(codes), _nibbles([lanes.shift_right(word, 31) for word in x.words])
        return magnitudes | (signs << 3) & (magnitudes + 0x77777777), exponent  # Zero has no sign.

    def store_codes(self, payload: Pointer, scales: Pointer, x: Halves, ties: str, where: Value) -> None:
        each = _GROUP // self.run
        for half, part in enumerate(x):
            codes, exponent = self.quantise(part, ties)
            payload.advance(self.lane, self.run // 2).store(self.run // 2, [codes], offset=half * 32, where=where)
            first = self.lane & (each - 1) == 0
            scales.advance(lanes.divide(self.lane, each)).store(1, [exponent], offset=2 * half, where=where & first)


def _binades(sizes: Floats) -> list[Value]:
    """1, 2 or 4, as float bits: twice the grid's step near each size."""
    return [lanes.greatest(word & _EXPONENT, _ONE) for word in sizes.words]


def _magic(binades: Sequence[Value]) -> Floats:
    """Adding it rounds a size to the grid, because its last place is the grid's step."""
    return Floats([binade + (22 << 23 | 1 << 22) for binade in binades])


def _nibbles(values: Sequence[Value]) -> Value:
    return sum((x << 4 * i for i, x in enumerate(values[1:], 1)), values[0])


def vector_at(array: Global, index: Value, axes: int = 1) -> Global:
    """Indexes all but the last `axes` axes as one."""
    leading = len(array.shape) - axes
    base = array.base
    for axis in reversed(range(leading)):
        rest = lanes.divide(index, array.shape[axis]) if axis else 0
        base, index = base.advance(index - rest * array.shape[axis], array.strides[axis]), rest
    return Global(base, array.dtype, array.shape[leading:], array.strides[leading:], array.aligned)
