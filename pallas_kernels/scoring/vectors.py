"""A vector of 128 on its way to a cache or a scorer: loading, RMSNorm and RoPE, by 8 or 32 lanes.

A lane has the same run of each half of the vector, so all have equal parts in RoPE, which turns the second half:

    element    0 .. 7   8 .. 15   ..   56 .. 63 | 64 .. 71   72 .. 79   ..   120 .. 127
    lane         0         1              7     |    0          1                7
"""

import dataclasses

from pallas_kernels.gpu import floats, lanes, memory, packed
from pallas_kernels.gpu.floats import Floats
from pallas_kernels.gpu.memory import Global
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.records import Rope

HEAD_DIM = 128
HALF = HEAD_DIM // 2

type Halves = list[Floats]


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

    def angles(self, rope: Rope[Global], token: Value, where: Value) -> Global:
        """The table's row for a token."""
        position = lanes.clamp(rope.positions.integer(token, where=where), 0, lanes.INT_MAX)
        position = lanes.divide(position, rope.ratio) * rope.ratio
        return rope.table[lanes.least(position, rope.table.shape[0] - 1)]

    def load_angles(self, row: Global) -> Floats:
        """A cosine and a sine for each of this lane's pairs, from a row `[64]` or `[32, 2]`."""
        if len(row.shape) == 1:
            return floats.widen(row.words(self.lane * self.run, self.run), row.dtype)
        size, pairs = row.dtype.itemsize, self.run // 2
        values = [row.at(self.lane * pairs + i, j).load(size)[0] for i in range(pairs) for j in (0, 1)]
        return floats.widen(memory.pack(values, size), row.dtype)

    def normalise(self, x: Halves, weight: Halves, eps: float) -> Halves:
        """Rounded to BF16. The sum has one order, however many lanes share it."""
        first, second = x
        sums = first[::2] * first[::2]
        for part in (first[1::2], second[::2], second[1::2]):
            sums = floats.fma(part, part, sums)
        sums = floats.sum_lanes(sums, self.lanes)
        while (half := len(sums) // 2) > 0:
            sums = sums[:half] + sums[half:]
        factor = floats.reciprocal_root(floats.fma(sums, 1 / HEAD_DIM, eps))
        return [Floats.unpack((w * (part * factor)).pack()) for part, w in zip(x, weight, strict=True)]

    def rotate(self, x: Halves, angles: Floats) -> Halves:
        """Rounded to BF16."""
        first, second = x
        a, b, cos, sin = second[::2], second[1::2], angles[::2], angles[1::2]
        turned = floats.fma(a, cos, (b * sin) * -1.0), floats.fma(a, sin, b * cos)
        return [first, Floats.unpack(list(map(packed.round_to_pair, *(part.words for part in turned))))]
