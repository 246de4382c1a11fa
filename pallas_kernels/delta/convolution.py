"""What a lane does to its four channels of q, k or v. Decode, verify and prefill share it, and so its bits."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from pallas_kernels.delta.windows import CHANNELS, TAPS, Raw
from pallas_kernels.gpu import floats
from pallas_kernels.gpu.floats import Floats
from pallas_kernels.gpu.memory import Global
from pallas_kernels.gpu.ptx import Value

_L2_EPS = 1e-6


@dataclasses.dataclass(frozen=True)
class Fetched:
    """A few elements. Widening waits for them, so it is left until they are needed."""

    words: list[Value]
    dtype: np.dtype
    count: int

    @classmethod
    def of(cls, array: Global, index: Value, count: int, where: Value = True, other: Value | None = None) -> "Fetched":
        return cls(array.at(index).load(count * array.dtype.itemsize, where=where, other=other), array.dtype, count)

    def widen(self) -> Floats:
        return floats.widen(self.words, self.dtype)[: self.count]


def fetch_taps(weight: Global, channel: Value, where: Value = True) -> list[Fetched]:
    """For each channel."""
    return [Fetched.of(weight, channel + i, TAPS + 1, where) for i in range(CHANNELS)]


@dataclasses.dataclass(frozen=True)
class Convolution:
    taps: list[Floats]
    bias: Floats

    @classmethod
    def of(cls, taps: list[Fetched], bias: Floats) -> "Convolution":
        return cls([Floats(list(tap)) for tap in zip(*(x.widen().words for x in taps), strict=True)], bias)

    def activate(self, inputs: Sequence[Raw], dtype: np.dtype) -> Floats:
        """With SiLU. `inputs` are those of a token's three predecessors, and then its own."""
        total = self.bias
        for tap, x in zip(self.taps, inputs, strict=True):
            total = floats.fma(tap, floats.widen(x, dtype), total)
        return total * floats.sigmoid(total)


def reciprocal_norms(vectors: Sequence[Floats]) -> Floats:
    """For vectors that a warp holds with four elements a lane."""
    return floats.reciprocal_root(floats.sum_lanes(floats.dots(vectors, vectors), 32) + _L2_EPS)
