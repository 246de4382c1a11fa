"""What the formats share: where a slot lies in a cache, which keys are written, and RoPE's angles."""

from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.records import LeadingRope, Rope
from pallas_kernels.reference.rounding import widen

type Index = tuple[Any, ...]


def locate(
    cache: jax.Array, payload_bytes: int, slots: jax.Array, layer: int | jax.Array | None
) -> tuple[jax.Array, jax.Array, Index, Index]:
    """The cache as words `[layers, pages, words, 4]`, which slots exist, and their payloads' and scales' indices."""
    pages, each = cache.shape[0 if layer is None else 1], payload_bytes // 4
    words = jnp.reshape(cache, (1 if layer is None else len(cache), pages, -1, 4))
    layer, size = 0 if layer is None else layer, words.shape[2] // (each + 1)
    exists = (slots >= 0) & (slots < pages * size) & (layer >= 0) & (layer < len(words))
    page, within = jnp.where(exists, slots // size, pages), slots % size
    payload_at = layer, page[..., None], each * within[..., None] + jnp.arange(each)
    return words, exists, payload_at, (layer, page, each * size + within)


def locate_plain(values: jax.Array, slots: jax.Array, layer: int | jax.Array | None) -> tuple[jax.Array, Index]:
    """Which slots of a `Keys` exist, and their indices."""
    exists = (slots >= 0) & (slots < values.shape[-2])
    if layer is not None:
        exists &= (layer >= 0) & (layer < len(values))
    at = jnp.where(exists, slots, values.shape[-2])
    return exists, (at,) if layer is None else (layer, at)


def written(slots: jax.Array, skip_slot: int | None) -> jax.Array:
    """With -1 for each key that is not stored. Of several for one slot the last wins, which a scatter leaves open."""
    if skip_slot is not None:
        slots = jnp.where(slots == skip_slot, -1, slots)
    order = jnp.argsort(slots, stable=True)
    repeated = jnp.zeros(len(slots), bool).at[order[:-1]].set(slots[order[:-1]] == slots[order[1:]])
    return jnp.where(repeated, -1, slots)


def write(
    cache: jax.Array, slots: jax.Array, layer: int | jax.Array | None, payload: jax.Array, scales: jax.Array
) -> jax.Array:
    """Takes both as bytes."""
    words, _, payload_at, scales_at = locate(cache, payload.shape[-1], slots, layer)
    words = words.at[payload_at].set(payload.reshape(len(slots), payload.shape[-1] // 4, 4), mode="drop")
    return words.at[scales_at].set(scales, mode="drop").reshape(cache.shape)


def angles(rope: Rope[jax.Array] | LeadingRope[jax.Array]) -> jax.Array:
    """Each token's row of the table, as float32 `[tokens, 1, 64]`."""
    ratio = rope.ratio if isinstance(rope, Rope) else 1
    positions = jnp.clip(jnp.clip(rope.positions, 0, 2**31 - 1) // ratio * ratio, max=len(rope.table) - 1)
    return widen(jnp.asarray(rope.table)[positions]).reshape(positions.shape[0], 1, 64)
