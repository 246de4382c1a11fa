"""Turns a row's FP8 into BF16. A lane's 16 codes become two chunks of eight channels, in two turns:

    lane            0  1  2  3    4  5  6  7
    piece           first         second
    chunk, turn 0   0  2  4  6    1  3  5  7
    chunk, turn 1   1  3  5  7    0  2  4  6

So no two of a row's lanes meet in a bank as they store. Odd rows exchange the turns, which does the same for the loads.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from pallas_kernels.attention.rows import LANES, Operand, Part, Row
from pallas_kernels.gpu import eight_bit, floats, lanes
from pallas_kernels.gpu.floats import Floats
from pallas_kernels.gpu.memory import Shared
from pallas_kernels.gpu.ptx import Value

_BF16, _F16, _E4M3 = map(np.dtype, (jnp.bfloat16, jnp.float16, jnp.float8_e4m3fn))
_FLOAT_EXPONENT = 23
_TURNS = 0, 1


class Widener(NamedTuple):
    thread: Value

    @property
    def _second(self) -> Value:
        return self.thread >> 2 & 1

    def _half(self, turn: int) -> Value:
        return self._second ^ (self.thread >> 3 & 1) ^ turn

    def parts(self, row: Row) -> list[Part]:
        return row.parts(self.thread & 7, is_fp8=True)

    def chunk(self, target: Operand, number: Value, part: Part, turn: int = 0) -> Shared:
        """For a part that the lane does not want, its chunk of the one before."""
        piece = self._second if part.is_wanted is True else self._second - lanes.pick(part.is_wanted, 0, 2)
        return target.chunk(number, piece, 2 * (self.thread & 3) + self._half(turn)) + Operand.words(8, part.piece)

    def load_scale(self, row: Row) -> Value:
        """Each lane loads that of the piece with its number."""
        if not row.scales:
            return lanes.ZERO
        (start, are_exponents), lane = row.scales, self.thread & 7
        place, size = (start.advance(lane), 1) if are_exponents else (start.advance(lane >> 1, 4), 4)
        return place.load(size, where=row.exists, other=0)[0]

    def load_codes(self, places: list[Shared]) -> list[list[list[Value]]]:
        """By part and turn."""
        return [[place.load(2 * self._half(turn), 2) for turn in _TURNS] for place in places]

    def store(self, target: Operand, number: Value, row: Row, codes: list[list[list[Value]]], scale: Value) -> None:
        parts, first = self.parts(row), (self.thread & -LANES) + self._second
        if row.scales:
            scale <<= _FLOAT_EXPONENT * row.scales.are_exponents
        factors = [Floats([lanes.shuffle(scale, first + part.piece)]) if row.scales else None for part in parts]
        for part, by_turn, factor in zip(parts, codes, factors, strict=True):
            for turn, words in enumerate(by_turn):
                if factor:
                    pairs = (floats.widen(eight_bit.widen_to_pairs(words, _E4M3, _F16), _F16) * factor).pack()
                else:
                    pairs = eight_bit.widen_to_pairs(words, _E4M3, _BF16)
                self.chunk(target, number, part, turn).store(0, *pairs, where=part.is_wanted)
