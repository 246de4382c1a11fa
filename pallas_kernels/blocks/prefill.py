"""The kernel that scores blocks for many rows of a request.

A CTA is one warpgroup. It takes a group of up to 128 queries, which stay in shared memory as the right operand, and a
stretch of that group's columns. Each of its four warps streams a quarter of the stretch as `scorer` does, and the four
multiply together. Products are summed in `scorer`'s order, so a maximum has the same bits.

Shared memory:
    keys       one or two stages for each warp    8 KiB each, or 4 for FP8
    lengths    a word for each query              how many keys its row sees
    queries    256 bytes each                     in the tensor cores' layout

It is bound by the tensor cores, and by L2.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
from jax import lax

from pallas_kernels import tables
from pallas_kernels.blocks import reduction, stream
from pallas_kernels.blocks.config import WARPS, Config
from pallas_kernels.blocks.queries import Queries
from pallas_kernels.blocks.rule import Rule, fill_unseen, hide
from pallas_kernels.blocks.shard import DIM, Shard
from pallas_kernels.blocks.stream import CHUNK, KeyStream
from pallas_kernels.gpu import eight_bit, floats, lanes, tensor_core
from pallas_kernels.gpu.floats import Floats
from pallas_kernels.gpu.kernel import Cta
from pallas_kernels.gpu.memory import Global, Shared
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.groups import Group, Groups
from pallas_kernels.records import Table
from pallas_kernels.scalars import Scalar
from pallas_kernels.schedule import Job, Schedule, Stretch

_ROW_BITS = 7
"""Enough to number a group's rows."""
_ALL_LANES = -1


def score_blocks_in_prefill(
    cta: Cta,
    *,
    queries: Queries,
    keys: Global,
    layer: Scalar | None,
    table: Table[Global],
    shard: Shard[Scalar],
    groups: Groups,
    rule: Rule,
    scores: Global,
    fill: bool,
    config: Config,
) -> None:
    lane, warp = cta.thread & 31, lanes.warp_index(cta.thread)
    lanes.await_previous_kernel()
    opened = shard.opened()
    pool, slots = stream.open_pool(keys, layer, table)

    def steps(length: Value) -> Value:
        """In a step each warp scores a column."""
        return lanes.divide_up(opened.columns(length), WARPS)

    def likely_steps(number: Value) -> Value:
        """Work is shared out by a group's first and last rows, which saves every CTA reading every length."""
        group = groups.get(number, opened.rows)
        ends = [opened.length(group.first + lanes.greatest(row, 0)) for row in (0, group.count - 1)]
        return lanes.pick(group.count > 0, lanes.greatest(steps(lanes.largest(ends)), 1), 0)

    schedule = Schedule(
        groups.count(opened.rows), job=lambda number: Job(likely_steps(number)), chunks=lambda likely: likely, gap=1
    )

    @schedule.for_each_stretch(lane, cta.index, config.ctas)
    def _(stretch: Stretch) -> None:
        group = groups.get(stretch.row, opened.rows)
        extent = _extent(opened, group, groups.size, lane)
        # The last stretch takes any surplus over the likely steps.
        count = lanes.pick(stretch.stop == stretch.length, steps(extent.longest), stretch.stop) - stretch.first
        first = stretch.first * WARPS + warp * count
        stop = lanes.least(first + count, opened.columns(extent.longest))
        mine = KeyStream(lane, pool, slots, opened, tables.Line.of(table, extent.leader), extent.longest, stop)
        _Scorer(cta, config, rule, queries, scores, group, mine).run(first, count, extent.shortest)

    if fill:
        fill_unseen(lane, cta.index * WARPS + warp, config.ctas * WARPS, queries, opened, scores)


class _Extent(NamedTuple):
    """Of a group's rows."""

    shortest: Value
    longest: Value
    leader: Value
    """A longest row, whose line of the table serves them all."""


def _extent(shard: Shard[Value], group: Group, most_rows: int, lane: Value) -> _Extent:
    rows = [start + lane for start in range(0, most_rows, 32)]
    rows = [lanes.least(row, group.count - 1) for row in rows]
    lengths = [shard.length(group.first + row) for row in rows]
    # With its row in the low bits, the greatest length also says whose it is.
    best = lanes.warp_reduce("max", lanes.largest([n << _ROW_BITS | row for n, row in zip(lengths, rows, strict=True)]))
    shortest = -lanes.warp_reduce("max", lanes.largest([-n for n in lengths]))
    return _Extent(shortest, best >> _ROW_BITS, group.first + (best & 2**_ROW_BITS - 1))


