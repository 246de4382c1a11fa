"""Floats as the words that hold them: one float32, or a "pair" of 16-bit ones with the first in the low half."""

import functools
from typing import Any

import ml_dtypes
import numpy as np

from pallas_kernels.gpu.devices import traced_for
from pallas_kernels.gpu.machine import Machine
from pallas_kernels.gpu.ptx import Value, int_op

NEGATIVE_INFINITY = {"float32": 0xFF800000, "bfloat16": 0xFF80FF80, "float16": 0xFC00FC00}
"""As a word of each type."""


@functools.cache
def _bfloat16_values() -> np.ndarray:
    """The float64 of every bit pattern. Subnormals are built by hand, as XLA's threads flush them."""
    bits = np.arange(2**16, dtype=np.uint16).view(np.int16)
    subnormal = np.copysign((bits & 0x7F) * 2.0**-133, bits)
    return np.where(bits & 0x7F80, bits.view(ml_dtypes.bfloat16).astype(np.float64), subnormal)


def unpack_pair(pair: Any) -> np.ndarray:
    """For twins: a BF16 pair as float64 `[..., 2]`."""
    return _bfloat16_values().take(np.ascontiguousarray(pair)[..., None].view(np.uint16))


def pack_pair(values: np.ndarray) -> np.ndarray:
    """For twins: the inverse of `unpack_pair`, rounding to nearest even. The GPU has a single NaN."""
    bits = values.astype(np.float32).astype(ml_dtypes.bfloat16).view(np.int16)
    return np.ascontiguousarray(np.where(np.isnan(values), np.int16(0x7FFF), bits)).view(np.int32)[..., 0]


def multiply_pairs(a: Value, b: Value, *, pure: bool = True) -> Value:
    """The BF16 products, rounded to nearest even. Subnormals are kept."""
    asm = "mul.rn.bf16x2 $0, $1, $2;"
    if traced_for.get() < (9, 0):  # Adding -0 changes no product.
        asm = "{.reg .b32 zero; mov.b32 zero, 0x80008000; fma.rn.bf16x2 $0, $1, $2, zero;}"
    return int_op(asm, a, b, twin=lambda _, a, b: pack_pair(unpack_pair(a) * unpack_pair(b)), pure=pure)


def round_to_pair(first: Value, second: Value, *, relu: bool = False) -> Value:
    """Two float32 values, or their bits, as a BF16 pair; with `relu`, negatives become zero and NaN stays NaN."""

    def twin(_: Machine, first: Any, second: Any) -> Any:
        values = np.stack([first, second], -1).view(np.float32)
        return pack_pair(np.where(values <= 0, 0, values) if relu else values)

    return int_op(f"cvt.rn{'.relu' * relu}.bf16x2.f32 $0, $2, $1;", first, second, twin=twin)


def greater_float(a: Value, b: Value, dtype: np.dtype) -> Value:
    """The maximum of two float32 words, or of each half of two pairs. A number beats NaN."""
    kind = {"float32": "f32", "bfloat16": "bf16x2", "float16": "f16x2"}[dtype.name]

    def twin(_: Machine, *words: Any) -> Any:
        floats = [np.ascontiguousarray(x).view(dtype) for x in words]
        bits = [x.view(f"i{dtype.itemsize}") for x in floats]
        keys = [np.where(x < 0, ~(x & np.iinfo(x.dtype).max), x) for x in bits]  # Floats would flush subnormals.
        return np.where(np.isnan(floats[0]) | ~np.isnan(floats[1]) & (keys[1] > keys[0]), *bits[::-1]).view(np.int32)

    return int_op(f"max.{kind} $0, $1, $2;", a, b, twin=twin)


def replace_nan(word: Value, dtype: np.dtype) -> Value:
    """A float32 word or a pair, with -inf in place of NaN."""
    return greater_float(word, NEGATIVE_INFINITY[dtype.name], dtype)
