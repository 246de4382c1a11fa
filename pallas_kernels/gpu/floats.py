"""Float32 arithmetic on runs of registers.

Each instruction names its rounding, so no compiler fuses or reorders it: the same calls give the same bits in every
kernel. Values are held as their int32 bits, the way loads and shuffles deliver them.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence

import jax.numpy as jnp
import numpy as np

from pallas_kernels.gpu import lanes, packed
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

    def across(self, distances: Iterable[int], combine: Callable[["Floats", "Floats"], "Floats"]) -> "Floats":
        """As `lanes.across`."""
        return functools.reduce(lambda x, distance: combine(x, x.shuffle_xor(distance)), distances, self)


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
    return x.across(reversed(lanes.among(count)), operator.add)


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
