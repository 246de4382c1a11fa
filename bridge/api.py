"""The public torch functions. Each has the contract of the JAX function of its name, and two more keywords.

`out` has the structure of the result. Selections and candidate lists may have surplus rows and columns, which get -1,
and either member of a `Selection` may be None. `copy` lets a call that goes through DLPack copy an input that it
cannot share; kernels launched directly never copy.

`group` stands for `axis_name`: a process group, or else, with `rank` and `world`, a function that returns every rank's
tensor joined along the first axis.
"""

from collections.abc import Callable
from typing import Any, Literal

from torch import Tensor

from pallas_kernels.blocks import op as blocks
from pallas_kernels.blocks import split as splitting
from pallas_kernels.bridge import ranks
from pallas_kernels.bridge.custom_ops import define
from pallas_kernels.bridge.dispatch import TorchFrontend, call
from pallas_kernels.fp4 import op as fp4
from pallas_kernels.fp4 import writer_op as writer
from pallas_kernels.indexer import op as indexer
from pallas_kernels.indexer import sharding, tails
from pallas_kernels.kda import op as kda
from pallas_kernels.op import Implementation
from pallas_kernels.records import KdaScratch, KdaState, KdaWeights, RmsNorm, Rope, Selection, Table
from pallas_kernels.topk.op import TOP_K


def _shared(group: Any, rank: int | None, world: int | None) -> Callable[..., Any]:
    """Stands for `call` when an indexer layer's rows are shared among ranks."""
    shared = ranks.of(group, rank, world)
    return lambda op, *how, rank, world, **given: sharding.select(TorchFrontend(*how), op, shared, **given)


# fmt: off


@define(TOP_K, results=3)
def top_k(
    scores: Tensor, k: int, lengths: Tensor | None = None, *, starts: Tensor | None = None, return_values: bool = False,
    offsets: Tensor | None = None, table: Table | None = None,
    out: Any = None, implementation: Implementation = None, copy: bool = False,
) -> Any:
    """See `pallas_kernels.top_k`. Gradients do not flow."""
    return call(
        TOP_K, implementation, copy, scores=scores, k=k, lengths=lengths, starts=starts, return_values=return_values,
        offsets=offsets, table=table, out=out,
    )


@define(writer.QUANTIZE_FP4, results=2)
def quantize_fp4(
    x: Tensor, *, ties: Literal["even", "zero"] = "even", implementation: Implementation = None, copy: bool = False
) -> tuple[Tensor, Tensor]:
    """See `pallas_kernels.quantize_fp4`."""
    return call(writer.QUANTIZE_FP4, implementation, copy, x=x, ties=ties, out=None)


@define(writer.DEQUANTIZE_FP4, results=1)
def dequantize_fp4(
    payload: Tensor, scales: Tensor, *, implementation: Implementation = None, copy: bool = False
) -> Tensor:
    """See `pallas_kernels.dequantize_fp4`."""
    return call(writer.DEQUANTIZE_FP4, implementation, copy, payload=payload, scales=scales, out=None)


@define(writer.STORE_FP4_KEYS, results=0)
def store_fp4_keys(
    cache: Tensor, keys: Tensor, slots: Tensor, *, ties: Literal["even", "zero"] = "even",
    rope: Rope | None = None, norm: RmsNorm | None = None, skip_slot: int | None = None, distinct: bool = False,
    layer: int | Tensor | None = None, implementation: Implementation = None, copy: bool = False,
) -> Tensor:
    """See `pallas_kernels.store_fp4_keys`. Updates `cache` in place and returns it."""
    return call(
        writer.STORE_FP4_KEYS, implementation, copy, cache=cache, keys=keys, slots=slots, ties=ties, rope=rope,
        norm=norm, skip_slot=skip_slot, distinct=distinct, layer=layer, out=None,
    )


