"""The torch functions of the indexer layers. Each takes its full docstring from `pallas_kernels.indexer.api`."""

from torch import Tensor

from pallas_kernels.bridge import dispatch, ranks
from pallas_kernels.bridge.functions import mirrors
from pallas_kernels.indexer import api, op, pooled, sharding, tails
from pallas_kernels.indexer.layer import ConsumerLayer, DenseLayer, SourceLayer
from pallas_kernels.op import Implementation
from pallas_kernels.records import KeyCache, Selection, Table

_CACHE_PARTS = "cache_kind", "cache_scales"
_LATER = "q_scales", *_CACHE_PARTS


@mirrors(api.index_scores, op.INDEX_SCORES, later=_CACHE_PARTS)
def index_scores(
    q: Tensor,
    weights: Tensor,
    cache: KeyCache[Tensor],
    table: Table[Tensor],
    lengths: Tensor | None = None,
    *,
    candidates: Tensor | None = None,
    starts: Tensor | None = None,
    fill: bool = True,
    positions: Tensor | None = None,
    layer: int | Tensor | None = None,
    rows_per_request: int = 1,
    row_starts: Tensor | None = None,
    q_scales: Tensor | None = None,
    implementation: Implementation = None,
    out: Tensor | None = None,
    copy: bool = False,
) -> Tensor:
    """Scores each row's visible keys, in any cache. All else is as in `fp4_scores`, which this is for a bare array."""
    call = op.IndexScores(
        q, weights, cache, table, lengths, positions, layer, rows_per_request, row_starts, q_scales, candidates, fill,
        starts,
    )  # fmt: skip
    return dispatch.run(op.INDEX_SCORES, call, out, implementation, copy)


@mirrors(api.best_candidates, op.BEST_CANDIDATES)
def best_candidates(
    scores: Tensor,
    lengths: Tensor,
    *,
    num_candidates: int = 2048,
    implementation: Implementation = None,
    out: Tensor | None = None,
    copy: bool = False,
) -> Tensor:
    """Each row's best blocks of 8 positions by their largest visible score, always with the newest block."""
    return dispatch.run(
        op.BEST_CANDIDATES, op.BestCandidates(scores, lengths, num_candidates), out, implementation, copy
    )


@mirrors(api.select_dense, op.SELECT_DENSE, results=2, later=(*_LATER, "keep_first", "keep_last", "offsets"))
def select_dense(
    q: Tensor,
    weights: Tensor,
    cache: KeyCache[Tensor],
    table: Table[Tensor],
    lengths: Tensor | None = None,
    *,
    k: int = 512,
    keep_first: int = 0,
    keep_last: int = 0,
    offsets: Tensor | None = None,
    positions: Tensor | None = None,
    layer: int | Tensor | None = None,
    rows_per_request: int = 1,
    row_starts: Tensor | None = None,
    q_scales: Tensor | None = None,
    memory_budget: int | None = None,
    implementation: Implementation = None,
    out: Selection[Tensor | None] | None = None,
    copy: bool = False,
    group: ranks.Group | None = None,
    rank: int | None = None,
    world: int | None = None,
) -> Selection[Tensor]:
    """A dense layer: each row's best `k` visible keys (at most 4096) by `index_scores`, whose arguments it takes."""
    call = DenseLayer(
        q, weights, cache, table, lengths, positions, layer, rows_per_request, row_starts, q_scales, k, memory_budget,
        keep_first, keep_last, offsets,
    )  # fmt: skip
    frontend = dispatch.Frontend(implementation, copy)
    return sharding.select(frontend, op.SELECT_DENSE, call, ranks.of(group, rank, world), out)


@mirrors(api.select_and_publish, op.SELECT_AND_PUBLISH, results=3, later=_LATER)
def select_and_publish(
    q: Tensor,
    weights: Tensor,
    cache: KeyCache[Tensor],
    table: Table[Tensor],
    lengths: Tensor | None = None,
    *,
    k: int = 512,
    num_candidates: int = 2048,
    positions: Tensor | None = None,
    layer: int | Tensor | None = None,
    rows_per_request: int = 1,
    row_starts: Tensor | None = None,
    q_scales: Tensor | None = None,
    memory_budget: int | None = None,
    implementation: Implementation = None,
    out: tuple[Selection[Tensor | None], Tensor] | None = None,
    copy: bool = False,
    group: ranks.Group | None = None,
    rank: int | None = None,
    world: int | None = None,
) -> tuple[Selection[Tensor], Tensor]:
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
    frontend = dispatch.Frontend(implementation, copy)
    return sharding.select(frontend, op.SELECT_AND_PUBLISH, call, ranks.of(group, rank, world), out)


@mirrors(api.select_from_candidates, op.SELECT_FROM_CANDIDATES, results=2, later=_LATER)
def select_from_candidates(
    q: Tensor,
    weights: Tensor,
    cache: KeyCache[Tensor],
    table: Table[Tensor],
    lengths: Tensor | None = None,
    candidates: Tensor | None = None,
    *,
    k: int = 512,
    is_sorted: bool = False,
    positions: Tensor | None = None,
    layer: int | Tensor | None = None,
    rows_per_request: int = 1,
    row_starts: Tensor | None = None,
    q_scales: Tensor | None = None,
    memory_budget: int | None = None,
    implementation: Implementation = None,
    out: Selection[Tensor | None] | None = None,
    copy: bool = False,
    group: ranks.Group | None = None,
    rank: int | None = None,
    world: int | None = None,
) -> Selection[Tensor]:
    """A consumer layer: each row's best `k` among the visible keys of its candidate blocks."""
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
    frontend = dispatch.Frontend(implementation, copy)
    return sharding.select(frontend, op.SELECT_FROM_CANDIDATES, call, ranks.of(group, rank, world), out)


@mirrors(api.keep_tails, tails.KEEP_TAILS)
def keep_tails(
    candidates: Tensor,
    row_starts: Tensor,
    tail_starts: Tensor,
    *,
    rows: int,
    implementation: Implementation = None,
    out: Tensor | None = None,
    copy: bool = False,
) -> Tensor:
    """Keeps the candidate lists of each request's last few tokens, for later layers that process only those tokens."""
    return dispatch.run(
        tails.KEEP_TAILS, tails.KeepTails(candidates, row_starts, tail_starts, rows), out, implementation, copy
    )


@mirrors(api.expand_pooled, pooled.EXPAND_POOLED)
def expand_pooled(
    picks: Tensor,
    lengths: Tensor,
    *,
    pool_size: int,
    table: Table[Tensor] | None = None,
    offsets: Tensor | None = None,
    implementation: Implementation = None,
    out: Tensor | None = None,
    copy: bool = False,
) -> Tensor:
    """The tokens that picks stand for, where each key pools `pool_size` tokens, followed by those of the open pool."""
    call = pooled.ExpandPooled(picks, lengths, pool_size, table, offsets)
    return dispatch.run(pooled.EXPAND_POOLED, call, out, implementation, copy)
