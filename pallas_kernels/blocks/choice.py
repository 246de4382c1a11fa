"""The kernels that choose among scored blocks: the result, or one rank's candidates for it.

A CTA or a cluster takes each row and head. Both kernels call `topk.select`, which has the shared memory and the limits.
A candidate is two words: its score's bits, then its id, or -1 if there is none.
"""

import dataclasses

import numpy as np

from pallas_kernels import scalars
from pallas_kernels.blocks.queries import of_head
from pallas_kernels.blocks.rule import LOCAL
from pallas_kernels.blocks.shard import Shard
from pallas_kernels.gpu import lanes
from pallas_kernels.gpu.kernel import Cta
from pallas_kernels.gpu.memory import Global
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.topk import select
from pallas_kernels.topk.config import Config
from pallas_kernels.topk.ordinals import Row
from pallas_kernels.topk.output import Destination


def choose_blocks(
    cta: Cta, *, scores: Global, shard: Shard[scalars.Scalar], out: Global, heads: int, k: Value, config: Config
) -> None:
    row = lanes.divide(cta.index, heads)
    head = cta.index - row * heads
    select.prepare(cta, config)
    opened = shard.opened()
    columns = opened.columns(opened.length(row))  # The scorer admits this kernel only after its own wait.
    lanes.await_previous_kernel()
    select.select(cta, config, k, _row(scores[head], row, columns), None, Destination(row, [out[head]]))


def choose_candidates(
    cta: Cta,
    *,
    scores: Global,
    rank: scalars.Scalar,
    world: int,
    out: Global,
    heads: int,
    local_heads: int,
    replicas: int,
    k: Value,
    config: Config,
) -> None:
    """With a copy of the result for each of a head's replicas."""
    row = lanes.divide(cta.index, heads)
    head = cta.index - row * heads
    source = lanes.divide(head, local_heads)
    mine = of_head(scores, head, local_heads)
    copies = [out[source * replicas + i] for i in range(replicas)] if len(scores.shape) == 4 else [out]
    outputs = [x for copy in copies for x in _scores_and_ids(copy[head - source * local_heads])]
    select.prepare(cta, config)
    lanes.await_previous_kernel()
    first_id = scalars.read(rank)

    def words(picks: list[Value], exist: list[Value]) -> list[list[Value]]:
        values = [mine.at(row, pick).load(4, where=where)[0] for pick, where in zip(picks, exist, strict=True)]
        return [values, [pick * world + first_id for pick in picks]] * replicas

    columns = lanes.pick(row < mine.shape[0], mine.shape[1], 0)
    select.select(cta, config, k, _row(mine, row, columns), None, Destination(row, outputs, words))


def _row(scores: Global, row: Value, columns: Value) -> Row:
    return dataclasses.replace(Row.of(scores, row, 0, columns), lowest_is_absent=True, ceiling=LOCAL)


def _scores_and_ids(candidates: Global) -> list[Global]:
    """Of `[rows, k, 2]`."""
    shape, strides, ids = candidates.shape[:2], candidates.strides[:2], candidates.at(0, 0, 1)
    return [
        Global(candidates.base, np.dtype(np.float32), shape, strides, aligned=False),
        Global(ids, candidates.dtype, shape, strides, aligned=False),
    ]
