"""Floats as the words that hold them: one float32, or a "pair" of 16-bit ones with the first in the low half.

    bit   31 ........ 16   15 ......... 0
          second           first

A BF16 is the high half of the float32 of the same value, so a pair widens by a shift and a mask.
"""

import functools
from collections.abc import Sequence

import ml_dtypes
import numpy as np

from pallas_kernels.gpu import lanes
from pallas_kernels.gpu.devices import traced_for
from pallas_kernels.gpu.machine import Machine
from pallas_kernels.gpu.ptx import Value, int_op

NEGATIVE_INFINITY = {"float32": 0xFF800000, "bfloat16": 0xFF80FF80, "float16": 0xFC00FC00}
"""As a word of each type."""
LOW_HALF, HIGH_HALF = 0xFFFF, ~0xFFFF
QUIET_NAN = np.int16(0x7FFF)
"""The one NaN that the GPU makes, in either 16-bit type."""

_BF16_EXPONENT, _BF16_MANTISSA = 0x7F80, 0x7F
_NEGATIVE_ZEROS = 0x80008000


def halves(pair: Value) -> list[Value]:
    """Each member of a pair in the high half of a word of its own, first and then second."""
    return [pair << 16, pair & HIGH_HALF]


def pair_from(pairs: Sequence[Value], first: int, second: int) -> Value:
    """Any two of their members."""
    selector = (0x10, 0x32)[first % 2] | (0x54, 0x76)[second % 2] << 8
    return lanes.permute_bytes(pairs[first // 2], pairs[second // 2], selector)


@functools.cache
def _bfloat16_values() -> np.ndarray:
    """The float64 of every bit pattern. Subnormals are built by hand, as XLA's threads flush them."""
    bits = np.arange(2**16, dtype=np.uint16).view(np.int16)
    subnormal = np.copysign((bits & _BF16_MANTISSA) * 2.0**-133, bits)
    return np.where(bits & _BF16_EXPONENT, bits.view(ml_dtypes.bfloat16).astype(np.float64), subnormal)


def unpack_pair(pair: np.ndarray) -> np.ndarray:
    """For twins: a BF16 pair as float64 `[..., 2]`."""
    return _bfloat16_values().take(np.ascontiguousarray(pair)[..., None].view(np.uint16))


def pack_pair(values: np.ndarray) -> np.ndarray:
    """For twins: the inverse of `unpack_pair`, rounding to nearest even."""
    bits = values.astype(np.float32).astype(ml_dtypes.bfloat16).view(np.int16)
    return np.ascontiguousarray(np.where(np.isnan(values), QUIET_NAN, bits)).view(np.int32)[..., 0]


def multiply_pairs(a: Value, b: Value, *, pure: bool = True) -> Value:
    """The BF16 products, rounded to nearest even. Subnormals are kept."""
    asm = "mul.rn.bf16x2 $out, $a, $b;"
    if traced_for.get() < (9, 0):  # There is only a fused form. Adding -0 changes no product.
        asm = f".reg .b32 zeros; mov.b32 zeros, {_NEGATIVE_ZEROS:#x}; fma.rn.bf16x2 $out, $a, $b, zeros;"
    return int_op(asm, a=a, b=b, twin=lambda _, a, b: pack_pair(unpack_pair(a) * unpack_pair(b)), pure=pure)


def round_to_pair(first: Value, second: Value, *, relu: bool = False) -> Value:
    """Two float32 values, or their bits, as a BF16 pair; with `relu`, negatives become zero and NaN stays NaN."""

    def twin(_: Machine, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        values = np.stack([first, second], -1).view(np.float32)
        return pack_pair(np.where(values <= 0, 0, values) if relu else values)

    return int_op(f"cvt.rn{'.relu' * relu}.bf16x2.f32 $out, $second, $first;", first=first, second=second, twin=twin)


def greater_float(a: Value, b: Value, dtype: np.dtype, *, nan_wins: bool = False) -> Value:
    """The maximum of two float32 words, or of each half of two pairs. +0 beats -0, and a number beats NaN.

    If `nan_wins`, any NaN gives the one whose bits are the largest integer.
    """
    kind = {"float32": "f32", "bfloat16": "bf16x2", "float16": "f16x2"}[dtype.name]

    def twin(_: Machine, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        floats = [np.ascontiguousarray(x).view(dtype) for x in (a, b)]
        bits = [x.view(f"i{dtype.itemsize}") for x in floats]
        most, (a_is_nan, b_is_nan) = np.iinfo(bits[0].dtype).max, map(np.isnan, floats)
        order = [np.where(x < 0, ~(x & most), x) for x in bits]  # Floats would flush subnormals.
        greater = np.where(a_is_nan | ~b_is_nan & (order[1] > order[0]), bits[1], bits[0])
        return np.where((a_is_nan | b_is_nan) & nan_wins, most, greater).view(np.int32)

    return int_op(f"max{'.NaN' * nan_wins}.{kind} $out, $a, $b;", a=a, b=b, twin=twin)


def replace_nan(word: Value, dtype: np.dtype) -> Value:
    """A float32 word or a pair, with -inf in place of NaN."""
    return greater_float(word, NEGATIVE_INFINITY[dtype.name], dtype)
