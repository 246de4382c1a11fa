"""The kernel that chooses among all ranks' candidates. They are few, so each finds its place by counting."""

import dataclasses

import numpy as np

from pallas_kernels.gpu import lanes
from pallas_kernels.gpu.kernel import Block, bucket
from pallas_kernels.gpu.memory import Global
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.topk.keys import ABSENT, to_keys

MAX_CANDIDATES = 1024
"""For one row and head."""


@dataclasses.dataclass(frozen=True)
class Config:
    world: int
    k: int

    @property
    def padded(self) -> int:
        return max(bucket(self.world * self.k), 32)

    @property
    def threads(self) -> int:
        return min(4 * self.padded, MAX_CANDIDATES)

    @property
    def shared_words(self) -> dict[str, int]:
        return {"candidates": 2 * self.padded, "winners": -(-self.k // 4) * 4}


def _precedes(other: Value, other_index: Value, mine: Value, index: Value) -> Value:
    """By id. Repeated ids, which no rank of ours produces, still get places of their own."""
    return (other < mine) | (other == mine) & (other_index < index)


def merge_blocks(block: Block, *, candidates: Global, out: Global, heads: int, config: Config) -> None:
    """Up to four threads count the candidates that beat one; then a thread for each winner, those with a lower id."""
    thread, k, helpers = block.thread, config.k, config.threads // config.padded
    listed, winners = block.shared.candidates, block.shared.winners
    row, index, helper = lanes.divide(block.index, heads), lanes.divide(thread, helpers), thread & (helpers - 1)
    head, source = block.index - row * heads, lanes.divide(index, k)
    winners.store(thread, lanes.INT_MAX, where=thread < config.shared_words["winners"])
    pointer = candidates.at(source, head, row, index - source * k)
    exists = (source < config.world) & (row < candidates.shape[2])
    lanes.await_previous_kernel()
    score, id_ = (pointer.load(4, offset=i * candidates.strides[4], where=exists, other=-1)[0] for i in (0, 1))
    real = lanes.below(id_, lanes.INT_MAX)
    key = lanes.pick(real, to_keys(score, np.dtype(np.float32))[0], ABSENT)
    listed.store(2 * index, key, id_, where=helper == 0)
    lanes.sync_block()

    def beaten(first: Value, total: Value) -> Value:
        pairs = [first + 2 * helpers * i for i in range(4)]
        for pair, words in zip(pairs, [listed.load(2 * pair, 4) for pair in pairs], strict=True):
            for i, (other, other_id) in enumerate((words[:2], words[2:])):
                total += lanes.pick((other > key) | (other == key) & _precedes(other_id, pair + i, id_, index), 1, 0)
        return total

    place = lanes.repeat(2 * helper, config.padded, 8 * helpers, beaten, lanes.i32(0))
    for bit in range(helpers.bit_length() - 1):
        place += lanes.shuffle_xor(place, 1 << bit)
    winners.store(place, id_, where=real & (place < k) & (helper == 0))
    lanes.sync_block()

    @lanes.for_each(thread, lanes.pick(row < out.shape[1], out.shape[2], 0), config.threads)
    def _(column: Value) -> None:
        (mine,) = winners.load(lanes.least(column, k - 1))

        def lower(first: Value, total: Value) -> Value:
            others = enumerate(winners.load(first, 4))
            return total + sum(lanes.pick(_precedes(x, first + i, mine, column), 1, 0) for i, x in others)

        place = lanes.pick(column < k, lanes.repeat(0, k, 4, lower, lanes.i32(0)), column)
        out.at(head, row, place).store(4, [lanes.pick((column < k) & (mine != lanes.INT_MAX), mine, -1)])
