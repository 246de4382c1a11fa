"""Takes a key or a query from its projection to E4M3: the norm, RoPE, the Hadamard transform, and one scale.

Every sum and product has the order and the rounding of SGLang's kernels, so that the bytes are theirs.
"""

import dataclasses

from pallas_kernels.gpu import eight_bit, floats, lanes
from pallas_kernels.gpu.floats import Floats
from pallas_kernels.gpu.memory import Pointer
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.scoring.format import SCALE_BYTES
from pallas_kernels.scoring.vectors import HALF, HEAD_DIM, Halves, Norm, Share, Turn, rounded

LEAST_SIZE = 1e-4
"""A vector's scale is at least that for this largest element."""
_MAGNITUDE, _EXPONENT, _MANTISSA = 0x7FFFFFFF, 0x7F800000, 0x007FFFFF


def _hadamard(share: Share, x: Halves) -> Halves:
    """Butterflies at distances 1, 2, .. 64: within a lane's runs, then between lanes, and last between the halves."""
    values, distance = Floats.join(x), 1
    while distance < share.run:
        signs = Floats([floats.bits_of(-1 if i & distance else 1) for i in range(len(values))])
        values = floats.fma(values, signs, Floats.join(values[i ^ distance] for i in range(len(values))))
        distance *= 2
    for distance in lanes.among(share.lanes):
        sign = floats.pick(share.lane & distance != 0, Floats.full(1, -1.0), Floats.full(1, 1.0))
        values = floats.fma(values, sign, values.shuffle_xor(distance))
    first, second = values[: share.run], values[share.run :]
    return [half * HEAD_DIM**-0.5 for half in (first + second, first - second)]


@dataclasses.dataclass(frozen=True)
class Quantiser:
    """A `scoring.format.Encoder`."""

    hadamard: bool
    round_scale: bool
    fused: bool
    most_lanes: int = 16

    def _transform(self, share: Share, x: Halves, norm: Norm | None, turn: Turn | None) -> Halves:
        after_step = (lambda half: half) if self.fused else rounded
        if norm:
            x = list(map(after_step, norm.apply(x)))
        if turn:
            x = turn.apply(x, after_step)
        return list(map(after_step, _hadamard(share, x))) if self.hadamard else x

    def prepare(self, share: Share, x: Halves, norm: Norm | None, turn: Turn | None) -> Halves:
        x = self._transform(share, x, norm, turn)
        return list(map(rounded, x)) if self.fused else x

    def _store_values(self, share: Share, x: Halves, payload: Pointer, where: Value) -> Floats:
        """Returns their scale."""
        largest = Floats.full(1, LEAST_SIZE)
        for word in Floats.join(x).words:
            largest = floats.maximum(largest, Floats([word & _MAGNITUDE]))
        scale = largest.across(lanes.among(share.lanes), floats.maximum) / eight_bit.E4M3_MAX
        if self.round_scale:  # Any bit of the mantissa carries into the exponent.
            scale = Floats([scale.words[0] + _MANTISSA & _EXPONENT])
        factor, mine = Floats.full(1, 1.0) / scale, payload.advance(share.lane, share.run)
        for half, values in enumerate(x):
            mine.store(share.run, eight_bit.to_e4m3(values * factor), offset=half * HALF, where=where)
        return scale

    def store(self, share: Share, x: Halves, payload: Pointer, scale: Pointer, where: Value) -> None:
        scale.store(SCALE_BYTES, self._store_values(share, x, payload, where).words, where=where & (share.lane == 0))

    def store_query(self, share: Share, x: Halves, turn: Turn | None, target: Pointer, where: Value) -> Floats:
        return self._store_values(share, self._transform(share, x, None, turn), target, where)
