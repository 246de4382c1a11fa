"""Conversions to and from FP8. Before sm89 no instruction does them."""

import itertools
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from pallas_kernels.gpu import lanes, packed
from pallas_kernels.gpu.devices import traced_for
from pallas_kernels.gpu.floats import Floats, bits_of
from pallas_kernels.gpu.machine import Machine
from pallas_kernels.gpu.ptx import Value, int_op, ptx

type _Arrays = Sequence[np.ndarray]

# An E5M2 value is the high byte of a float16, so it widens by moving there. E4M3 has one exponent bit fewer:
#
#     in the high byte    s e e e e m m m 0 ...
#     shifted by one      s 0 e e e e m m m 0 ...      as a float16, the value times 2^-8
#
# NaN is the one code with all seven bits set, so adding 1 to them carries into the free bit for it alone.
_TO_HIGH_BYTES = 0x1404, 0x3424
"""Selectors that move a word's first or second two bytes there. Nibble 4 names a byte of zero."""
_SIGNS, _SHIFTED_BITS, _LOWEST_BITS, _FREE_BITS = (0x10001 * x for x in (0x8000, 0x3F80, 0x0080, 0x4000))
_TIMES_256 = 0x5C005C00


def _e4m3_from_high_bytes(pair: str) -> str:
    return (
        f"shr.u32 first, {pair}, 1; and.b32 first, first, {_SHIFTED_BITS};"
        f"add.u32 second, first, {_LOWEST_BITS}; and.b32 second, second, {_FREE_BITS}; or.b32 first, first, second;"
        f"and.b32 {pair}, {pair}, {_SIGNS}; or.b32 {pair}, {pair}, first;"
        f"mov.b32 second, {_TIMES_256}; mul.rn.f16x2 {pair}, {pair}, second;"
    )


def widen_to_pairs(words: list[Value], source: np.dtype, target: np.dtype) -> list[Value]:
    """FP8 values as pairs of a 16-bit type, exactly. Words of that type already are returned as they are."""
    if source == target:
        return words
    count, is_e4m3 = 2 * len(words), source.name == "float8_e4m3fn"
    asm = f".reg .b32 first, second, pair<{count}>; .reg .b16 half<2>;"
    for i in range(count):
        word, pair = f"$words[{i // 2}]", f"pair{i}"
        if is_e4m3 and traced_for.get() >= (8, 9):
            asm += f"mov.b32 {{half0, half1}}, {word}; cvt.rn.f16x2.e4m3x2 {pair}, half{i % 2};"
        else:
            asm += f"prmt.b32 {pair}, {word}, 0, {_TO_HIGH_BYTES[i % 2]};" + _e4m3_from_high_bytes(pair) * is_e4m3
        if target.name == "bfloat16":  # By way of float32, whose high half holds so few bits exactly.
            asm += f"mov.b32 {{half0, half1}}, {pair}; cvt.f32.f16 first, half0; cvt.f32.f16 second, half1;"
            asm += f"prmt.b32 {pair}, first, second, {lanes.HIGH_HALVES};"
    asm += "".join(f"mov.b32 $out[{i}], pair{i};" for i in range(count))

    def twin(_: Machine, words: _Arrays) -> _Arrays:
        values = np.stack(words, 1).view(source).astype(np.float32).astype(target)
        return list(np.where(np.isnan(values), packed.QUIET_NAN, values.view(np.int16)).view(np.int32).T)

    return ptx(asm, words=words, outs=[jnp.int32] * count, twin=twin, pure=True)


# Without an instruction for it, a size is rounded to E4M3 by adding 2^20 times its binade, or times 2^-6 if that is
# more. The sum's last place is then one step of the grid, so its low bits count the steps, and each binade adds eight.
E4M3_MAX = 448.0
_LEAST_BINADE, _EXPONENT, _E4M3_NAN = bits_of(2.0**-6), 0x7F800000, 0x7F
_TO_CODE = 23 - 3


def _e4m3_by_hand(x: str, code: str) -> str:
    return (
        f"abs.f32 size, {x}; setp.nan.f32 is_nan, size, size; min.f32 size, size, {E4M3_MAX};"
        f"and.b32 binade, size, {_EXPONENT}; max.s32 binade, binade, {_LEAST_BINADE};"
        f"add.s32 {code}, binade, {_TO_CODE << 23}; add.rn.f32 size, size, {code}; sub.s32 size, size, {code};"
        f"sub.s32 binade, binade, {_LEAST_BINADE}; shr.u32 binade, binade, {_TO_CODE}; add.s32 size, size, binade;"
        f"shr.u32 {code}, {x}, 24; and.b32 {code}, {code}, 128; or.b32 {code}, {code}, size;"
        f"selp.b32 {code}, {_E4M3_NAN}, {code}, is_nan;"
    )


def to_e4m3(x: Floats) -> list[Value]:
    """Words of four, rounded to nearest even. Sizes are cut to 448, and NaN stays NaN."""
    if traced_for.get() >= (8, 9):
        asm = ".reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, $x[1], $x[0];"
        asm += "cvt.rn.satfinite.e4m3x2.f32 high, $x[3], $x[2]; mov.b32 $out, {low, high};"
    else:
        asm = ".reg .b32 size, binade, code, word; .reg .pred is_nan; mov.b32 word, 0;"
        asm += "".join(_e4m3_by_hand(f"$x[{i}]", "code") + f"bfi.b32 word, code, word, {8 * i}, 8;" for i in range(4))
        asm += "mov.b32 $out, word;"

    def twin(_: Machine, x: _Arrays) -> np.ndarray:
        values = np.stack(x, -1).view(np.float32)
        codes = values.clip(-E4M3_MAX, E4M3_MAX).astype(jnp.float8_e4m3fn).view(np.uint8)
        return np.where(np.isnan(values), np.uint8(_E4M3_NAN), codes).view(np.int32)[:, 0]

    return [int_op(asm, x=four, twin=twin) for four in itertools.batched(x.words, 4)]
