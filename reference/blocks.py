"""The block indexer, and the three local steps of its split form."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.records import Table
from pallas_kernels.reference import tables
from pallas_kernels.reference.topk import best, ordinals

_LOWEST = jnp.finfo(jnp.float32).min


def _pool(x: jax.Array, score: str) -> jax.Array:
    top = x.max(-1)
    base = jnp.clip(top, _LOWEST, -_LOWEST)
    return top if score == "max" else base + jnp.log2(jnp.exp2(x - base[..., None]).sum(-1))


def block_scores(
    q: jax.Array,
    keys: jax.Array,
    table: Table[jax.Array],
    lengths: jax.Array,
    *,
    block_size: int = 128,
    init_blocks: int = 0,
    local_blocks: int = 1,
    score: str = "max",
    scale: float | None = None,
    rank: int | jax.Array = 0,
    world: int = 1,
    replicas: int = 1,
    skip_up_to: int = 0,
    rows_per_request: int = 1,
    row_starts: jax.Array | None = None,
    layer: int | jax.Array | None = None,
) -> jax.Array:
    q = jnp.moveaxis(q[::replicas], 1, 0) if q.ndim == 4 else jnp.asarray(q)
    keys, layer = jnp.reshape(keys, (1 if layer is None else len(keys), -1, 128)), 0 if layer is None else layer
    lengths = tables.visible_keys(table, lengths, None)
    lengths = jnp.where((rank >= 0) & (rank < world), lengths, 0)
    columns = -(-tables.capacity(table) // (block_size * world))
    ids = (jnp.arange(columns) * world + rank).astype(jnp.int32)
    positions = (ids[:, None] * block_size + jnp.arange(block_size, dtype=jnp.int32)).ravel()
    slots = tables.slots_of(table, jnp.where(positions < lengths[:, None], positions, -1))
    factor = jnp.float32((scale or 128**-0.5) * math.log2(math.e))

    def row(arguments: tuple[jax.Array, jax.Array, jax.Array]) -> jax.Array:
        q, slots, length = arguments
        visible = (slots >= 0) & (slots < keys.shape[1]) & (layer >= 0) & (layer < len(keys))
        x = factor * jnp.einsum("...d,nd->...n", q.astype("f4"), keys[layer, slots].astype("f4"), precision="highest")
        x = jnp.where(visible, jnp.fmax(x, _LOWEST), -jnp.inf)
        pooled, blocks = _pool(x.reshape(*x.shape[:-1], len(ids), block_size), score), -(-length // block_size)
        forced = jnp.where(blocks <= skip_up_to, 0, pooled)
        forced = jnp.where(ids >= blocks - local_blocks, 1e29, jnp.where(ids < init_blocks, 1e30, forced))
        return jnp.where(pooled > -jnp.inf, forced, -jnp.inf).astype(jnp.float32)

    scores = tables.map_rows(row, (q, slots, lengths), len(positions))
    return jnp.moveaxis(scores, 0, -2)


def _best(scores: jax.Array, eligible: jax.Array, k: int) -> jax.Array:
    order = ordinals(scores, eligible)
    return best(order.reshape(-1, order.shape[-1]), k).reshape(*order.shape[:-1], k)


def select_blocks(
    q: jax.Array,
    keys: jax.Array,
    table: Table[jax.Array],
    lengths: jax.Array,
    *,
    k: int = 16,
    block_size: int = 128,
    init_blocks: int = 0,
    local_blocks: int = 1,
    score: str = "max",
    scale: float | None = None,
    rows_per_request: int = 1,
    row_starts: jax.Array | None = None,
    layer: int | jax.Array | None = None,
) -> jax.Array:
    rule: dict[str, Any] = dict(init_blocks=init_blocks, local_blocks=local_blocks, score=score, scale=scale)
    scores = block_scores(q, keys, table, lengths, block_size=block_size, layer=layer, **rule)
    return _best(scores, scores > -jnp.inf, k)


def local_best_blocks(
    scores: jax.Array, *, k: int = 16, rank: int | jax.Array = 0, world: int = 1, replicas: int = 1
) -> jax.Array:
    columns = _best(scores, scores > -jnp.inf, k)
    ids = jnp.where(columns >= 0, columns * world + rank, -1).astype(jnp.int32)
    values = jnp.where(columns >= 0, jnp.take_along_axis(scores, columns, -1), -jnp.inf)
    pairs = jnp.stack([lax.bitcast_convert_type(values, jnp.int32), ids], -1)
    return jnp.repeat(pairs, replicas, 0)


def merge_best_blocks(candidates: jax.Array) -> jax.Array:
    world, heads, rows, k, _ = candidates.shape
    bits, ids = jnp.moveaxis(candidates, (4, 0), (0, 3)).reshape(2, heads, rows, world * k)
    ids, bits = lax.sort((ids, bits))
    columns = _best(lax.bitcast_convert_type(bits, jnp.float32), (ids >= 0) & (ids < 2**31 - 1), k)
    return jnp.where(columns >= 0, jnp.take_along_axis(ids, columns, -1), -1)