@define(writer.PREPARE_FP4_QUERIES, results=2)
def prepare_fp4_queries(
    q: Tensor, weights: Tensor, *, rope: Rope, weight_scale: float,
    out: tuple[Tensor, Tensor] | None = None, implementation: Implementation = None, copy: bool = False,
) -> tuple[Tensor, Tensor]:
    """See `pallas_kernels.prepare_fp4_queries`. `out` has exactly the results' shapes."""
    return call(
        writer.PREPARE_FP4_QUERIES, implementation, copy, q=q, weights=weights, rope=rope, weight_scale=weight_scale,
        out=out,
    )


@define(fp4.FP4_SCORES, results=1)
def fp4_scores(
    q: Tensor, weights: Tensor, cache: Tensor, table: Table, lengths: Tensor | None = None, *,
    candidates: Tensor | None = None, fill: bool = True, positions: Tensor | None = None,
    layer: int | Tensor | None = None, rows_per_request: int = 1, row_starts: Tensor | None = None,
    out: Tensor | None = None, implementation: Implementation = None, copy: bool = False,
) -> Tensor:
    """See `pallas_kernels.fp4_scores`. `out` has exactly the result's shape, and any row stride."""
    return call(
        fp4.FP4_SCORES, implementation, copy, q=q, weights=weights, cache=cache, table=table, lengths=lengths,
        candidates=candidates, fill=fill, positions=positions, layer=layer, rows_per_request=rows_per_request,
        row_starts=row_starts, out=out,
    )


@define(indexer.BEST_CANDIDATES, results=1)
def best_candidates(
    scores: Tensor, lengths: Tensor, *, num_candidates: int = 2048,
    out: Tensor | None = None, implementation: Implementation = None, copy: bool = False,
) -> Tensor:
    """See `pallas_kernels.best_candidates`."""
    return call(
        indexer.BEST_CANDIDATES, implementation, copy, scores=scores, lengths=lengths, num_candidates=num_candidates,
        out=out,
    )


@define(indexer.SELECT_DENSE, results=2)
def select_dense(
    q: Tensor, weights: Tensor, cache: Tensor, table: Table, lengths: Tensor | None = None, *, k: int = 512,
    positions: Tensor | None = None, layer: int | Tensor | None = None,
    rows_per_request: int = 1, row_starts: Tensor | None = None, memory_budget: int | None = None,
    group: Any = None, rank: int | None = None, world: int | None = None,
    out: Selection | None = None, implementation: Implementation = None, copy: bool = False,
) -> Selection:
    """See `pallas_kernels.select_dense`."""
    select = call if group is rank is world is None else _shared(group, rank, world)
    return select(
        indexer.SELECT_DENSE, implementation, copy, q=q, rank=0, world=1,
        weights=weights, cache=cache, table=table, lengths=lengths, k=k, positions=positions, layer=layer,
        rows_per_request=rows_per_request, row_starts=row_starts, memory_budget=memory_budget, out=out,
    )


@define(indexer.SELECT_AND_PUBLISH, results=3)
def select_and_publish(
    q: Tensor, weights: Tensor, cache: Tensor, table: Table, lengths: Tensor | None = None, *, k: int = 512,
    num_candidates: int = 2048, positions: Tensor | None = None, layer: int | Tensor | None = None,
    rows_per_request: int = 1, row_starts: Tensor | None = None, memory_budget: int | None = None,
    group: Any = None, rank: int | None = None, world: int | None = None,
    out: tuple[Selection, Tensor] | None = None, implementation: Implementation = None, copy: bool = False,
) -> tuple[Selection, Tensor]:
    """See `pallas_kernels.select_and_publish`."""
    select = call if group is rank is world is None else _shared(group, rank, world)
    return select(
        indexer.SELECT_AND_PUBLISH, implementation, copy, q=q, rank=0, world=1,
        weights=weights, cache=cache, table=table, lengths=lengths, k=k, positions=positions, layer=layer,
        rows_per_request=rows_per_request, row_starts=row_starts, memory_budget=memory_budget, out=out,
        num_candidates=num_candidates,
    )


