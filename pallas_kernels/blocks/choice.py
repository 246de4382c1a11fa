"""The kernels that choose among scored blocks: within one rank, and among all ranks' candidates.

A candidate is two words: its score's bits, then its id, or -1 if there is none.
"""

import dataclasses

import numpy as np

from pallas_kernels.blocks.queries import of_head
from pallas_kernels.blocks.shard import Shard
from pallas_kernels.gpu import lanes
from pallas_kernels.gpu.kernel import Block
from pallas_kernels.gpu.memory import Global
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.topk import select
from pallas_kernels.topk.config import Config
from pallas_kernels.topk.keys import ABSENT, Row, to_keys

MAX_MERGED = 1024
"""Candidates of all ranks for one row and head."""

_FLOAT = np.dtype(np.float32)


def _members(candidates: Global) -> list[Global]:
    """`[rows, k, 2]` as its scores and its ids."""
    ids = Global(candidates.at(0, 0, 1), candidates.dtype, candidates.shape[:2], candidates.strides[:2], False)
    return [dataclasses.replace(ids, base=candidates.base, dtype=_FLOAT), ids]


def choose_blocks(
    block: Block,
    *,
    scores: Global,
    shard: Shard,
    out: Global,
    heads: int,
    local_heads: int,
    replicas: int,
    k: int,
    follows_scorer: bool,
    config: Config,
) -> None:
    """A cluster for each row and head writes ids; or, unless it follows the scorer in one op, candidates."""
    row = lanes.divide(block.index, heads)
    head = block.index - row * heads
    select.prepare(block, config)
    if not follows_scorer:  # The scorer admits the next kernel only after its own wait.
        shard.lengths.at(row).prefetch(where=row < shard.rows)
        lanes.await_previous_kernel()
    shard = shard.opened()
    columns = lanes.least(shard.columns(shard.length(row)), scores.shape[-1])
    if follows_scorer:
        lanes.await_previous_kernel()
    lanes.admit_next_kernel()
    mine = of_head(scores, head, local_heads)
    if follows_scorer:
        outputs = [out[head]]
    else:
        source = lanes.divide(head, local_heads)
        copies = [out[source * replicas + i] for i in range(replicas)] if len(scores.shape) == 4 else [out]
        outputs = [x for copy in copies for x in _members(copy[head - source * local_heads])]

    def words(picks: list[Value], exist: list[Value]) -> list[list[Value]]:
        if follows_scorer:
            return [picks]
        values = [mine.at(row, pick).load(4, where=where)[0] for pick, where in zip(picks, exist, strict=True)]
        return [values, list(map(shard.block, picks))] * replicas

    def finish(picks: select.Picks) -> None:
        select.write(picks, k, row, outputs, words)

    keys = dataclasses.replace(Row.window(mine, row, 0, columns), lowest_is_absent=True)
    select.select(block, config, k, keys, None, finish)


def merge_words(world: int, k: int) -> dict[str, int]:
    return {"candidates": -(-world * k // 8) * 16, "winners": -(-k // 4) * 4}


def merge_blocks(block: Block, *, candidates: Global, out: Global, heads: int, world: int, k: int) -> None:
    """A thread for each candidate counts those that beat it; a thread for each winner, those with a lower id."""
    thread, count, sizes = block.thread, world * k, merge_words(world, k)
    listed, winners = block.shared.candidates, block.shared.winners
    row = lanes.divide(block.index, heads)
    head, source = block.index - row * heads, lanes.divide(thread, k)
    winners.store(thread, lanes.INT_MAX, where=thread < sizes["winners"])
    lanes.await_previous_kernel()
    lanes.admit_next_kernel()
    pointer = candidates.at(source, head, row, thread - source * k)
    exists = (thread < count) & (row < candidates.shape[2])
    score, id_ = (pointer.load(4, offset=i * candidates.strides[4], where=exists, other=-1)[0] for i in (0, 1))
    real = lanes.below(id_, lanes.INT_MAX)
    key = lanes.pick(real, to_keys(score, _FLOAT)[0], ABSENT)
    listed.store(2 * thread, key, id_, where=2 * thread < sizes["candidates"])
    lanes.sync_block()

    def precedes(other: Value, mine: Value, index: Value) -> Value:
        """Repeated ids, which no rank of ours produces, still get places of their own."""
        return (other < mine) | (other == mine) & (index < thread)

    def beaten(first: Value, total: Value) -> Value:
        words = [word for i in range(0, 16, 4) for word in listed.load(2 * first + i, 4)]
        for i, (other, other_id) in enumerate(zip(words[::2], words[1::2], strict=True)):
            total += lanes.pick((other > key) | (other == key) & precedes(other_id, id_, first + i), 1, 0)
        return total

    place = lanes.repeat(0, count, 8, beaten, lanes.i32(0))
    winners.store(place, id_, where=real & (place < k))
    lanes.sync_block()
    (mine,) = winners.load(lanes.least(thread, k - 1))

    def lower(first: Value, total: Value) -> Value:
        return total + sum(lanes.pick(precedes(x, mine, first + i), 1, 0) for i, x in enumerate(winners.load(first, 4)))

    place, written = lanes.repeat(0, k, 4, lower, lanes.i32(0)), row < out.shape[1]
    out.at(head, row, place).store(4, [lanes.pick(mine == lanes.INT_MAX, -1, mine)], where=written & (thread < k))

    @lanes.for_each(k + thread, lanes.pick(written, out.shape[2], 0), merge_threads(world, k))
    def _(column: Value) -> None:
        out.at(head, row, column).store(4, [-1])


def merge_threads(world: int, k: int) -> int:
    return -(-world * k // 128) * 128
