"""Reads FP4 keys into registers: as BF16, by shifts and masks and one multiplication, or as INT8, from a table.

A payload is 128 E2M1 codes `s ee m`, the even element in the low nibble. Each quarter of it has a scale of its own, the
E8M0 byte `b` that stands for `2 ** (b - 127)`.

A code is copied into a BF16 without arithmetic:

    bit    15    14 .. 9    8 7    6    5 .. 0
            s    000000     e e    m    000000

Read as BF16, that is the code's value times 2^-126: 0b0011, which is 1.5, gives 0x00C0.

Twice a code's value is an integer up to 12. If a key's four scales lie within three binades, each element is therefore
an integer up to 96 times half the least of them.
"""

import dataclasses
from collections.abc import Sequence

from jax import lax

from pallas_kernels.gpu import lanes, packed
from pallas_kernels.gpu.memory import Shared
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.scoring.format import SCALE_BYTES, Quarter, Unit

PAYLOAD_BYTES = 64

_SHRINK = 126
_BIAS, _MAX_EXPONENT = 127, 254
_MAX_FOLDED_SCALE = _MAX_EXPONENT - _SHRINK
"""Above this byte, the scale times 2^126 is not finite."""
_NAN_SCALE = 255

_BOTH_EXPONENTS = 1 << 7 | 1 << 23
"""Times a biased exponent, the pair that has that power of two in both halves."""
_BOTH_TOP_MANTISSA_BITS = _BOTH_EXPONENTS >> 1
_TWO_SIGNS = 0x88008800
_SIGN_AND_CODE = lanes.i32(0x81C081C0)

_DOUBLED_SIZES = 0x03020100, 0x0C080604
"""A byte for each code without its sign: 0, 1, 2, 3, 4, 6, 8, 12."""
_MOST_SPREAD = 3
_EVERY_SIGN, _EVERY_BYTE_128 = lanes.i32(0x88888888), lanes.i32(0x80808080)


@dataclasses.dataclass(frozen=True)
class Fp4:
    """A `scoring.format.IntegerFormat`."""

    payload_bytes: int = PAYLOAD_BYTES
    run_bytes: int = PAYLOAD_BYTES // 4
    order: tuple[int, ...] = 0, 4, 1, 5, 2, 6, 3, 7

    def read_scale(self, scales: Shared, key: int, quarter: Value) -> Value:
        return scales.load_byte(SCALE_BYTES * key + quarter)

    def widen(self, keys: Sequence[Quarter]) -> list[list[Value]]:
        shrunk = [[pair for word in key.payload for pair in _spread(word)] for key in keys]
        scales = [key.scale for key in keys]

        def in_one_step() -> tuple[list[list[Value]], list[Value]]:
            """One factor undoes the 2^-126 and applies the scale."""
            return shrunk, [(scale + _SHRINK) * _BOTH_EXPONENTS for scale in scales]

        def in_two_steps() -> tuple[list[list[Value]], list[Value]]:
            """That factor would overflow. Keys above 12 are rare after an RMSNorm, so a branch is cheaper for them."""
            undo = (_BIAS + _SHRINK) * _BOTH_EXPONENTS
            values = [[packed.multiply_pairs(pair, undo, pure=False) for pair in key] for key in shrunk]
            return values, list(map(_as_pair, scales))

        values, factors = lax.cond(lanes.largest(scales) > _MAX_FOLDED_SCALE, in_two_steps, in_one_step)
        return [[packed.multiply_pairs(x, factor) for x in key] for key, factor in zip(values, factors, strict=True)]

    def unit(self, scale: Value) -> Unit:
        least = lanes.across(lanes.WITHIN_QUADS, lanes.least, scale)
        return Unit(least - _BIAS - 1, fits=scale - least <= _MOST_SPREAD)

    def to_integers(self, key: Quarter, exponent: Value) -> list[Value]:
        """Codes are the selectors of `permute_bytes`. A sign bit asks for the sign of the table's byte, which is 0.

        So one look-up gives the sizes of the positive codes, and another, with the signs flipped, of the negative.
        """
        spread = (key.scale - _BIAS - 1 - exponent) & _MOST_SPREAD
        low, high = (lanes.i32(sizes) << spread for sizes in _DOUBLED_SIZES)
        integers: list[Value] = []
        for word in key.payload:
            both = word, word ^ _EVERY_SIGN
            for selectors in (both, map(lanes.high_half, both)):
                positive, negative = (lanes.permute_bytes(low, high, x) for x in selectors)
                # With 128 added no byte borrows from the next, and flipping its top bit takes that off again.
                integers.append((positive + _EVERY_BYTE_128 - negative) ^ _EVERY_BYTE_128)
        return integers


FP4 = Fp4()


def _spread(word: Value) -> list[Value]:
    """A word's eight codes as four BF16 pairs: codes 0 and 4, 1 and 5, 2 and 6, 3 and 7. Both halves work alike.

    Two codes, `a` and `B`, are moved together. The capitals are then in place, and the others once shifted by four:

        bit          15  14..12  11  10..9  8..6   5  4..2  1..0
        two_codes     S     .     s    .    EEM    .  eem    .
    """
    pairs: list[Value] = []
    for signs, magnitudes in ((word << 8, word << 2), (word, lanes.shift_right(word, 6))):
        two_codes = lanes.merge_bits(_TWO_SIGNS, signs, magnitudes)
        pairs += [(two_codes << 4) & _SIGN_AND_CODE, two_codes & _SIGN_AND_CODE]
    return pairs


def _as_pair(scale: Value) -> Value:
    """An E8M0 byte as a BF16 pair. Bytes 0 and 255 are 2^-127 and NaN: the top mantissa bit makes them so."""
    is_end = (scale == 0) | (scale == _NAN_SCALE)
    return scale * _BOTH_EXPONENTS + lanes.pick(is_end, _BOTH_TOP_MANTISSA_BITS, 0)