@define(indexer.SELECT_FROM_CANDIDATES, results=2)
def select_from_candidates(
    q: Tensor, weights: Tensor, cache: Tensor, table: Table, lengths: Tensor | None = None,
    candidates: Tensor | None = None, *, k: int = 512, is_sorted: bool = False,
    positions: Tensor | None = None, layer: int | Tensor | None = None,
    rows_per_request: int = 1, row_starts: Tensor | None = None, memory_budget: int | None = None,
    group: Any = None, rank: int | None = None, world: int | None = None,
    out: Selection | None = None, implementation: Implementation = None, copy: bool = False,
) -> Selection:
    """See `pallas_kernels.select_from_candidates`."""
    select = call if group is rank is world is None else _shared(group, rank, world)
    return select(
        indexer.SELECT_FROM_CANDIDATES, implementation, copy, q=q, rank=0, world=1,
        weights=weights, cache=cache, table=table, lengths=lengths, k=k, positions=positions, layer=layer,
        rows_per_request=rows_per_request, row_starts=row_starts, memory_budget=memory_budget, out=out,
        candidates=candidates, is_sorted=is_sorted,
    )


@define(tails.KEEP_TAILS, results=1)
def keep_tails(
    candidates: Tensor, row_starts: Tensor, tail_starts: Tensor, *, rows: int,
    out: Tensor | None = None, implementation: Implementation = None, copy: bool = False,
) -> Tensor:
    """See `pallas_kernels.keep_tails`."""
    return call(
        tails.KEEP_TAILS, implementation, copy, candidates=candidates, row_starts=row_starts, tail_starts=tail_starts,
        rows=rows, out=out,
    )


@define(blocks.SELECT_BLOCKS, results=1)
def select_blocks(
    q: Tensor, keys: Tensor, table: Table, lengths: Tensor, *, k: int = 16, block_size: int = 128,
    init_blocks: int = 0, local_blocks: int = 1, score: Literal["max", "lse"] = "max", scale: float | None = None,
    rows_per_request: int = 1, layer: int | Tensor | None = None,
    group: Any = None, rank: int | None = None, world: int | None = None,
    replicas: int = 1, split: bool | None = None, expected_length: int | None = None,
    out: Tensor | None = None, implementation: Implementation = None, copy: bool = False,
) -> Tensor:
    """See `pallas_kernels.select_blocks`. The split form packs a strided `q` in order to send it."""
    return splitting.select_blocks(
        TorchFrontend(implementation, copy), ranks.of(group, rank, world), split, replicas, expected_length, q=q,
        keys=keys, table=table, lengths=lengths, k=k, block_size=block_size, init_blocks=init_blocks,
        local_blocks=local_blocks, score=score, scale=scale, rows_per_request=rows_per_request, layer=layer, out=out,
    )


@define(blocks.BLOCK_SCORES, results=1)
def block_scores(
    q: Tensor, keys: Tensor, table: Table, lengths: Tensor, *, block_size: int = 128,
    init_blocks: int = 0, local_blocks: int = 1, score: Literal["max", "lse"] = "max", scale: float | None = None,
    rank: int | Tensor = 0, world: int = 1, replicas: int = 1, skip_up_to: int = 0,
    rows_per_request: int = 1, layer: int | Tensor | None = None,
    out: Tensor | None = None, implementation: Implementation = None, copy: bool = False,
) -> Tensor:
    """See `pallas_kernels.block_scores`. `out` has exactly the result's shape."""
    return call(
        blocks.BLOCK_SCORES, implementation, copy, q=q, keys=keys, table=table, lengths=lengths, block_size=block_size,
        init_blocks=init_blocks, local_blocks=local_blocks, score=score, scale=scale, rank=rank, world=world,
        replicas=replicas, skip_up_to=skip_up_to, rows_per_request=rows_per_request, layer=layer, out=out,
    )


