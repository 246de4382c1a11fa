"""The kernel that scores blocks for many rows of a request. Bound by the tensor cores, and by L2.

A thread block is one warpgroup. It takes a group of up to 128 queries, which stay in shared memory as the right
operand, and a stretch of that group's columns. Each of its four warps streams a quarter of the stretch as `scorer`
does, and the four multiply together. Products are summed in `scorer`'s order, so a maximum has the same bits.

Shared memory:
    queries   256 bytes each, in the tensor cores' layout
    lengths   a word for each query: how many keys its row sees
    keys      each warp's stages
"""

import functools
from typing import Any, NamedTuple

import jax
from jax import lax

from pallas_kernels import schedule, tables
from pallas_kernels.blocks import pooling, stream
from pallas_kernels.blocks.config import WARPS, Config
from pallas_kernels.blocks.queries import Queries
from pallas_kernels.blocks.rule import Rule, fill_unseen, hide
from pallas_kernels.blocks.shard import DIM, Shard
from pallas_kernels.blocks.stream import CHUNK, KeyStream
from pallas_kernels.gpu import floats, lanes, tensor_core
from pallas_kernels.gpu.floats import Floats
from pallas_kernels.gpu.kernel import Block
from pallas_kernels.gpu.memory import Global, Shared
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.groups import Group, Groups
from pallas_kernels.records import Table

_ROW_BITS = 7
"""Enough to number a group's rows."""
_ALL_LANES = -1


class _Extent(NamedTuple):
    """Of a group's rows."""

    shortest: Value
    longest: Value
    leader: Value
    """A longest row, whose line of the table serves them all."""


def _extent(shard: Shard, group: Group, most_rows: int, lane: Value) -> _Extent:
    rows = [start + lane for start in range(0, most_rows, 32)]
    rows = [lanes.least(row, group.count - 1) for row in rows]
    lengths = [shard.length(group.first + row) for row in rows]
    best = lanes.warp_reduce("max", lanes.largest([n << _ROW_BITS | row for n, row in zip(lengths, rows, strict=True)]))
    shortest = -lanes.warp_reduce("max", lanes.largest([-n for n in lengths]))
    return _Extent(shortest, best >> _ROW_BITS, group.first + (best & 2**_ROW_BITS - 1))


def _stage_queries(block: Block, config: Config, queries: Queries, group: Group, keys: KeyStream) -> None:
    """The warps take the octets in turn. Queries past the group's last row are zeros that see no key."""
    lane, row = keys.lane, queries.split(block.thread)[0]
    octets = [start + (block.thread >> 5) for start in range(0, config.octets, WARPS)]
    length = lanes.pick(row < group.count, keys.shard.length(group.first + row), 0)
    fetched = queries.fetch(group, lane, octets, keys.keys.dtype)
    lanes.sync_block()  # The previous group's queries have been read.
    block.shared.lengths.store(block.thread, length)
    for octet, words in zip(octets, fetched, strict=True):
        for i, pair in enumerate(floats.widen_to_pairs(words, queries.array.dtype, queries.operand_dtype)):
            block.shared.queries.store(tensor_core.operand_index(8 * octet + (lane >> 2), i, lane & 3, DIM), pair)
    tensor_core.publish_operand()
    lanes.sync_block()  # The queries are staged.


def _products(block: Block, config: Config, queries: Queries, words: list[list[Value]], stored: Any) -> list[Floats]:
    """For each of this quad's four keys, its products with the lane's queries: two of each octet."""
    dtype = queries.operand_dtype
    results: list[Floats] = []
    for pair in (words[:2], words[2:]):
        top, bottom = (floats.widen_to_pairs(key, stored, dtype) for key in pair)
        results += map(Floats, tensor_core.dot_shared(top, bottom, block.shared.queries, 8 * config.octets, dtype))
    return results


