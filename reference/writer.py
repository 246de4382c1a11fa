"""Quantising to FP4: plain vectors, keys on their way into the cache, and queries."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.records import RmsNorm, Rope
from pallas_kernels.reference import pages
from pallas_kernels.reference.fp4 import GRID, power_of_two
from pallas_kernels.reference.rounding import to_bf16, widen


def _codes(quarters: jax.Array, least_exponent: int, ties: str) -> tuple[jax.Array, jax.Array]:
    """The magnitude's code for each element of quarters of 32, and each quarter's biased exponent."""
    # The least power of two s with 6 * s >= the largest magnitude: 6 is 1.5 * 4, so compare mantissas with 1.5.
    bits = jnp.minimum(lax.bitcast_convert_type(quarters, jnp.int32) & 0x7FFFFFFF, 0x7F800000).max(-1)
    exponents = jnp.maximum((bits >> 23) - 2 + ((bits & 0x7FFFFF) > 0x400000), least_exponent)
    size = (jnp.abs(quarters) * power_of_two(254 - exponents)[..., None])[..., None]
    midpoints = (GRID[:-1] + GRID[1:]) / 2
    tie_goes_up = (np.arange(7) % 2 == 1) & (ties == "even")
    return ((size > midpoints) | ((size == midpoints) & tie_goes_up)).sum(-1), exponents


def quantize_fp4(x: jax.Array, *, ties: str = "even") -> tuple[jax.Array, jax.Array]:
    quarters = widen(x).reshape(*x.shape[:-1], 4, 32)
    codes, exponents = _codes(quarters, 114, ties)
    codes = (codes + 8 * ((quarters < 0) & (codes > 0))).reshape(*x.shape[:-1], 64, 2)
    return (codes[..., 0] | codes[..., 1] << 4).astype(jnp.uint8), exponents.astype(jnp.uint8)


def _rotate_onto_grid(x: jax.Array, rope: Rope[jax.Array]) -> jax.Array:
    """RoPE and stage 1, for float32 `[tokens, heads, 128]`."""
    angles = pages.angles(rope)
    cos, sin = angles[..., ::2], angles[..., 1::2]
    a, b = x[..., 64::2], x[..., 65::2]
    turned = to_bf16(jnp.stack([a * cos - b * sin, a * sin + b * cos], -1)).reshape(*x.shape[:2], 64)
    quarters = jnp.concatenate([x[..., :64], turned], -1).reshape(*x.shape[:2], 4, 32)
    codes, exponents = _codes(quarters, 1, "even")
    return jnp.copysign(jnp.asarray(GRID)[codes] * power_of_two(exponents)[..., None], quarters).reshape(x.shape)


def store_fp4_keys(
    cache: jax.Array,
    keys: jax.Array,
    slots: jax.Array,
    *,
    ties: str = "even",
    rope: Rope[jax.Array] | None = None,
    norm: RmsNorm[jax.Array] | None = None,
    skip_slot: int | None = None,
    distinct: bool = False,
    layer: int | jax.Array | None = None,
) -> jax.Array:
    keys = widen(keys)
    if norm is not None:
        keys = to_bf16(widen(norm.weight) * (keys * lax.rsqrt((keys * keys).mean(-1, keepdims=True) + norm.eps)))
    if rope is not None:
        keys = _rotate_onto_grid(keys[:, None], rope)[:, 0]
    return pages.write(cache, pages.written(slots, skip_slot), layer, *quantize_fp4(keys, ties=ties))


def prepare_fp4_queries(
    q: jax.Array, weights: jax.Array, *, rope: Rope[jax.Array], weight_scale: float
) -> tuple[jax.Array, jax.Array]:
    scaled = to_bf16(widen(weights) * np.float32(weight_scale))
    return _rotate_onto_grid(widen(q), rope).astype(jnp.bfloat16), scaled.astype(jnp.bfloat16)
