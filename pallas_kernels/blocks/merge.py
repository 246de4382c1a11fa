"""The kernel that chooses among all ranks' candidates. They are few, so each finds its place by counting.

A CTA takes each row and head. Up to four threads count the candidates that beat one. Then a thread for each winner
counts the winners with a lower id.

Shared memory, in words:
    candidates    2 each    an ordinal and an id
    winners       k         ids, from best to worst

It is bound by the latency of one read and two barriers.
"""

import dataclasses
import operator

import numpy as np

from pallas_kernels.gpu import lanes
from pallas_kernels.gpu.buffer import bucket
from pallas_kernels.gpu.kernel import Cta
from pallas_kernels.gpu.memory import Global, Pointer
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.topk.ordinals import ABSENT, to_ordinals

MAX_CANDIDATES = 1024
"""For one row and head."""
_NO_WINNER = lanes.INT_MAX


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


def merge_blocks(cta: Cta, *, candidates: Global, out: Global, heads: int, config: Config) -> None:
    thread, k, helpers = cta.thread, config.k, config.threads // config.padded
    listed, winners = cta.shared.candidates, cta.shared.winners
    row, index, helper = lanes.divide(cta.index, heads), lanes.divide(thread, helpers), thread & (helpers - 1)
    head, source = cta.index - row * heads, lanes.divide(index, k)
    winners.store(thread, _NO_WINNER, where=thread < config.shared_words["winners"])
    pointer = candidates.at(source, head, row, index - source * k)
    exists = (source < config.world) & (row < candidates.shape[2])
    lanes.await_previous_kernel()

    # List the candidates.
    score = pointer.load(4, where=exists, other=-1)[0]
    id_ = _id_beside(pointer, candidates, exists)
    is_real = lanes.below(id_, _NO_WINNER)
    ordinal = lanes.pick(is_real, to_ordinals(score, np.dtype(np.float32))[0], ABSENT)
    listed.store(2 * index, ordinal, id_, where=helper == 0)
    lanes.sync_cta()  # The list is complete.

    # A candidate's place among the winners is the number that beat it.
    def count_better(first: Value, total: Value) -> Value:
        pairs = [first + 2 * helpers * i for i in range(4)]
        for pair, words in zip(pairs, [listed.load(2 * pair, 4) for pair in pairs], strict=True):
            for i, (other, other_id) in enumerate((words[:2], words[2:])):
                is_better = (other > ordinal) | (other == ordinal) & _precedes(other_id, pair + i, id_, index)
                total += lanes.pick(is_better, 1, 0)
        return total

    place = lanes.repeat(2 * helper, config.padded, 8 * helpers, count_better, lanes.ZERO)
    place = lanes.across(lanes.among(helpers), operator.add, place)
    winners.store(place, id_, where=is_real & (place < k) & (helper == 0))
    lanes.sync_cta()  # The winners are known.

    # A winner's place in the result is the number with a lower id. Surplus columns get their padding.
    @lanes.for_each(thread, lanes.pick(row < out.shape[1], out.shape[2], 0), config.threads)
    def _(column: Value) -> None:
        (mine,) = winners.load(lanes.least(column, k - 1))

        def count_lower(first: Value, total: Value) -> Value:
            others = enumerate(winners.load(first, 4))
            return total + sum(lanes.pick(_precedes(x, first + i, mine, column), 1, 0) for i, x in others)

        place = lanes.pick(column < k, lanes.repeat(0, k, 4, count_lower, lanes.ZERO), column)
        out.at(head, row, place).store(4, [lanes.pick((column < k) & (mine != _NO_WINNER), mine, -1)])


def _id_beside(score: Pointer, candidates: Global, where: Value) -> Value:
    """The last axis has its stride compiled in only if it is contiguous."""
    if isinstance(stride := candidates.strides[-1], int):
        return score.load(4, offset=stride, where=where, other=-1)[0]
    return score.advance(stride).load(4, where=where, other=-1)[0]


def _precedes(other: Value, other_index: Value, mine: Value, index: Value) -> Value:
    """By id. Repeated ids, which no rank of ours produces, still get places of their own."""
    return (other < mine) | (other == mine) & (other_index < index)