def _score_columns(
    block: Block, config: Config, rule: Rule, queries: Queries, group: Group, shortest: Value, keys: KeyStream,
    first: Value, count: Value, scores: Global,
) -> None:  # fmt: skip
    """Scores columns `first` to `keys.stop`. Every warp goes through `count` of them, as they multiply together."""
    shard, lane, pool = keys.shard, keys.lane, pooling.POOLS[rule.score]
    each, words = stream.chunks_per_block(shard.block_size), stream.stage_words(keys.keys.dtype.itemsize)
    stages = block.shared.keys + (block.thread >> 5) * (config.stages * words)
    entries = keys.fetch_ahead(first * each, config.stages)
    lanes.sync_warp()  # The previous stretch's keys have been read.
    filled = keys.fill(first * each, entries, stages)
    _stage_queries(block, config, queries, group, keys)
    empty = jax.tree.map(lanes.i32, pool.empty(2 * config.octets))

    def finish(column: Value, state: pooling.State) -> pooling.State:
        """Every quad has all the scores, and writes those of every eighth octet."""
        pooled = pool.finish(state).words
        for start in range(0, config.octets, 8):
            for i in (0, 1):
                score, query = pooled[2 * start + i], 8 * start + 2 * lane + i
                for quad in range(1, 8):
                    score = lanes.pick(lane >> 2 == quad, pooled[2 * (start + quad) + i], score)
                score = rule.override(score, shard.block(column), shard.blocks(block.shared.lengths.load(query)[0]))
                row, head = queries.split(query)
                out = queries.of_head(scores, head).at(group.first + row, column)
                out.store(4, [score], where=(row < group.count) & (column < keys.stop))
        return empty

    def absorb(chunk: Value, visible: Value, words: list[list[Value]], state: pooling.State) -> pooling.State:
        products = _products(block, config, queries, words, keys.keys.dtype)

        def with_some_hidden() -> pooling.State:
            lengths = [n for i in range(config.octets) for n in block.shared.lengths.load(8 * i + 2 * (lane & 3), 2)]
            return pool.add(state, hide(list(map(rule.scaled, products)), keys, chunk, visible, lengths))

        def with_all_seen() -> pooling.State:
            """Scaling keeps the order, so only the largest product needs it."""
            wanted = [functools.reduce(floats.maximum, products)] if rule.score == "max" else products
            return pool.add(state, list(map(rule.scaled, wanted)))

        all_seen = (visible == _ALL_LANES) & (keys.start(chunk) + CHUNK <= shortest)
        pooled = lax.cond(all_seen, with_all_seen, with_some_hidden)
        column, within = keys.split(chunk)
        return lax.cond(within + CHUNK >= shard.block_size, lambda: finish(column, pooled), lambda: pooled)

    def read(stage: Shared) -> list[list[Value]]:
        """The products wait until the stage is refilled, which they would leave no registers for."""
        return [keys.read(stage, octet) for octet in range(CHUNK // 8)]

    keys.drain((first * each, (first + count) * each), stages, entries[-1], filled, read, absorb, empty)


def score_blocks_in_prefill(
    block: Block,
    *,
    queries: Queries,
    keys: Global,
    layer: Any,
    table: Table,
    shard: Shard,
    groups: Groups,
    rule: Rule,
    scores: Global,
    fill: bool,
    config: Config,
) -> None:
    lane, warp = block.thread & 31, lanes.warp_index(block.thread)
    lanes.await_previous_kernel()
    shard = shard.opened()
    pool, slots = stream.open_pool(keys, layer, table)

    def steps(length: Value) -> Value:
        """In a step each warp scores a column."""
        return lanes.divide_up(shard.columns(length), WARPS)

    def likely_steps(number: Value) -> Value:
        """Work is shared out by a group's first and last rows, which saves every block reading every length."""
        group = groups.get(number, shard.rows)
        ends = [shard.length(group.first + lanes.greatest(row, 0)) for row in (0, group.count - 1)]
        return lanes.pick(group.count > 0, lanes.greatest(steps(lanes.largest(ends)), 1), 0)

    def work(number: Value, likely: Value, first: Value, stop: Value) -> None:
        group = groups.get(number, shard.rows)
        extent = _extent(shard, group, groups.size, lane)
        count = lanes.pick(stop == likely, steps(extent.longest), stop) - first  # The last stretch takes any surplus.
        mine = first * WARPS + warp * count
        end = lanes.least(mine + count, shard.columns(extent.longest))
        my_keys = KeyStream(lane, pool, slots, shard, tables.Line.of(table, extent.leader), extent.longest, end)
        _score_columns(block, config, rule, queries, group, extent.shortest, my_keys, mine, count, scores)

    schedule.for_each_stretch(
        lane, block.index, config.blocks, groups.count(shard.rows), likely_steps, lambda n: n, work, 1
    )
    if fill:
        fill_unseen(lane, block.index * WARPS + warp, config.blocks * WARPS, queries, shard, scores)
