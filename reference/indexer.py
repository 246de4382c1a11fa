"""Scoring, the three indexer layers, and the source layer's choice of blocks."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.records import Fp8Cache, KeyCache, Keys, Selection, Table
from pallas_kernels.reference import fp4, fp8, tables
from pallas_kernels.reference.topk import best, ordinals, shifted

_BY_ROW = "q", "q_scales", "weights", "candidates", "offsets"


def _candidate_positions(candidates: jax.Array, lengths: jax.Array) -> jax.Array:
    """The position of each compact column; -1 where it is not visible."""
    blocks = candidates[:, :, None]
    positions = 8 * blocks + jnp.arange(8, dtype=jnp.int32)
    visible = (blocks >= 0) & (blocks < 2**27) & (positions < lengths[:, None, None])
    return jnp.where(visible, positions, -1).astype(jnp.int32).reshape(candidates.shape[0], 8 * candidates.shape[1])


def _dense_positions(table: Table[jax.Array], lengths: jax.Array) -> jax.Array:
    positions = jnp.arange(tables.capacity(table), dtype=jnp.int32)
    return jnp.where(positions < lengths[:, None], positions, -1)


def _scores_at(
    q: jax.Array, weights: jax.Array, cache: KeyCache[jax.Array], slots: jax.Array, layer: int | jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    if isinstance(cache, Fp8Cache | Keys):
        return fp8.scores_at(q, weights, cache, slots, layer)
    return fp4.scores_at(q, weights, cache, slots, layer)


def index_scores(
    q: jax.Array,
    weights: jax.Array,
    cache: KeyCache[jax.Array],
    table: Table[jax.Array],
    lengths: jax.Array | None = None,
    *,
    candidates: jax.Array | None = None,
    starts: jax.Array | None = None,
    fill: bool = True,
    positions: jax.Array | None = None,
    layer: int | jax.Array | None = None,
    rows_per_request: int = 1,
    row_starts: jax.Array | None = None,
    q_scales: jax.Array | None = None,
) -> jax.Array:
    lengths = tables.visible_keys(table, lengths, positions)
    seen = _dense_positions(table, lengths) if candidates is None else _candidate_positions(candidates, lengths)
    if starts is not None:
        seen = jnp.arange(tables.capacity(table)) - jnp.clip(starts, 0, tables.capacity(table))[:, None]
        seen = jnp.where(seen < lengths[:, None], seen, -1).astype(jnp.int32)
    return _scores_at(fp4.queries(q, q_scales), weights, cache, tables.slots_of(table, seen), layer)[0]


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
    return index_scores(
        q, weights, cache, table, lengths, candidates=candidates, positions=positions, layer=layer, q_scales=q_scales
    )


def _publish(order: jax.Array, lengths: jax.Array, count: int) -> jax.Array:
    rows, width = order.shape
    blocks = -(-width // 8)
    order = jnp.pad(order, ((0, 0), (0, -width % 8)), constant_values=-(2**31)).reshape(rows, blocks, 8).max(-1)
    newest = jnp.arange(blocks) == (lengths[:, None] - 1) // 8
    return best(jnp.where(newest, 2**31 - 1, order), count)


def best_candidates(scores: jax.Array, lengths: jax.Array, *, num_candidates: int = 2048) -> jax.Array:
    lengths = jnp.clip(lengths, 0, scores.shape[1])
    return _publish(ordinals(scores, jnp.arange(scores.shape[1]) < lengths[:, None]), lengths, num_candidates)


def _select(
    q: jax.Array,
    weights: jax.Array,
    cache: KeyCache[jax.Array],
    table: Table[jax.Array],
    seen: jax.Array,
    k: int,
    layer: int | jax.Array | None,
    kept: jax.Array | bool = False,
) -> tuple[Selection[jax.Array], jax.Array]:
    """The best of the ascending positions `seen`, and the ordinals of them all."""
    scores, exist = _scores_at(q, weights, cache, tables.slots_of(table, seen), layer)
    order = ordinals(jnp.where(kept, jnp.inf, scores), exist)
    columns = best(order, k)
    positions = jnp.where(columns >= 0, jnp.take_along_axis(seen, columns, 1), -1)
    return Selection(positions, tables.slots_of(table, positions)), order


def select_dense(
    q: jax.Array,
    weights: jax.Array,
    cache: KeyCache[jax.Array],
    table: Table[jax.Array],
    lengths: jax.Array | None = None,
    *,
    k: int = 512,
    keep_first: int = 0,
    keep_last: int = 0,
    offsets: jax.Array | None = None,
    positions: jax.Array | None = None,
    layer: int | jax.Array | None = None,
    rows_per_request: int = 1,
    row_starts: jax.Array | None = None,
    q_scales: jax.Array | None = None,
    memory_budget: int | None = None,
) -> Selection[jax.Array]:
    lengths = tables.visible_keys(table, lengths, positions)
    seen = _dense_positions(table, lengths)
    kept = (seen < keep_first) | (seen >= lengths[:, None] - keep_last)
    chosen, _ = _select(fp4.queries(q, q_scales), weights, cache, table, seen, k, layer, kept)
    return Selection(shifted(chosen.positions, offsets), chosen.slots)


def select_and_publish(
    q: jax.Array,
    weights: jax.Array,
    cache: KeyCache[jax.Array],
    table: Table[jax.Array],
    lengths: jax.Array | None = None,
    *,
    k: int = 512,
    num_candidates: int = 2048,
    positions: jax.Array | None = None,
    layer: int | jax.Array | None = None,
    rows_per_request: int = 1,
    row_starts: jax.Array | None = None,
    q_scales: jax.Array | None = None,
    memory_budget: int | None = None,
) -> tuple[Selection[jax.Array], jax.Array]:
    lengths = tables.visible_keys(table, lengths, positions)
    selection, order = _select(
        fp4.queries(q, q_scales), weights, cache, table, _dense_positions(table, lengths), k, layer
    )
    return selection, _publish(order, lengths, num_candidates)


def select_from_candidates(
    q: jax.Array,
    weights: jax.Array,
    cache: KeyCache[jax.Array],
    table: Table[jax.Array],
    lengths: jax.Array | None = None,
    candidates: jax.Array | None = None,
    *,
    k: int = 512,
    is_sorted: bool = False,
    positions: jax.Array | None = None,
    layer: int | jax.Array | None = None,
    rows_per_request: int = 1,
    row_starts: jax.Array | None = None,
    q_scales: jax.Array | None = None,
    memory_budget: int | None = None,
) -> Selection[jax.Array]:
    assert candidates is not None
    blocks = jnp.sort(candidates)
    blocks = blocks.at[:, 1:].set(jnp.where(blocks[:, 1:] == blocks[:, :-1], -1, blocks[:, 1:]))
    seen = _candidate_positions(blocks, tables.visible_keys(table, lengths, positions))
    return _select(fp4.queries(q, q_scales), weights, cache, table, seen, k, layer)[0]


def for_rank(select: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a layer give only one rank's run of the rows, padded with rows that see nothing."""

    def part(
        table: Table[jax.Array],
        lengths: jax.Array | None,
        positions: jax.Array | None,
        rank: int | jax.Array = 0,
        world: int = 1,
        **arguments: Any,
    ) -> Any:
        lengths = tables.visible_keys(table, lengths, positions)
        if world > 1 and len(lengths):
            share = -(-len(lengths) // world)
            rows = rank * share + jnp.arange(share)
            table, lengths = tables.of_rows(table, rows), jnp.where(rows < len(lengths), lengths[rows], 0)
            arguments |= {name: arguments[name][rows] for name in _BY_ROW if arguments.get(name) is not None}
        return select(table=table, lengths=lengths, **arguments)

    return part


def keep_tails(candidates: jax.Array, row_starts: jax.Array, tail_starts: jax.Array, *, rows: int) -> jax.Array:
    row, row_starts, tail_starts = jnp.arange(rows), jnp.maximum(row_starts, 0), jnp.maximum(tail_starts, 0)
    request = (tail_starts[1:-1] <= row[:, None]).sum(1)
    source = row_starts[request + 1] - (tail_starts[request + 1] - row)
    inside = (tail_starts[request] <= row) & (row < tail_starts[request + 1])
    exists = inside & (row_starts[request] <= source) & (source < len(candidates))
    kept = jnp.where(exists[:, None] & (len(row_starts) > 1), jnp.asarray(candidates)[source], -1)
    return jnp.clip(kept, -(2**31), 2**31 - 1).astype(jnp.int32)


def expand_pooled(
    picks: jax.Array,
    lengths: jax.Array,
    *,
    pool_size: int,
    table: Table[jax.Array] | None = None,
    offsets: jax.Array | None = None,
) -> jax.Array:
    k, column = picks.shape[1], jnp.arange((picks.shape[1] + 1) * pool_size - 1)
    lengths = jnp.clip(lengths, 0, 2**31 - 1 if table is None else tables.capacity(table)).astype(jnp.int32)[:, None]
    pools, listed = lengths // pool_size, (picks >= 0).sum(1, keepdims=True)
    picked = jnp.asarray(picks)[:, jnp.minimum(column // pool_size, k - 1)]
    is_pooled = (column < listed * pool_size) & (picked >= 0) & (picked < pools)
    is_open = (column // pool_size == listed) & (column % pool_size < lengths % pool_size)
    tokens = jnp.where(is_open, pools, picked) * pool_size + column % pool_size
    tokens = jnp.where(is_pooled | is_open, tokens, -1).astype(jnp.int32)
    return shifted(tokens, offsets) if table is None else tables.slots_of(table, tokens)
