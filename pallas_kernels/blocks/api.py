"""The block indexer's public JAX functions. Docstrings are the contracts, for `bridge` and `reference` too."""

from collections.abc import Hashable
from typing import Literal

import jax

from pallas_kernels import dispatch, ranks
from pallas_kernels.blocks import op
from pallas_kernels.blocks.split import Splitting, select
from pallas_kernels.op import Implementation
from pallas_kernels.records import Table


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
    score: Literal["max", "lse"] = "max",
    scale: float | None = None,
    rows_per_request: int = 1,
    row_starts: jax.Array | None = None,
    layer: int | jax.Array | None = None,
    axis_name: Hashable | None = None,
    replicas: int = 1,
    split: bool | None = None,
    expected_length: int | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """The best `k` blocks of each row's visible keys, for each head.

    With `x = scale * log2(e) * (q . key)`, a block scores the largest `x` of its visible keys, or `log2(sum(2 ** x))`.
    A key whose line, table entry or layer lies outside its array is invisible; a block needs one that is not.

    Args:
        q: bfloat16, float16, float8_e4m3fn or float8_e5m2 `[rows, heads, 128]`.
        keys: `[slots, 128]` or `[slots, 1, 128]`, of the dtype of `q`, or FP8 under a 16-bit `q`. Under a
            `PageTable` they may be `[pages, page_size, 128]`.
        table: Maps each row's keys to slots. It covers at most 16,384 blocks.
        lengths: `[rows]`; the number of visible keys, cut to the capacity. Negative means 0.
        init_blocks: The first this many blocks score 1e30, unless they are local too.
        local_blocks: The last this many score 1e29. Both kinds take places among the `k`.
        scale: The product of the softmax, query and key scales; by default `128 ** -0.5`.
        rows_per_request: Promises that each run of this many rows has the same keys, which are then read once.
        row_starts: The same for ragged runs: ascending `[requests + 1]`, from 0. Rows past the last are each alone.
        layer: The index into a leading layer axis of `keys`, if it has one.
        axis_name: An axis of the surrounding `shard_map` whose devices have heads of their own in `q`, and all the
            other arguments in common. They may then share the reading of the keys; the result is the same.
        replicas: Each run of this many devices has the same heads.
        split: Whether to share the reading. By default, if that is likely to be faster, judging by shapes alone.
        expected_length: The mean length which that judgement assumes; by default the capacity, up to 131,072.

    Returns:
        int32 `[heads, rows, k]` block ids, ascending, then -1.
    """
    call = op.SelectBlocks(
        q, keys, table, lengths, block_size, init_blocks, local_blocks, score, scale,
        rows_per_request, row_starts, layer, k,
    )  # fmt: skip
    splitting = Splitting(split, replicas, expected_length)
    return select(dispatch.Frontend(implementation), call, splitting, ranks.along(axis_name))


def block_scores(
    q: jax.Array,
    keys: jax.Array,
    table: Table[jax.Array],
    lengths: jax.Array,
    *,
    block_size: int = 128,
    init_blocks: int = 0,
    local_blocks: int = 1,
    score: Literal["max", "lse"] = "max",
    scale: float | None = None,
    rank: int | jax.Array = 0,
    world: int = 1,
    replicas: int = 1,
    skip_up_to: int = 0,
    rows_per_request: int = 1,
    row_starts: jax.Array | None = None,
    layer: int | jax.Array | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """The scores that `select_blocks`, whose arguments it takes, chooses by: all of them, or one rank's.

    A block with no visible key gets -inf, and no other does: a product that is NaN or -inf counts as the lowest float.

    Args:
        q: `[rows, heads, 128]`, or every rank's, gathered as `[world, rows, heads, 128]`.
        rank: Column `j` is block `j * world + rank`.
        replicas: Of a gathered `q`, only every this many ranks' queries are scored.
        skip_up_to: A row of at most this many blocks scores 0 where not forced, which saves reading keys. Pass `k`.

    Returns:
        float32 `[heads, rows, ceil(blocks / world)]`; for a gathered `q`, behind an axis of `world // replicas`.
    """
    call = op.BlockScores(
        q, keys, table, lengths, block_size, init_blocks, local_blocks, score, scale,
        rows_per_request, row_starts, layer, rank, world, replicas, skip_up_to,
    )  # fmt: skip
    return dispatch.run(op.BLOCK_SCORES, call, implementation)


def local_best_blocks(
    scores: jax.Array,
    *,
    k: int = 16,
    rank: int | jax.Array = 0,
    world: int = 1,
    replicas: int = 1,
    implementation: Implementation = None,
) -> jax.Array:
    """One rank's candidates: the best `k` of its `block_scores` that are above -inf. `world * k` is at most 1024.

    Returns int32 `[heads, rows, k, 2]`, a score's bits and a block id, by ascending id and then with id -1. From
    the scores of a gathered `q` it is `[world, heads, rows, k, 2]`, of which part `i` is to be sent to rank `i`.
    """
    return dispatch.run(op.LOCAL_BEST_BLOCKS, op.LocalBestBlocks(scores, k, rank, world, replicas), implementation)


def merge_best_blocks(candidates: jax.Array, *, implementation: Implementation = None) -> jax.Array:
    """The result of `select_blocks`, from every rank's candidates for the same heads: `[world, heads, rows, k, 2]`."""
    return dispatch.run(op.MERGE_BEST_BLOCKS, op.MergeBestBlocks(candidates), implementation)
