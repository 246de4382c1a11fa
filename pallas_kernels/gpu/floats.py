"""Float32 arithmetic on runs of registers.

Each instruction names its rounding, so no compiler fuses or reorders it: the same calls give the same bits in every
kernel. Values are held as their int32 bits, the way loads and shuffles deliver them.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence

import jax.numpy as jnp
import numpy as np

from pallas_kernels.gpu import lanes, packed
from pallas_kernels.gpu.devices import traced_for
from pallas_kernels.gpu.machine import Machine
from pallas_kernels.gpu.ptx import Value, int_op, ptx
from pallas_kernels.gpu.pytree import pytree

type Operand = Floats | float
"""A constant, or a run of one, stands for a run of any length."""

type _Arrays = Sequence[np.ndarray]


def bits_of(value: float) -> int:
    """Of the nearest float32."""
    return int(np.float32(value).view(np.int32))


@pytree
class Floats:
    words: list[Value]

    @classmethod
    def full(cls, count: int, value: float) -> "Floats":
        return cls([bits_of(value)] * count)

    @classmethod
    def join(cls, runs: Iterable["Floats"]) -> "Floats":
        return cls([word for run in runs for word in run.words])

    @classmethod
    def unpack(cls, pairs: Sequence[Value]) -> "Floats":
        """Widens BF16 pairs."""
        return cls([half for pair in pairs for half in packed.halves(pair)])

    def pack(self) -> list[Value]:
        """Rounds to BF16 pairs."""
        return list(map(packed.round_to_pair, self.words[::2], self.words[1::2]))

    def __len__(self) -> int:
        return len(self.words)

    def __getitem__(self, index: int | slice) -> "Floats":
        return Floats(self.words[index] if isinstance(index, slice) else [self.words[index]])

    def __add__(self, other: Operand) -> "Floats":
        return _apply("add.rn.f32", np.add, self, other)

    def __sub__(self, other: Operand) -> "Floats":
        return _apply("sub.rn.f32", np.subtract, self, other)

    def __mul__(self, other: Operand) -> "Floats":
        return _apply("mul.rn.f32", np.multiply, self, other)

    def __truediv__(self, other: Operand) -> "Floats":
        return _apply("div.rn.f32", np.divide, self, other)

    def shuffle_xor(self, distance: int) -> "Floats":
        return Floats([lanes.shuffle_xor(word, distance) for word in self.words])


def _apply(instruction: str, function: Callable[..., np.ndarray], *operands: Operand) -> Floats:
    """One statement for the whole run, which keeps tracing quick. `function` is the twin, in float64."""
    given = (x if isinstance(x, Floats) else Floats.full(1, x) for x in operands)
    runs = {name: x.words for name, x in zip("abc", given, strict=False)}
    count = max(map(len, runs.values()))
    asm = f".reg .b32 result<{count}>;"
    for i in range(count):
        asm += f"{instruction} result{i}, {', '.join(f'${name}[{i % len(run)}]' for name, run in runs.items())};"
    asm += "".join(f"mov.b32 $out[{i}], result{i};" for i in range(count))

    def twin(_: Machine, **runs: _Arrays) -> _Arrays:
        values = (np.array(run).view(np.float32).astype(np.float64) for run in runs.values())
        return list(function(*values).astype(np.float32).view(np.int32))

    return Floats(ptx(asm, outs=[jnp.int32] * count, twin=twin, pure=True, **runs))


def pick(condition: Value, a: Floats, b: Floats) -> Floats:
    return Floats([lanes.pick(condition, x, y) for x, y in zip(a.words, b.words, strict=True)])


def fma(a: Floats, b: Operand, c: Operand) -> Floats:
    return _apply("fma.rn.f32", lambda a, b, c: a * b + c, a, b, c)


def maximum(a: Floats, b: Operand) -> Floats:
    """A number beats NaN."""
    return _apply("max.f32", np.fmax, a, b)


def minimum(a: Floats, b: Operand) -> Floats:
    return _apply("min.f32", np.fmin, a, b)


def rectify(x: Floats) -> Floats:
    """`max(x, 0)`, and NaN stays NaN."""
    return _apply("max.NaN.f32", np.maximum, x, 0.0)


def saturate(x: Floats, limit: float) -> Floats:
    """Cuts to `[0, limit]`; NaN becomes 0."""
    return minimum(maximum(x, 0.0), limit)


INTEGER_UNIT = -149
"""The bits of an integer `n` from 0 to 2^23 are the float32 `n * 2 ** INTEGER_UNIT`, a subnormal."""


def rectify_integers(integers: Sequence[Value], factor: Value) -> Floats:
    """`max(n, 0) * 2 ** INTEGER_UNIT * factor`, which must not exceed 1, for integers of up to 23 bits and a sign.

    Read as a float, a negative one is NaN, which a saturating product turns into zero. So one instruction converts,
    scales and rectifies.
    """
    asm = f".reg .b32 result<{len(integers)}>;"
    asm += "".join(f"mul.rn.sat.f32 result{i}, $integers[{i}], $factor;" for i in range(len(integers)))
    asm += "".join(f"mov.b32 $out[{i}], result{i};" for i in range(len(integers)))

    def twin(_: Machine, integers: _Arrays, factor: np.ndarray) -> _Arrays:
        exact = np.array(integers) * 2.0**INTEGER_UNIT * factor.view(np.float32)
        return list(np.where(exact > 0, np.minimum(exact, 1), 0).astype(np.float32).view(np.int32))

    return Floats(ptx(asm, integers=integers, factor=factor, outs=[jnp.int32] * len(integers), twin=twin, pure=True))


def add_upward(a: Floats, b: Floats) -> Floats:
    """The sum, rounded toward +inf."""

    def twin(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        nearest = (a + b).astype(np.float32)
        return np.where(nearest - b < a, np.nextafter(nearest, np.float32(np.inf)), nearest)

    return _apply("add.rp.f32", twin, a, b)


def widen(words: list[Value], dtype: np.dtype) -> Floats:
    """Words of float32, or pairs of a 16-bit type."""
    if dtype.name != "float16":
        return Floats(words) if dtype.name == "float32" else Floats.unpack(words)

    def twin(_: Machine, pair: np.ndarray) -> _Arrays:
        return list(pair[:, None].view(np.float16).astype(np.float32).view(np.int32).T)

    asm = ".reg .b16 low, high; mov.b32 {low, high}, $pair; cvt.f32.f16 $out[0], low; cvt.f32.f16 $out[1], high;"
    return Floats([x for pair in words for x in ptx(asm, pair=pair, outs=[jnp.int32] * 2, twin=twin, pure=True)])


def narrow(x: Floats, dtype: np.dtype) -> list[Value]:
    """The inverse of `widen`, rounding to nearest even."""
    if dtype.name != "float16":
        return x.words if dtype.name == "float32" else x.pack()

    def twin(_: Machine, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        halves = np.stack([first, second], -1).view(np.float32).astype(np.float16)
        return np.where(np.isnan(halves), packed.QUIET_NAN, halves.view(np.int16)).view(np.int32)[:, 0]

    asm, pairs = "cvt.rn.f16x2.f32 $out, $second, $first;", zip(x.words[::2], x.words[1::2], strict=True)
    return [int_op(asm, first=first, second=second, twin=twin) for first, second in pairs]


def convert(words: list[Value], source: np.dtype, target: np.dtype) -> list[Value]:
    return words if source == target else narrow(widen(words, source), target)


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


def dots(rows: Sequence[Floats], others: Sequence[Floats], chains: int = 1) -> Floats:
    """Each row's product with its other. Element `i` is added in turn to chain `i % chains`, then the chains are."""

    def column(runs: Sequence[Floats], i: int) -> Floats:
        return Floats.join(run[i + chain] for chain in range(chains) for run in runs)

    sums = column(rows, 0) * column(others, 0)
    for i in range(chains, len(rows[0]), chains):
        sums = fma(column(rows, i), column(others, i), sums)
    first, *rest = (sums[i : i + len(rows)] for i in range(0, len(sums), len(rows)))
    return sum(rest, first)


