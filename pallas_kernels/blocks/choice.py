"""The kernels that choose among scored blocks: the result, or one rank's candidates for it.

A candidate is two words: its score's bits, then its id, or -1 if there is none.
"""

import dataclasses
from typing import Any

import numpy as np

from pallas_kernels import scalars
from pallas_kernels.blocks.queries import of_head
from pallas_kernels.blocks.rule import LOCAL
from pallas_kernels.blocks.shard import Shard
from pallas_kernels.gpu import lanes
from pallas_kernels.gpu.kernel import Block
from pallas_kernels.gpu.memory import Global
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.topk import select
from pallas_kernels.topk.config import Config
from pallas_kernels.topk.keys import Row
from pallas_kernels.topk.select import Mapper

_FLOAT = np.dtype(np.float32)


def _members(candidates: Global) -> list[Global]:
    """`[rows, k, 2]` as its scores and its ids."""
    ids = Global(candidates.at(0, 0, 1), candidates.dtype, candidates.shape[:2], candidates.strides[:2], False)
    return [dataclasses.replace(ids, base=candidates.base, dtype=_FLOAT), ids]


def _select(
    block: Block, config: Config, k: Value, scores: Row, row: Value, outputs: list[Global], words: Mapper
) -> None:
    scores = dataclasses.replace(scores, lowest_is_absent=True, ceiling=LOCAL)
    select.select(block, config, k, scores, None, lambda picks: select.write(picks, row, outputs, words))


def choose_blocks(
    block: Block, *, scores: Global, shard: Shard, out: Global, heads: int, k: Value, config: Config
) -> None:
    """A cluster for each row and head."""
    row = lanes.divide(block.index, heads)
    head = block.index - row * heads
    select.prepare(block, config)
    columns = shard.blocks(shard.length(row))  # The scorer admits this kernel only after its own wait.
    lanes.await_previous_kernel()
    _select(block, config, k, Row.window(scores[head], row, 0, columns), row, [out[head]], lambda picks, _: [picks])


def choose_candidates(
    block: Block,
    *,
    scores: Global,
    rank: Any,
    world: int,
    out: Global,
    heads: int,
    local_heads: int,
    replicas: int,
    k: Value,
    config: Config,
) -> None:
    """Likewise for one rank's scores, with a copy of the result for each of a head's replicas."""
    row = lanes.divide(block.index, heads)
    head = block.index - row * heads
    source = lanes.divide(head, local_heads)
    mine = of_head(scores, head, local_heads)
    copies = [out[source * replicas + i] for i in range(replicas)] if len(scores.shape) == 4 else [out]
    outputs = [x for copy in copies for x in _members(copy[head - source * local_heads])]
    select.prepare(block, config)
    lanes.await_previous_kernel()
    rank = scalars.read(rank)

    def words(picks: list[Value], exist: list[Value]) -> list[list[Value]]:
        values = [mine.at(row, pick).load(4, where=where)[0] for pick, where in zip(picks, exist, strict=True)]
        return [values, [pick * world + rank for pick in picks]] * replicas

    columns = lanes.pick(row < mine.shape[0], mine.shape[1], 0)
    _select(block, config, k, Row.window(mine, row, 0, columns), row, outputs, words)
