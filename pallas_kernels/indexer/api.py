"""The indexer layers' public JAX functions. Docstrings are the contracts, for `bridge` and `reference` too."""

import dataclasses
from collections.abc import Hashable

import jax

from pallas_kernels import checks, dispatch, ranks
from pallas_kernels.indexer import op, pooled, sharding, tails
from pallas_kernels.indexer.layer import ConsumerLayer, DenseLayer, SourceLayer
from pallas_kernels.indexer.scratch import Scratch
from pallas_kernels.op import Implementation
from pallas_kernels.records import KeyCache, Selection, Table
from pallas_kernels.scoring.config import MOST_SHARING_GAIN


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
    implementation: Implementation = None,
) -> jax.Array:
    """Scores each row's visible keys, in any cache. All else is as in `fp4_scores`, which this is for a bare array.

    For an `Fp8Cache` or `Keys` a score is `scale * sum over heads of relu(q . key) * weight`, in float32. Where both
    `q` and the keys are FP8, Hopper's tensor cores keep about 14 bits of `q . key`, as they do for any library.

    Args:
        q: For those caches float8_e4m3fn or bfloat16 `[rows, heads, 128]`. Other floats are rounded to the latter.
        weights: For those caches any floats `[rows, heads]`, which are not rounded.
        starts: `[rows]`; the column at which each row's scores begin, as `top_k` takes them. Lengths are cut to fit the
            result, and `fill` covers the columns before. Not with `candidates`.
    """
    call = op.IndexScores(
        q, weights, cache, table, lengths, positions, layer, rows_per_request, row_starts, q_scales, candidates, fill,
        starts,
    )  # fmt: skip
    return dispatch.run(op.INDEX_SCORES, call, implementation)


def best_candidates(
    scores: jax.Array, lengths: jax.Array, *, num_candidates: int = 2048, implementation: Implementation = None
) -> jax.Array:
    """Each row's best blocks of 8 positions by their largest visible score, always with the newest block.

    `scores` and `lengths` are as for `top_k`. Returns int32 `[rows, num_candidates]`, ascending, then -1.
    """
    return dispatch.run(op.BEST_CANDIDATES, op.BestCandidates(scores, lengths, num_candidates), implementation)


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
    axis_name: Hashable | None = None,
    implementation: Implementation = None,
) -> Selection[jax.Array]:
    """A dense layer: each row's best `k` visible keys (at most 4096) by `index_scores`, whose arguments it takes.

    Neither `memory_budget` nor `axis_name` changes a result.

    Args:
        keep_first: So many of each row's first keys rank as +inf, and so are picked.
        keep_last: Likewise its last. The two may add up to `k`.
        offsets: `[rows]`; added to each of the row's positions in the result, as in `top_k`.
        memory_budget: Bytes of scratch for the kernels, which take as many rows at a time as fit; by default 2 GiB.
        axis_name: An axis of the surrounding `shard_map` whose devices all have these same arguments. Each selects
            for a run of the rows, and all return the whole result.
    """
    call = DenseLayer(
        q, weights, cache, table, lengths, positions, layer, rows_per_request, row_starts, q_scales, k, memory_budget,
        keep_first, keep_last, offsets,
    )  # fmt: skip
    return sharding.select(dispatch.Frontend(implementation), op.SELECT_DENSE, call, ranks.along(axis_name))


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
    axis_name: Hashable | None = None,
    implementation: Implementation = None,
) -> tuple[Selection[jax.Array], jax.Array]:
    """A source layer: the results of `select_dense` and of `best_candidates`, from one pass over the keys."""
    call = SourceLayer(
        q,
        weights,
        cache,
        table,
        lengths,
        positions,
        layer,
        rows_per_request,
        row_starts,
        q_scales,
        k,
        memory_budget,
        num_candidates,
    )
    return sharding.select(dispatch.Frontend(implementation), op.SELECT_AND_PUBLISH, call, ranks.along(axis_name))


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
    axis_name: Hashable | None = None,
    implementation: Implementation = None,
) -> Selection[jax.Array]:
    """A consumer layer: each row's best `k` among the visible keys of its candidate blocks.

    Args:
        candidates: Required: `[rows, B]` block ids in any order. Any id of no visible block is padding.
        is_sorted: Promises distinct ascending ids with the padding last, as `select_and_publish` gives; saves a kernel.
    """
    call = ConsumerLayer(
        q,
        weights,
        cache,
        table,
        lengths,
        positions,
        layer,
        rows_per_request,
        row_starts,
        q_scales,
        k,
        memory_budget,
        candidates,
        is_sorted,
    )
    return sharding.select(dispatch.Frontend(implementation), op.SELECT_FROM_CANDIDATES, call, ranks.along(axis_name))


def keep_tails(
    candidates: jax.Array,
    row_starts: jax.Array,
    tail_starts: jax.Array,
    *,
    rows: int,
    implementation: Implementation = None,
) -> jax.Array:
    """Keeps the candidate lists of each request's last few tokens, for later layers that process only those tokens.

    Args:
        row_starts: `[requests + 1]`; where each request's rows begin in `candidates`, and where the last ends.
        tail_starts: Likewise in the result. Both ascend.
        rows: Of the result. A row that is in no tail, or lies before its request's first, gets -1.
    """
    return dispatch.run(tails.KEEP_TAILS, tails.KeepTails(candidates, row_starts, tail_starts, rows), implementation)


def expand_pooled(
    picks: jax.Array,
    lengths: jax.Array,
    *,
    pool_size: int,
    table: Table[jax.Array] | None = None,
    offsets: jax.Array | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """The tokens that picks stand for, where each key pools `pool_size` tokens, followed by those of the open pool.

    Pick `g` stands for tokens `g * pool_size` onward. The open pool has a row's last `length % pool_size` tokens.

    Args:
        picks: `[rows, k]` with a tail of -1, as a layer or `top_k` gives. A pick of no complete pool gives -1.
        lengths: `[rows]`, in tokens.
        table: Of the tokens, not of the keys. The result then has their slots, and lengths are cut to its capacity.
        offsets: `[rows]`, in place of `table`; added to each of the row's tokens.

    Returns:
        int32 `[rows, (k + 1) * pool_size - 1]`, with a tail of -1.
    """
    call = pooled.ExpandPooled(picks, lengths, pool_size, table, offsets)
    return dispatch.run(pooled.EXPAND_POOLED, call, implementation)


def scratch_bytes(
    rows: int, capacity: int, *, candidates: int | None = None, memory_budget: int | None = None, fp4: bool = True
) -> int:
    """The most device memory that the kernels of one `select_*` call take beyond its arguments and results.

    Args:
        capacity: Of the table.
        candidates: For a consumer, the length of a row's list.
        fp4: False for an `Fp8Cache` or `Keys`, whose scores take twice the room.
    """
    checks.flag("fp4", fp4)
    checks.integer("rows", rows, 0, 2**31 - 1)
    checks.integer("capacity", capacity, 1, checks.MAX_WIDTH)
    if candidates is not None:
        checks.integer("candidates", candidates, 1, checks.MAX_WIDTH // 8)
    scratch = Scratch(capacity, candidates, score_bytes=2 if fp4 else 4)
    scratch.check(memory_budget)
    gain = 1 if candidates is None else MOST_SHARING_GAIN
    return dataclasses.replace(scratch, gain=gain).reserved(rows, memory_budget)
