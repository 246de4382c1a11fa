"""The torch functions of the block indexer. Each takes its full docstring from `pallas_kernels.blocks.api`."""

from typing import Literal

from torch import Tensor

from pallas_kernels.blocks import api, op
from pallas_kernels.blocks.split import Splitting, select
from pallas_kernels.bridge import dispatch, ranks
from pallas_kernels.bridge.functions import mirrors
from pallas_kernels.op import Implementation
from pallas_kernels.records import Table


@mirrors(api.select_blocks, op.SELECT_BLOCKS, later=("row_starts",))
def select_blocks(
    q: Tensor,
    keys: Tensor,
    table: Table[Tensor],
    lengths: Tensor,
    *,
    k: int = 16,
    block_size: int = 128,
    init_blocks: int = 0,
    local_blocks: int = 1,
    score: Literal["max", "lse"] = "max",
    scale: float | None = None,
    rows_per_request: int = 1,
    row_starts: Tensor | None = None,
    layer: int | Tensor | None = None,
    replicas: int = 1,
    split: bool | None = None,
    expected_length: int | None = None,
    implementation: Implementation = None,
    out: Tensor | None = None,
    copy: bool = False,
    group: ranks.Group | None = None,
    rank: int | None = None,
    world: int | None = None,
) -> Tensor:
    """The best `k` blocks of each row's visible keys, for each head."""
    call = op.SelectBlocks(
        q, keys, table, lengths, block_size, init_blocks, local_blocks, score, scale,
        rows_per_request, row_starts, layer, k,
    )  # fmt: skip
    splitting = Splitting(split, replicas, expected_length)
    frontend = dispatch.Frontend(implementation, copy)
    return select(frontend, call, splitting, ranks.of(group, rank, world), out)


@mirrors(api.block_scores, op.BLOCK_SCORES, later=("row_starts",))
def block_scores(
    q: Tensor,
    keys: Tensor,
    table: Table[Tensor],
    lengths: Tensor,
    *,
    block_size: int = 128,
    init_blocks: int = 0,
    local_blocks: int = 1,
    score: Literal["max", "lse"] = "max",
    scale: float | None = None,
    rank: int | Tensor = 0,
    world: int = 1,
    replicas: int = 1,
    skip_up_to: int = 0,
    rows_per_request: int = 1,
    row_starts: Tensor | None = None,
    layer: int | Tensor | None = None,
    implementation: Implementation = None,
    out: Tensor | None = None,
    copy: bool = False,
) -> Tensor:
    """The scores that `select_blocks`, whose arguments it takes, chooses by: all of them, or one rank's."""
    call = op.BlockScores(
        q, keys, table, lengths, block_size, init_blocks, local_blocks, score, scale,
        rows_per_request, row_starts, layer, rank, world, replicas, skip_up_to,
    )  # fmt: skip
    return dispatch.run(op.BLOCK_SCORES, call, out, implementation, copy)


@mirrors(api.local_best_blocks, op.LOCAL_BEST_BLOCKS)
def local_best_blocks(
    scores: Tensor,
    *,
    k: int = 16,
    rank: int | Tensor = 0,
    world: int = 1,
    replicas: int = 1,
    implementation: Implementation = None,
    out: Tensor | None = None,
    copy: bool = False,
) -> Tensor:
    """One rank's candidates: the best `k` of its `block_scores` that are above -inf."""
    return dispatch.run(
        op.LOCAL_BEST_BLOCKS, op.LocalBestBlocks(scores, k, rank, world, replicas), out, implementation, copy
    )


@mirrors(api.merge_best_blocks, op.MERGE_BEST_BLOCKS)
def merge_best_blocks(
    candidates: Tensor, *, implementation: Implementation = None, out: Tensor | None = None, copy: bool = False
) -> Tensor:
    """The result of `select_blocks`, from every rank's candidates for the same heads: `[world, heads, rows, k, 2]`."""
    return dispatch.run(op.MERGE_BEST_BLOCKS, op.MergeBestBlocks(candidates), out, implementation, copy)
