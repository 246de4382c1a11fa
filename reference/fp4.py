"""The FP4 cache format and the indexer's score."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.reference import pages, tables
from pallas_kernels.reference.rounding import to_bf16, widen

GRID = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)


def power_of_two(biased_exponent: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(biased_exponent.astype(jnp.int32) << 23, jnp.float32)


def dequantize_fp4(payload: jax.Array, scales: jax.Array) -> jax.Array:
    codes = jnp.stack([payload & 15, payload >> 4], -1).reshape(*scales.shape, 32)
    # Byte 0 is 2^-127, which XLA may flush to zero, so its half goes with the code. Byte 255 is NaN.
    grids = jnp.asarray(np.concatenate([GRID, -GRID]) * np.array([[1], [0.5]], np.float32))
    factors = jnp.where(scales == 255, jnp.nan, power_of_two(jnp.maximum(scales, 1)))
    values = grids[(scales == 0).astype(jnp.int32)[..., None], codes] * factors[..., None]
    return values.reshape(*scales.shape[:-1], 128).astype(jnp.bfloat16)


def queries(q: jax.Array, scales: jax.Array | None) -> jax.Array:
    return q if scales is None else dequantize_fp4(q, scales)


def scores_at(
    q: jax.Array, weights: jax.Array, cache: jax.Array, slots: jax.Array, layer: int | jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    """The score of each of the slots `[rows, n]`, -inf for those outside the cache, and which are inside."""

    def row(arguments: tuple[jax.Array, jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        q, weights, slots = arguments
        words, exists, payload_at, scales_at = pages.locate(cache, 64, slots, layer)
        keys = dequantize_fp4(words[payload_at].reshape(-1, 64), words[scales_at])
        dots = to_bf16(jnp.einsum("nd,hd->nh", keys, q, preferred_element_type=jnp.float32))
        total = to_bf16(to_bf16(jnp.maximum(dots, 0) * to_bf16(weights)).sum(-1))
        return jnp.where(exists, total, -jnp.inf), exists

    q, weights = to_bf16(widen(q)).astype(jnp.bfloat16), widen(weights)
    return tables.map_rows(row, (q, weights, slots), slots.shape[1])
