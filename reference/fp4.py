"""The FP4 cache format and the indexer's score."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.records import Table
from pallas_kernels.reference import tables
from pallas_kernels.reference.rounding import to_bf16, widen

_GRID = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)


def _power_of_two(biased_exponent: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(biased_exponent.astype(jnp.int32) << 23, jnp.float32)


def quantize_fp4(x: jax.Array, *, ties: str = "even") -> tuple[jax.Array, jax.Array]:
    groups = widen(x).reshape(*x.shape[:-1], 4, 32)
    # The least power of two s with 6 * s >= the largest magnitude: 6 is 1.5 * 4, so compare mantissas with 1.5.
    bits = lax.bitcast_convert_type(jnp.abs(groups).max(-1), jnp.int32)
    exponents = jnp.clip((bits >> 23) - 2 + ((bits & 0x7FFFFF) > 0x400000), 114, 254)
    size = (jnp.abs(groups) * _power_of_two(254 - exponents)[..., None])[..., None]
    midpoints = (_GRID[:-1] + _GRID[1:]) / 2
    tie_goes_up = (np.arange(7) % 2 == 1) & (ties == "even")
    codes = ((size > midpoints) | ((size == midpoints) & tie_goes_up)).sum(-1)
    codes = (codes + 8 * ((groups < 0) & (codes > 0))).reshape(*x.shape[:-1], 64, 2)
    return (codes[..., 0] | codes[..., 1] << 4).astype(jnp.uint8), exponents.astype(jnp.uint8)


def dequantize_fp4(payload: jax.Array, scales: jax.Array) -> jax.Array:
    codes = jnp.stack([payload & 15, payload >> 4], -1).reshape(*scales.shape, 32)
    values = jnp.asarray(np.concatenate([_GRID, -_GRID]))[codes] * _power_of_two(scales)[..., None]
    return values.reshape(*scales.shape[:-1], 128).astype(jnp.bfloat16)


def _locate(
    cache: jax.Array, slots: jax.Array, layer: Any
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


def store_fp4_keys(
    cache: jax.Array,
    keys: jax.Array,
    slots: jax.Array,
    *,
    ties: str = "even",
    skip_slot: int | None = None,
    layer: Any = None,
) -> jax.Array:
    if skip_slot is not None:
        slots = jnp.where(slots == skip_slot, -1, slots)
    # Of several keys for one slot the last wins; a scatter alone would leave that to chance.
    order = jnp.argsort(slots, stable=True)
    repeated = jnp.zeros(len(slots), bool).at[order[:-1]].set(slots[order[:-1]] == slots[order[1:]])
    words, _, payload_at, scales_at = _locate(cache, jnp.where(repeated, -1, slots), layer)
    payload, scales = quantize_fp4(keys, ties=ties)
    words = words.at[payload_at].set(payload.reshape(len(slots), 16, 4), mode="drop")
    return words.at[scales_at].set(scales, mode="drop").reshape(cache.shape)


def scores_at(
    q: jax.Array, weights: jax.Array, cache: jax.Array, slots: jax.Array, layer: Any
) -> tuple[jax.Array, jax.Array]:
    """The score of each of the slots `[rows, n]`, -inf for those outside the cache, and which are inside."""

    def row(arguments: tuple[jax.Array, jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        q, weights, slots = arguments
        words, exists, payload_at, scales_at = _locate(cache, slots, layer)
        keys = dequantize_fp4(words[payload_at].reshape(-1, 64), words[scales_at])
        dots = to_bf16(jnp.einsum("nd,hd->nh", keys, q, preferred_element_type=jnp.float32))
        total = to_bf16(to_bf16(jnp.maximum(dots, 0) * to_bf16(weights)).sum(-1))
        return jnp.where(exists, total, -jnp.inf), exists

    # A few rows at a time, so that their decoded keys stay within about a gibibyte.
    return lax.map(row, (q, weights, slots), batch_size=max(min(2**21 // slots.shape[1], len(q)), 1))


def candidate_positions(candidates: jax.Array, lengths: jax.Array) -> jax.Array:
    """The position of each compact column; -1 where it is not visible."""
    blocks = candidates[:, :, None]
    positions = 8 * blocks + jnp.arange(8, dtype=jnp.int32)
    visible = (blocks >= 0) & (blocks < 2**27) & (positions < lengths[:, None, None])
    return jnp.where(visible, positions, -1).reshape(len(candidates), 8 * candidates.shape[1])


def dense_positions(table: Table, lengths: jax.Array) -> jax.Array:
    positions = jnp.arange(tables.capacity(table), dtype=jnp.int32)
    return jnp.where(positions < lengths[:, None], positions, -1)


def fp4_scores(
    q: jax.Array,
    weights: jax.Array,
    cache: jax.Array,
    table: Table,
    lengths: jax.Array | None = None,
    *,
    candidates: jax.Array | None = None,
    fill: bool = True,
    positions: jax.Array | None = None,
    layer: Any = None,
) -> jax.Array:
    lengths = tables.visible_keys(table, lengths, positions)
    seen = dense_positions(table, lengths) if candidates is None else candidate_positions(candidates, lengths)
    return scores_at(q, weights, cache, tables.slots_of(table, seen), layer)[0]