@dataclasses.dataclass(frozen=True)
class _Scorer:
    """What one warp does with its part of a stretch."""

    cta: Cta
    config: Config
    rule: Rule
    queries: Queries
    scores: Global
    group: Group
    keys: KeyStream

    def run(self, first: Value, count: Value, shortest: Value) -> None:
        """Scores columns `first` to `keys.stop`. Every warp goes through `count` of them, as they multiply together."""
        config, keys, reducer = self.config, self.keys, reduction.REDUCERS[self.rule.score]
        each, words = keys.chunks_per_column, stream.stage_words(keys.keys.dtype.itemsize)
        stages = self.cta.shared.keys + (self.cta.thread >> 5) * (config.stages * words)

        # Stage the queries while the first keys are on their way.
        entries = keys.look_ahead(first * each, config.stages)
        lanes.sync_warp()  # The previous stretch's keys have been read.
        flight = keys.start(first * each, entries, stages)
        self._stage_queries()
        empty = jax.tree.map(lanes.i32, reducer.empty(2 * config.octets))

        def read(stage: Shared) -> list[list[Value]]:
            """The products wait until the stage is refilled, which they would leave no registers for."""
            return [keys.read(stage, octet) for octet in range(CHUNK // 8)]

        def finish(column: Value, state: reduction.State) -> reduction.State:
            self._write_column(column, reducer.finish(state).words)
            return empty

        def absorb(chunk: Value, visible: Value, words: list[list[Value]], state: reduction.State) -> reduction.State:
            products = self._products(words)
            added = lax.cond(
                (visible == _ALL_LANES) & (keys.position(chunk) + CHUNK <= shortest),
                lambda: reducer.add(state, self._all_seen(products)),
                lambda: reducer.add(state, self._partly_hidden(products, chunk, visible)),
            )
            column, within = keys.split(chunk)
            return lax.cond(within + CHUNK >= keys.shard.block_size, lambda: finish(column, added), lambda: added)

        keys.drain(first * each, (first + count) * each, stages, flight, read, absorb, empty)

    def _stage_queries(self) -> None:
        """The warps take the octets in turn. Queries past the group's last row are zeros that see no key."""
        cta, queries, group, keys = self.cta, self.queries, self.group, self.keys
        lane, row = keys.lane, queries.split(cta.thread)[0]
        octets = [start + (cta.thread >> 5) for start in range(0, self.config.octets, WARPS)]
        length = lanes.pick(row < group.count, keys.shard.length(group.first + row), 0)
        fetched = queries.fetch(group, lane, octets, keys.keys.dtype)
        lanes.sync_cta()  # The previous group's queries have been read.
        cta.shared.lengths.store(cta.thread, length)
        for octet, words in zip(octets, fetched, strict=True):
            for i, pair in enumerate(eight_bit.widen_to_pairs(words, queries.array.dtype, queries.operand_dtype)):
                cta.shared.queries.store(tensor_core.operand_index(8 * octet + (lane >> 2), i, lane & 3, DIM), pair)
        tensor_core.publish_operand()
        lanes.sync_cta()  # The queries are staged.

    def _products(self, words: list[list[Value]]) -> list[Floats]:
        """For each of this quad's four keys, its products with the lane's queries: two of each octet."""
        dtype, right = self.queries.operand_dtype, self.cta.shared.queries
        results: list[Floats] = []
        for pair in (words[:2], words[2:]):
            top, bottom = (eight_bit.widen_to_pairs(key, self.keys.keys.dtype, dtype) for key in pair)
            results += map(Floats, tensor_core.dot_shared(top, bottom, right, 8 * self.config.octets, dtype))
        return results

    def _all_seen(self, products: list[Floats]) -> list[Floats]:
        """Scaling keeps the order, so for a maximum only the largest product needs it."""
        wanted = [functools.reduce(floats.maximum, products)] if self.rule.score == "max" else products
        return list(map(self.rule.scaled, wanted))

    def _partly_hidden(self, products: list[Floats], chunk: Value, visible: Value) -> list[Floats]:
        staged, lane = self.cta.shared.lengths, self.keys.lane
        lengths = [n for octet in range(self.config.octets) for n in staged.load(8 * octet + 2 * (lane & 3), 2)]
        return hide(list(map(self.rule.scaled, products)), self.keys, chunk, visible, lengths)

    def _write_column(self, column: Value, scores: list[Value]) -> None:
        """Every quad has all the scores, and writes those of every eighth octet."""
        lane, shard, lengths = self.keys.lane, self.keys.shard, self.cta.shared.lengths
        for start in range(0, self.config.octets, 8):
            for i in (0, 1):
                score, query = scores[2 * start + i], 8 * start + 2 * lane + i
                for quad in range(1, 8):
                    score = lanes.pick(lane >> 2 == quad, scores[2 * (start + quad) + i], score)
                score = self.rule.override(score, shard.block(column), shard.blocks(lengths.load(query)[0]))
                row, head = self.queries.split(query)
                out = self.queries.of_head(self.scores, head).at(self.group.first + row, column)
                out.store(4, [score], where=(row < self.group.count) & (column < self.keys.stop))