def sum_lanes(x: Floats, count: int) -> Floats:
    """The sums over each `count` neighbouring lanes, with the same bits in all of them."""
    for step in reversed(range(count.bit_length() - 1)):
        x += x.shuffle_xor(1 << step)
    return x


# ---- The special-function unit, good to 2 units in the last place. It flushes subnormals.


def exp2(x: Floats) -> Floats:
    return _apply("ex2.approx.ftz.f32", np.exp2, x)


def exp(x: Floats, *, negated: bool = False) -> Floats:
    return exp2(x * (math.log2(math.e) * (-1 if negated else 1)))


def log2(x: Floats) -> Floats:
    """Near 1 the error is 2^-22 absolute."""
    return _apply("lg2.approx.ftz.f32", np.log2, x)


def reciprocal(x: Floats) -> Floats:
    return _apply("rcp.approx.ftz.f32", np.reciprocal, x)


def reciprocal_root(x: Floats) -> Floats:
    return _apply("rsqrt.approx.ftz.f32", lambda x: x**-0.5, x)


def sigmoid(x: Floats) -> Floats:
    return reciprocal(exp(x, negated=True) + 1.0)


def softplus(x: Floats) -> Floats:
    """`max(x, 0) + 2 atanh(s)` with `s = e / (e + 2)` and `e = exp(-|x|)`. A logarithm would lose small results."""
    e = exp(_apply("abs.f32", np.abs, x), negated=True)
    s = e * reciprocal(e + 2.0)
    square, series = s * s, Floats.full(1, 2 / 13)
    for odd in range(11, 0, -2):  # As s is at most 1/3, the terms left out are under 2^-26 of the sum.
        series = fma(square, series, 2 / odd)
    return fma(s, series, maximum(x, 0.0))
