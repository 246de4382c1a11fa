"""Products in INT8, at twice the rate of BF16, wherever they have the same bits.

Suppose that a key is integers of 8 bits times `2 ** a`, and a head of the query likewise times `2 ** b`. Their product
is an integer `n` of at most 21 bits times `2 ** (a + b)`, so the BF16 tensor cores' float32 sum is exact, and equals
the INT8 ones'. Powers of two commute with rounding, and can be applied wherever that is free:

    score's term = bf16( bf16(relu(n) * 2 ** (a - 53))  *  weight * 2 ** (b + 53) )
                         one instruction, with the         once for each row
                         conversion of n

Exponents are limited so that no factor above leaves the normal range. Anything else is multiplied in BF16.
"""

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from pallas_kernels.gpu import floats, lanes, packed
from pallas_kernels.gpu.floats import Floats
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.scoring.format import Unit

_LEAST_UNIT, _MOST_UNIT = -32, 31
"""Of `a` and of `b`."""
_BIAS, _MANTISSA_BITS, _BF16_MANTISSA_BITS = 127, 23, 7
_KEY_LIFT = _BIAS - _MOST_UNIT
"""The largest unit gets the largest factor that a float32 holds."""
_WEIGHT_LIFT = -(floats.INTEGER_UNIT + _KEY_LIFT)
_HEAD_BITS = 7
"""Of an INT8, without its sign."""

_ROUNDER = 1.5 * 2**23
"""Adding it rounds a small float to an integer, which the sum has in its low byte."""
_BOTH_MAGNITUDES, _BF16_EXPONENT = 0x7FFF7FFF, 0x7F80
_LOW_BYTES = 0x40
"""The selector for the lowest byte of each of two words."""


class Head(NamedTuple):
    """A lane's quarter of one head of a query."""

    words: list[Value]
    """Of four INT8 each."""
    weight: Value
    """BF16, in the low half."""
    is_exact: Value


def _power_of_two(exponent: Value, mantissa_bits: int = _MANTISSA_BITS) -> Value:
    return (exponent + _BIAS) << mantissa_bits


def key_is_exact(unit: Unit) -> Value:
    return unit.fits & lanes.below(unit.exponent - _LEAST_UNIT, _MOST_UNIT + 1 - _LEAST_UNIT)


def rectify(products: Sequence[Value], exponent: Value) -> list[Value]:
    """One key's int32 products as the BF16 pairs that `Head.weight` suits."""
    return floats.rectify_integers(products, _power_of_two(exponent + _KEY_LIFT)).pack()


def convert_head(pairs: Sequence[Value], order: Sequence[int], weight: Value) -> Head:
    """From BF16 pairs that have every eight elements in this `order`. A quad of lanes has the head."""
    # The unit is the least one under which the head's largest element fits.
    greater = functools.partial(packed.greater_float, dtype=np.dtype(jnp.bfloat16))
    largest = lanes.largest(packed.halves(functools.reduce(greater, [pair & _BOTH_MAGNITUDES for pair in pairs])))
    largest = lanes.across(lanes.WITHIN_QUADS, lanes.greatest, largest)
    wanted = (largest >> _MANTISSA_BITS) - _BIAS - (_HEAD_BITS - 1)
    unit = lanes.clamp(wanted, _LEAST_UNIT, _MOST_UNIT)

    given = Floats.unpack(pairs).words
    elements = Floats([given[first + order.index(i)] for first in range(0, len(given), 8) for i in range(8)])
    rounded = floats.fma(elements, Floats([_power_of_two(-unit)]), _ROUNDER)
    errors = floats.fma(rounded - _ROUNDER, Floats([_power_of_two(unit) | lanes.INT_MIN]), elements)
    is_whole = functools.reduce(operator.or_, errors.words) & lanes.INT_MAX == 0

    lifted = packed.multiply_pairs(weight, _power_of_two(unit + _WEIGHT_LIFT, _BF16_MANTISSA_BITS))
    is_exact = is_whole & (wanted <= _MOST_UNIT) & (lifted & _BF16_EXPONENT != _BF16_EXPONENT)
    twos = [lanes.permute_bytes(a, b, _LOW_BYTES) for a, b in itertools.batched(rounded.words, 2)]
    words = [lanes.permute_bytes(a, b, lanes.LOW_HALVES) for a, b in itertools.batched(twos, 2)]
    return Head(words, lifted, is_exact)
