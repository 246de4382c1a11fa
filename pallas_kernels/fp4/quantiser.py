"""Rounds vectors to FP4, in the model's two steps: onto the grid (`onto_grid`), and into codes (`Quantiser.store`).

Each quarter of a vector is divided by the least power of two under which none of it exceeds 6. The grid is then:

    size      0   0.5   1   1.5 |  2    3  |  4    6
    code      0    1    2    3  |  4    5  |  6    7
    binade           1          |    2     |    4          the grid's step is half of this

Adding `1.5 * 2^22 * binade` to a size rounds it to the grid, because that sum's last place is one step. Its low bits
then count the steps from zero, and each binade above the first adds two to the code.
"""

import dataclasses
from collections.abc import Sequence
from typing import Literal

from pallas_kernels.fp4.format import PAYLOAD_BYTES
from pallas_kernels.gpu import floats, lanes
from pallas_kernels.gpu.floats import Floats
from pallas_kernels.gpu.memory import Pointer
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.scoring.vectors import HALF, Halves, Norm, Share, Turn, rounded

type Ties = Literal["even", "zero"]

_QUARTER, _LARGEST = 32, 6.0
_BF16_BYTES = 2

_MANTISSA_BITS, _BIAS = 23, 127
_MAGNITUDE, _EXPONENT, _ONE = 0x7FFFFFFF, 0x7F800000, floats.bits_of(1.0)
_CARRY_ABOVE_ONE_AND_A_HALF = (1 << _MANTISSA_BITS - 1) - 1
_TO_ROUNDER = floats.bits_of(1.5 * 2**22) - _ONE

_LEAST_GRID_SCALE, _LEAST_STORED_SCALE = _BIAS - 126, _BIAS - 13
"""The biased exponents of the least scale in each of the two steps."""
_CARRY_IF_NOT_ZERO = 0x77777777
"""Added to codes of three bits, it sets the fourth bit of each that is not zero."""


def onto_grid(share: Share, x: Floats) -> Floats:
    """The nearest values that codes and a scale could hold, with ties to even."""
    sizes, scale = _scaled(share, x, _LEAST_GRID_SCALE)
    rounders = _rounders(_binades(sizes))
    values = ((sizes + rounders) - rounders) * Floats([scale << _MANTISSA_BITS])
    return Floats([lanes.merge_bits(_MAGNITUDE, *pair) for pair in zip(values.words, x.words, strict=True)])


@dataclasses.dataclass(frozen=True)
class Quantiser:
    """A `scoring.format.Encoder`."""

    ties: Ties
    most_lanes: int = 32

    def prepare(self, share: Share, x: Halves, norm: Norm | None, turn: Turn | None) -> Halves:
        if norm:
            x = list(map(rounded, norm.apply(x)))
        return [onto_grid(share, half) for half in turn.apply(x, rounded)] if turn else x

    def store(self, share: Share, x: Halves, payload: Pointer, scale: Pointer, where: Value) -> None:
        together, size = _QUARTER // share.run, share.run // 2
        for half, values in enumerate(x):
            codes, byte = self._codes(share, values)
            payload.advance(share.lane, size).store(size, [codes], offset=half * PAYLOAD_BYTES // 2, where=where)
            is_first = share.lane & (together - 1) == 0
            scale.advance(lanes.divide(share.lane, together)).store(1, [byte], offset=2 * half, where=where & is_first)

    def store_query(self, share: Share, x: Halves, turn: Turn | None, target: Pointer, where: Value) -> None:
        """On the grid, in BF16."""
        size = _BF16_BYTES * share.run
        for half, values in enumerate(self.prepare(share, x, None, turn)):
            target.advance(share.lane, size).store(size, values.pack(), offset=_BF16_BYTES * HALF * half, where=where)

    def _codes(self, share: Share, x: Floats) -> tuple[Value, Value]:
        """The run's codes in one word, and their quarter's scale."""
        sizes, scale = _scaled(share, x, _LEAST_STORED_SCALE)
        binades = _binades(sizes)
        rounders = _rounders(binades)
        if self.ties == "even":
            sums = sizes + rounders
        else:  # Half a step down, and then up to the grid.
            sums = floats.add_upward(floats.fma(Floats(binades), -0.25, sizes), rounders)
        codes = [
            (total & 7) + ((binade - _ONE) >> _MANTISSA_BITS - 1)
            for total, binade in zip(sums.words, binades, strict=True)
        ]
        magnitudes, signs = _nibbles(codes), _nibbles([lanes.shift_right(word, 31) for word in x.words])
        return magnitudes | (signs << 3) & (magnitudes + _CARRY_IF_NOT_ZERO), scale  # Zero has no sign.


def _scaled(share: Share, x: Floats, least_scale: int) -> tuple[Floats, Value]:
    """The magnitudes over their quarter's scale, and that scale's biased exponent."""
    sizes = [word & _MAGNITUDE for word in x.words]
    top = lanes.across(lanes.among(_QUARTER // share.run), lanes.greatest, lanes.largest(sizes))
    # 6 is 1.5 * 2^2. So the scale's exponent is 2 below the top's, or 1 below if the top's mantissa is above 1.5.
    exponent = (lanes.least(top, _EXPONENT) + _CARRY_ABOVE_ONE_AND_A_HALF) >> _MANTISSA_BITS
    scale = lanes.greatest(exponent - 2, least_scale)
    reciprocal = Floats([(2 * _BIAS - scale) << _MANTISSA_BITS])
    return floats.saturate(Floats(sizes) * reciprocal, _LARGEST), scale


def _binades(sizes: Floats) -> list[Value]:
    """As float bits."""
    return [lanes.greatest(word & _EXPONENT, _ONE) for word in sizes.words]


def _rounders(binades: Sequence[Value]) -> Floats:
    return Floats([binade + _TO_ROUNDER for binade in binades])


def _nibbles(values: Sequence[Value]) -> Value:
    return sum((x << 4 * i for i, x in enumerate(values[1:], 1)), values[0])
