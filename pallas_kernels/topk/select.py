"""Selects the best `k` of one row inside a kernel, and writes the results.

A long row is not ranked whole. Its best `k` positions lie in the `k` groups with the best maxima, ties included,
because groups are consecutive and tie to the lower index too. So the maxima are ranked first, then those groups,
which a cluster shares out afresh because they often lie together.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.gpu import lanes, packed
from pallas_kernels.gpu.kernel import Block
from pallas_kernels.gpu.memory import Global, Shared
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.topk import collect, cut
from pallas_kernels.topk.config import Config
from pallas_kernels.topk.keys import LOWEST, Row
from pallas_kernels.topk.maxima import reduce_locally
from pallas_kernels.topk.team import Keys, Team

_STAGE = cut.WORDS + collect.WORDS

type Mapper = Callable[[list[Value], list[Value]], Sequence[Sequence[Value] | None]]
"""`map(picks, which of them exist)` gives, for each output, the word to store for each pick."""


@dataclasses.dataclass(frozen=True)
class Picks:
    """A block's share of a row's winners."""

    team: Team
    winners: collect.Winners
    position: Callable[[Value], Value]
    """The position of the block's i-th winner."""


def resources(config: Config, most_k: int = 0) -> dict[str, Any]:
    """What the launch of a kernel that calls `select` must ask for. `most_k` is for a second selection's."""
    stages, k = 2 if config.group else 1, config.most_k
    words = {"stages": stages * _STAGE}
    if config.fused:
        words["maxima"] = config.longest // (config.group * config.cluster)
    if config.group and config.cluster > 1:
        words["dealt"] = -(-k // config.cluster) + 1
    words |= {"winners": max(k, most_k)} | ({"groups": k} if config.group else {})
    return dict(threads=config.threads, cluster=config.cluster, shared=words)


def prepare(block: Block, config: Config) -> None:
    """Call once, first. It needs no input, so it can overlap the previous kernel."""
    for stage in range(2 if config.group else 1):
        cut.prepare(block.thread, config.threads, block.shared.stages + stage * _STAGE)
    lanes.sync_block()


def select(
    block: Block, config: Config, k: Value, scores: Row, maxima: Row | None, finish: Callable[[Picks], None]
) -> None:
    """Calls `finish` in each block that took part. `maxima`, unless fused, counts groups from the scores' base."""
    key_format = cut.KeyFormat.of(scores.dtype.name, scores.ceiling)
    grouped = bool(config.group) and scores.end > config.direct
    length = lanes.pick(grouped, lanes.divide_up(scores.end, config.group or 1), scores.end)
    alone, most_k, stretch = config.resident, config.most_k, -(-config.most_k // config.cluster)
    spread = config.cluster > 1 and (scores.end if config.fused else length) > alone
    team = Team(block, config, spread, lanes.warp_index(block.thread))

    def most(longest: int) -> int:
        return -(-max(min(longest, alone), -(-longest // config.cluster)) // 8)

    def rank(keys: Keys, stage: int, floor: Value, all_win: Value, into: Shared) -> tuple[Value, collect.Winners]:
        memory = block.shared.stages + stage * _STAGE
        all_win = all_win if team.spread is False else all_win & ~team.spread  # Blocks learn their places by counting.
        found = cut.find(team, keys, memory, key_format, k, floor, all_win if most_k else True)
        return found.low, collect.collect(team, keys, memory + cut.WORDS, found, k, into)

    def run() -> None:
        first, count = team.part(lanes.divide_up(length, 8))
        floor, bound, per_group = LOWEST, most(config.longest), config.group // 8
        if config.group:

            def best_groups() -> tuple[Value, Value]:
                if maxima is None:
                    load = reduce_locally(block, config.threads, scores, config.group, first, count)
                else:
                    load = lambda octets, wanted: maxima.load([first + octet for octet in octets], wanted)  # noqa: E731
                keys = Keys(team, load, count, most(config.longest // config.group))
                low, groups = rank(keys, 1, LOWEST, length <= k, block.shared.groups)
                step = 8 * lanes.divide_up(lanes.divide_up(length, 8), config.cluster)
                deal = lambda: team.deal(block.shared.groups, *groups[1:], most_k, step, block.shared.dealt)  # noqa: E731
                return low, team.either(deal, lambda: groups.count) * per_group

            floor, count = lax.cond(grouped, best_groups, lambda: (lanes.i32(LOWEST), count))
            bound = max(most(config.direct), (stretch if config.fused else most_k) * per_group)

        def octet_of(index: Value) -> Value:
            if not config.group:
                return first + index
            nth, listed = lanes.divide(index, per_group), block.shared.groups
            if config.cluster > 1:
                listed = Shared(lanes.pick(team.spread, block.shared.dealt.address, listed.address))
            (group,) = listed.load(lanes.least(nth, lanes.pick(team.spread, stretch, most_k) - 1))
            return lanes.pick(grouped, (group - nth) * per_group + index, first + index)

        def position(i: Value) -> Value:
            (index,) = block.shared.winners.load(i)
            return octet_of(lanes.shift_right(index, 3)) * 8 + (index & 7) - scores.skew

        keys = Keys(team, lambda octets, wanted: scores.load(list(map(octet_of, octets)), wanted), count, bound)
        finish(Picks(team, rank(keys, 0, floor, scores.end <= k, block.shared.winners)[1], position))
        team.either(lanes.sync_cluster, lambda: None)  # No block may exit while another reads its histogram.

    if config.cluster == 1:
        run()
    else:
        pl.when(team.spread | (block.rank == 0))(run)


def write(picks: Picks, row: Value, outputs: Sequence[Global | None], words: Mapper, last: Value = -1) -> None:
    """Fills `row` of each output that has one: the picks, then `last` if it is not negative, then -1 or -inf."""
    block, config, threads = picks.team.block, picks.team.config, picks.team.config.threads
    count, before, total = picks.winners
    batch = min(-(-max(config.usual_k or config.most_k, 1) // threads), 4)  # The table reads of a batch overlap.

    def store(output: Global, column: Value, word: Value, where: Value) -> None:
        output.at(row, column).store(output.dtype.itemsize, [word], where=where & (row < output.shape[0]))

    @lanes.for_each(block.thread, count, batch * threads)
    def _(start: Value) -> None:
        indices = [start + i * threads for i in range(batch)]
        exist = [index < count for index in indices]
        results = words([picks.position(lanes.least(index, count - 1)) for index in indices], exist)
        for output, values in zip(outputs, results, strict=True):
            if output is not None and values is not None:
                for index, value, exists in zip(indices, values, exist, strict=True):
                    store(output, before + index, value, exists)

    for output in filter(None, outputs):
        padding = packed.NEGATIVE_INFINITY.get(output.dtype.name, -1)

        @lanes.for_each(total + block.thread, lanes.pick(block.rank == 0, output.shape[1], 0), threads)
        def _(column: Value, output: Global = output, padding: int = padding) -> None:
            store(output, column, lanes.pick((column == total) & (last >= 0), last, padding), True)
