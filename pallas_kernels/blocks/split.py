"""`select_blocks` over several ranks: whether to split, and the steps between the collectives.

The checks and the choice depend only on what all ranks share, and precede the first collective.
"""

from typing import Any, NamedTuple

from pallas_kernels import checks, tables
from pallas_kernels.blocks import config, merge, op
from pallas_kernels.blocks.scoring import Scorer, check_heads, check_world
from pallas_kernels.blocks.shard import DIM
from pallas_kernels.gpu.buffer import Buffer
from pallas_kernels.op import Frontend, checked, fill, members
from pallas_kernels.ranks import Ranks

_BYTES_PER_US = 3.0e6
_USUAL_LENGTH = 131072


class Splitting(NamedTuple):
    """The arguments of `select_blocks` that concern only ranks."""

    split: bool | None
    replicas: int
    expected_length: int | None


def _overhead_us(world: int) -> float:
    """Two collectives, as SGLang measured them between H200s at 4 and 8 ranks, and one more kernel."""
    return (45 if world > 4 else 36) + 3


def _pays(call: op.SelectBlocks[Buffer], world: int, heads: int, expected_length: int | None) -> bool:
    """Whether the reads that splitting saves take longer than what it adds."""
    length = min(tables.capacity(call.table), expected_length or _USUAL_LENGTH)
    scan_us = length * DIM * call.keys.dtype.itemsize / _BYTES_PER_US
    whole, split = (Scorer(call).key_reads(n) * scan_us for n in (call.q.shape[1], heads))
    return bool(whole - split / world > _overhead_us(world))


def _splits(call: op.SelectBlocks[Buffer], ranks: Ranks, splitting: Splitting) -> bool:
    split, replicas, expected_length = splitting
    check_world(ranks.rank if isinstance(ranks.rank, int) else 0, ranks.world, replicas)
    if expected_length is not None:
        checks.integer("expected_length", expected_length, 1, checks.MAX_WIDTH)
    rows, heads = call.q.shape[0], call.q.shape[1] * ranks.world // replicas
    if split is None:
        fits = ranks.world * call.k <= merge.MAX_CANDIDATES and heads <= config.MAX_QUERIES
        split = fits and _pays(call, ranks.world, heads, expected_length)
    checks.flag("split", split)
    if split:
        checks.aligned("keys", Scorer(call).pool())
        op.check_merged("k", ranks.world, call.k)
        check_heads("q", heads)
    return bool(split and rows)


def select(
    frontend: Frontend, call: op.SelectBlocks, splitting: Splitting, ranks: Ranks | None, out: object = None
) -> Any:
    if ranks is None and (splitting.split or splitting.replicas != 1):
        name = "split" if splitting.split else "replicas"
        raise ValueError(f"{name} needs ranks: pass axis_name, or group from torch")
    if ranks is None or not _splits(checked(frontend, op.SELECT_BLOCKS, call, out), ranks, splitting):
        return frontend.run(op.SELECT_BLOCKS, call, out)
    rank, world, replicas = ranks.rank, ranks.world, splitting.replicas
    changes = dict(q=ranks.all_gather(call.q), rank=rank, world=world, replicas=replicas, skip_up_to=call.k)
    scores = frontend.run(op.BLOCK_SCORES, fill(op.BlockScores, members(call) | changes))
    best = frontend.run(op.LOCAL_BEST_BLOCKS, op.LocalBestBlocks(scores, call.k, rank, world, replicas))
    return frontend.run(op.MERGE_BEST_BLOCKS, op.MergeBestBlocks(ranks.all_to_all(best)), out)
