"""Float32 arithmetic on runs of registers.

Each instruction names its rounding, so no compiler fuses or reorders it: the same calls give the same bits in every
kernel. Values are held as their int32 bits, the way loads and shuffles deliver them.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from pallas_kernels.gpu import lanes, packed
from pallas_kernels.gpu.devices import traced_for
from pallas_kernels.gpu.machine import Machine
from pallas_kernels.gpu.ptx import Value, int_op, ptx
from pallas_kernels.gpu.pytree import pytree

type Operand = Floats | float
"""A constant, or a run of one, stands for a run of any length."""


@pytree
class Floats:
    words: list[Value]

    @classmethod
    def full(cls, count: int, value: float) -> "Floats":
        return cls([int(np.float32(value).view(np.int32))] * count)

    @classmethod
    def join(cls, runs: Iterable["Floats"]) -> "Floats":
        return cls([word for run in runs for word in run.words])

    @classmethod
    def unpack(cls, pairs: Sequence[Value]) -> "Floats":
        """Widens BF16 pairs."""
        return cls([half for pair in pairs for half in (pair << 16, pair & -65536)])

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

    def shuffle_xor(self, distance: int) -> "Floats":
        return Floats([lanes.shuffle_xor(word, distance) for word in self.words])


def _apply(instruction: str, function: Callable[..., Any], *operands: Operand) -> Floats:
    """One statement for the whole run, which keeps tracing quick. `function` is the twin, in float64."""
    runs = [x if isinstance(x, Floats) else Floats.full(1, x) for x in operands]
    count, starts = max(map(len, runs)), np.cumsum([0, *map(len, runs)]).tolist()
    sources = [[start + i % len(run) for start, run in zip(starts, runs, strict=False)] for i in range(count)]
    steps = [f"{instruction} t{i}, {', '.join(f'${count + j}' for j in source)};" for i, source in enumerate(sources)]
    asm = f"{{.reg .b32 t<{count}>; {''.join(steps)}{''.join(f'mov.b32 ${i}, t{i};' for i in range(count))}}}"

    def twin(_: Machine, *words: Any) -> Any:
        values = np.stack(words).view(np.float32).astype(np.float64)
        return list(function(*(values[list(rows)] for rows in zip(*sources, strict=True))).astype("f4").view("i4"))

    return Floats(ptx(asm, *Floats.join(runs).words, outs=[jnp.int32] * count, twin=twin, pure=True))


def pick(condition: Value, a: Floats, b: Floats) -> Floats:
    return Floats([lanes.pick(condition, x, y) for x, y in zip(a.words, b.words, strict=True)])


def fma(a: Floats, b: Operand, c: Operand) -> Floats:
    return _apply("fma.rn.f32", lambda a, b, c: a * b + c, a, b, c)


def maximum(a: Floats, b: Operand) -> Floats:
    """A number beats NaN."""
    return _apply("max.f32", np.fmax, a, b)


def minimum(a: Floats, b: Operand) -> Floats:
    return _apply("min.f32", np.fmin, a, b)


def saturate(x: Floats, limit: float) -> Floats:
    """Cuts to `[0, limit]`; NaN becomes 0."""
    return minimum(maximum(x, 0.0), limit)


def add_upward(a: Floats, b: Floats) -> Floats:
    """The sum, rounded toward +inf."""

    def twin(a: Any, b: Any) -> Any:
        nearest = (a + b).astype(np.float32)
        return np.where(nearest - b < a, np.nextafter(nearest, np.float32(np.inf)), nearest)

    return _apply("add.rp.f32", twin, a, b)


def widen(words: list[Value], dtype: np.dtype) -> Floats:
    """Words of float32, or pairs of a 16-bit type."""
    if dtype.name != "float16":
        return Floats(words) if dtype.name == "float32" else Floats.unpack(words)

    def twin(_: Machine, pair: Any) -> Any:
        return list(pair[:, None].view(np.float16).astype(np.float32).view(np.int32).T)

    asm = "{.reg .b16 a, b; mov.b32 {a, b}, $2; cvt.f32.f16 $0, a; cvt.f32.f16 $1, b;}"
    return Floats([x for pair in words for x in ptx(asm, pair, outs=[jnp.int32] * 2, twin=twin, pure=True)])


def narrow(x: Floats, dtype: np.dtype) -> list[Value]:
    """The inverse of `widen`, rounding to nearest even."""
    if dtype.name != "float16":
        return x.words if dtype.name == "float32" else x.pack()

    def twin(_: Machine, first: Any, second: Any) -> Any:
        halves = np.stack([first, second], -1).view(np.float32).astype(np.float16)
        return np.where(np.isnan(halves), np.int16(0x7FFF), halves.view(np.int16)).view(np.int32)[:, 0]

    pairs = zip(x.words[::2], x.words[1::2], strict=True)
    return [int_op("cvt.rn.f16x2.f32 $0, $2, $1;", *pair, twin=twin) for pair in pairs]


def convert(words: list[Value], source: np.dtype, target: np.dtype) -> list[Value]:
    return words if source == target else narrow(widen(words, source), target)


# Shifts the exponent into place and multiplies by 2^8. Only NaN's bits carry into the top one of the exponent.
_E4M3_FROM_HIGH_BYTES = (
    "shr.u32 a, {t}, 1; and.b32 a, a, 0x3F803F80; add.u32 b, a, 0x00800080; and.b32 b, b, 0x40004000; or.b32 a, a, b;"
    "and.b32 {t}, {t}, 0x80008000; or.b32 {t}, {t}, a; mov.b32 b, 0x5C005C00; mul.rn.f16x2 {t}, {t}, b;"
)


def widen_to_pairs(words: list[Value], source: np.dtype, target: np.dtype) -> list[Value]:
    """FP8 values as pairs of a 16-bit type, exactly. Words of that type already are returned as they are."""
    if source == target:
        return words
    count, steps = 2 * len(words), []
    for i in range(count):
        word = f"${count + i // 2}"
        if source.name == "float8_e4m3fn" and traced_for.get() >= (8, 9):
            steps.append(f"mov.b32 {{p0, p1}}, {word}; cvt.rn.f16x2.e4m3x2 t{i}, p{i % 2};")
        else:  # E5M2 is the high byte of a float16.
            steps.append(f"prmt.b32 t{i}, {word}, 0, {0x3424 if i % 2 else 0x1404};")
            steps += [_E4M3_FROM_HIGH_BYTES.format(t=f"t{i}")] * (source.name == "float8_e4m3fn")
        if target.name == "bfloat16":
            steps.append(
                f"mov.b32 {{p0, p1}}, t{i}; cvt.f32.f16 a, p0; cvt.f32.f16 b, p1; prmt.b32 t{i}, a, b, 0x7632;"
            )
    moves = "".join(f"mov.b32 ${i}, t{i};" for i in range(count))

    def twin(_: Machine, *words: Any) -> Any:
        values = np.stack(words, 1).view(source).astype(np.float32).astype(target)
        return list(np.where(np.isnan(values), np.int16(0x7FFF), values.view(np.int16)).view(np.int32).T)

    asm = f"{{.reg .b32 a, b, t<{count}>; .reg .b16 p<2>; {''.join(steps)}{moves}}}"
    return ptx(asm, *words, outs=[jnp.int32] * count, twin=twin, pure=True)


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