@define(blocks.LOCAL_BEST_BLOCKS, results=1)
def local_best_blocks(
    scores: Tensor, *, k: int = 16, rank: int | Tensor = 0, world: int = 1, replicas: int = 1,
    out: Tensor | None = None, implementation: Implementation = None, copy: bool = False,
) -> Tensor:
    """See `pallas_kernels.local_best_blocks`. `out` has exactly the result's shape."""
    return call(
        blocks.LOCAL_BEST_BLOCKS, implementation, copy, scores=scores, k=k, rank=rank, world=world, replicas=replicas,
        out=out,
    )


@define(blocks.MERGE_BEST_BLOCKS, results=1)
def merge_best_blocks(
    candidates: Tensor, *, out: Tensor | None = None, implementation: Implementation = None, copy: bool = False
) -> Tensor:
    """See `pallas_kernels.merge_best_blocks`."""
    return call(blocks.MERGE_BEST_BLOCKS, implementation, copy, candidates=candidates, out=out)


@define(kda.KDA_VERIFY, results=1)
def kda_verify(
    qkv: Tensor, gate: Tensor, beta: Tensor, weights: KdaWeights, state: KdaState, slots: Tensor, scratch: KdaScratch,
    *, lower_bound: float | None, scratch_rows: Tensor | None = None, ring_rows: Tensor | None = None,
    norm_gate: Tensor | None = None, norm_eps: float = 1e-5, chunked: bool = False, round_conv: bool = True,
    layer: int | Tensor | None = None,
    out: Tensor | None = None, implementation: Implementation = None, copy: bool = False,
) -> tuple[Tensor, KdaScratch]:
    """See `pallas_kernels.kda_verify`. Updates `scratch` in place; `out` is the output alone."""
    return call(
        kda.KDA_VERIFY, implementation, copy, qkv=qkv, gate=gate, beta=beta, weights=weights, state=state, slots=slots,
        scratch=scratch, lower_bound=lower_bound, scratch_rows=scratch_rows, ring_rows=ring_rows, norm_gate=norm_gate,
        norm_eps=norm_eps, chunked=chunked, round_conv=round_conv, layer=layer, out=out,
    )


@define(kda.KDA_COMMIT, results=0)
def kda_commit(
    state: KdaState, scratch: KdaScratch, slots: Tensor, accepted: Tensor, *,
    scratch_rows: Tensor | None = None, ring_rows: Tensor | None = None,
    track_slots: Tensor | None = None, track_steps: Tensor | None = None,
    implementation: Implementation = None, copy: bool = False,
) -> KdaState:
    """See `pallas_kernels.kda_commit`. Updates `state` in place."""
    return call(
        kda.KDA_COMMIT, implementation, copy, state=state, scratch=scratch, slots=slots, accepted=accepted,
        scratch_rows=scratch_rows, ring_rows=ring_rows, track_slots=track_slots, track_steps=track_steps, out=None,
    )


@define(kda.KDA_DECODE, results=1)
def kda_decode(
    qkv: Tensor, gate: Tensor, beta: Tensor, weights: KdaWeights, state: KdaState, slots: Tensor, *,
    lower_bound: float | None, norm_gate: Tensor | None = None, norm_eps: float = 1e-5, round_conv: bool = True,
    layer: int | Tensor | None = None,
    out: Tensor | None = None, implementation: Implementation = None, copy: bool = False,
) -> tuple[Tensor, KdaState]:
    """See `pallas_kernels.kda_decode`. Updates `state` in place; `out` is the output alone."""
    return call(
        kda.KDA_DECODE, implementation, copy, qkv=qkv, gate=gate, beta=beta, weights=weights, state=state, slots=slots,
        lower_bound=lower_bound, norm_gate=norm_gate, norm_eps=norm_eps, round_conv=round_conv, layer=layer, out=out,
    )
