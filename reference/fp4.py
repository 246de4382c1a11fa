"""The FP4 cache format and the indexer's score."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.records import Table
from pallas_kernels.reference import tables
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


def locate(
    cache: jax.Array, slots: jax.Array, layer: int | jax.Array | None
) -> tuple[jax.Array, jax.Array, tuple[Any, ...], tuple[Any, ...]]:
    """The cache as words `[layers, pages, 17 * P, 4]`, which slots exist, and their payloads' and scales' indices."""
    pages = cache.shape[0 if layer is None else 1]
    words = jnp.reshape(cache, (1 if layer is None else len(cache), pages, -1, 4))
    layer, size = 0 if layer is None else layer, words.shape[2] // 17
    exists = (slots >= 0) & (slots < pages * size) & (layer >= 0) & (layer < len(words))
    page, within = jnp.where(exists, slots // size, pages), slots % size
    return (
        words,
        exists,
        (layer, page[..., None], 16 * within[..., None] + jnp.arange(16)),
        (layer, page, 16 * size + within),
    )


def scores_at(
    q: jax.Array, weights: jax.Array, cache: jax.Array, slots: jax.Array, layer: int | jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    """The score of each of the slots `[rows, n]`, -inf for those outside the cache, and which are inside."""

    def row(arguments: tuple[jax.Array, jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        q, weights, slots = arguments
        words, exists, payload_at, scales_at = locate(cache, slots, layer)
        keys = dequantize_fp4(words[payload_at].reshape(-1, 64), words[scales_at])
        dots = to_bf16(jnp.einsum("nd,hd->nh", keys, q, preferred_element_type=jnp.float32))
        total = to_bf16(to_bf16(jnp.maximum(dots, 0) * to_bf16(weights)).sum(-1))
        return jnp.where(exists, total, -jnp.inf), exists

    q, weights = to_bf16(widen(q)).astype(jnp.bfloat16), widen(weights)
    return tables.map_rows(row, (q, weights, slots), slots.shape[1])


def candidate_positions(candidates: jax.Array, lengths: jax.Array) -> jax.Array:
    """The position of each compact column; -1 where it is not visible."""
    blocks = candidates[:, :, None]
    positions = 8 * blocks + jnp.arange(8, dtype=jnp.int32)
    visible = (blocks >= 0) & (blocks < 2**27) & (positions < lengths[:, None, None])
    return jnp.where(visible, positions, -1).astype(jnp.int32).reshape(candidates.shape[0], 8 * candidates.shape[1])


def dense_positions(table: Table[jax.Array], lengths: jax.Array) -> jax.Array:
    positions = jnp.arange(tables.capacity(table), dtype=jnp.int32)
    return jnp.where(positions < lengths[:, None], positions, -1)


def fp4_scores(
    q: jax.Array,
    weights: jax.Array,
    cache: jax.Array,
    table: Table[jax.Array],
    lengths: jax.Array | None = None,
    *,
    candidates: jax.Array | None = None,
    fill: bool = True,
    positions: jax.Array | None = None,
    layer: int | jax.Array | None = None,
    rows_per_request: int = 1,
    row_starts: jax.Array | None = None,
    q_scales: jax.Array | None = None,
) -> jax.Array:
    lengths = tables.visible_keys(table, lengths, positions)
    seen = dense_positions(table, lengths) if candidates is None else candidate_positions(candidates, lengths)
    return scores_at(queries(q, q_scales), weights, cache, tables.slots_of(table, seen), layer)[0]
