"""The kernel that scores blocks. Bound by memory: it reads each key once for all heads and draft rows.

Each warp has its own stretch of blocks (`schedule`) and its own stages of shared memory (`stream`), so there is no
barrier. Keys are the tensor cores' left operand, and the queries stay in registers as the right one.

A small batch has fewer blocks than the GPU has warps, and waits for memory. There four warps form a team with one
stretch, each reads a quarter of every block, and their maxima meet in shared memory.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import schedule, tables
from pallas_kernels.blocks import pooling, stream
from pallas_kernels.blocks.config import MAX_QUERIES, WARPS, Config
from pallas_kernels.blocks.queries import Queries
from pallas_kernels.blocks.rule import UNSEEN, Rule, fill_unseen, hide
from pallas_kernels.blocks.shard import Shard
from pallas_kernels.blocks.stream import CHUNK, KeyStream
from pallas_kernels.gpu import floats, lanes, tensor_core
from pallas_kernels.gpu.floats import Floats
from pallas_kernels.gpu.kernel import Block
from pallas_kernels.gpu.memory import Global, Shared
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.groups import Group, Groups
from pallas_kernels.records import Table


def _products(keys: KeyStream, stage: Shared, right: list[list[Value]], dtype: np.dtype) -> list[Floats]:
    """For each of this quad's four keys, its products with the lane's queries."""
    results = []
    for octet in (0, 2):
        top, bottom = (floats.widen_to_pairs(keys.read(stage, octet + i), keys.keys.dtype, dtype) for i in (0, 1))
        halves = zip(*(tensor_core.dot(top, bottom, columns, dtype) for columns in right), strict=True)
        results += [Floats([word for pair in half for word in pair]) for half in halves]
    return results


def _best_of_team(keys: KeyStream, maxima: Shared, column: Value, mine: list[Value]) -> list[Value]:
    """Columns alternate between two places, so that one barrier for each is enough."""
    place = maxima + (column & 1) * (keys.team * MAX_QUERIES) + 2 * keys.lane
    place.store(keys.member * MAX_QUERIES, *mine)
    lanes.sync_block()  # Every member's maxima are there.
    return functools.reduce(floats.maximum, (Floats(place.load(i * MAX_QUERIES, 2)) for i in range(keys.team))).words


def _score_columns(
    config: Config, rule: Rule, queries: Queries, group: Group, keys: KeyStream, first: Value, stages: Shared,
    maxima: Shared | None, row_lengths: Value, write: Callable[[Value, Value, Value], None],
) -> None:  # fmt: skip
    """Scores columns `first` to `keys.stop`, calling `write(column, query of the group, score)`."""
    shard, lane, pool = keys.shard, keys.lane, pooling.POOLS[rule.score]
    each = keys.chunks_per_column
    entries = keys.fetch_ahead(first * each, config.stages)
    fetched = queries.fetch(group, lane, range(config.octets), keys.keys.dtype)
    (lanes.sync_block if maxima else lanes.sync_warp)()  # The previous stretch's keys and maxima have been read.
    filled = keys.fill(first * each, entries, stages)
    right = [floats.widen_to_pairs(x, queries.array.dtype, queries.operand_dtype) for x in fetched]
    mine = [8 * octet + 2 * (lane & 3) + i for octet in range(config.octets) for i in (0, 1)]
    lengths = [lanes.shuffle(row_lengths, queries.split(query)[0]) for query in mine * config.drafts]
    empty = jax.tree.map(lanes.i32, pool.empty(len(mine)))

    def finish(column: Value, state: pooling.State) -> pooling.State:
        """Every quad has all the scores, and writes those of one octet."""
        scores = pool.finish(state).words
        pair = scores[:2]
        for octet in range(1, config.octets):
            pair = [lanes.pick(lane >> 2 == octet, scores[2 * octet + i], pair[i]) for i in (0, 1)]
        for i, score in enumerate(_best_of_team(keys, maxima, column, pair) if maxima else pair):
            query = 2 * lane + i
            n = lanes.shuffle(row_lengths, queries.split(query)[0]) if config.drafts else keys.length
            write(column, query, rule.override(score, shard.block(column), shard.blocks(n)))
        return empty

    def absorb(chunk: Value, visible: Value, products: list[Floats], state: pooling.State) -> pooling.State:
        state = pool.add(state, hide(list(map(rule.scaled, products)), keys, chunk, visible, lengths))
        column, within = keys.split(chunk)
        return lax.cond(within + keys.team * CHUNK >= shard.block_size, lambda: finish(column, state), lambda: state)

    multiply = functools.partial(_products, keys, right=right, dtype=queries.operand_dtype)
    keys.drain((first * each, keys.stop * each), stages, entries[-1], filled, multiply, absorb, empty)


def _mark_columns(
    rule: Rule, queries: Queries, group: Group, keys: KeyStream, row_lengths: Value,
    write: Callable[[Value, Value, Value], None],
) -> None:  # fmt: skip
    """For rows too short to be scored, a lane to a block finds only whether any key is visible."""
    shard, columns = keys.shard, keys.shard.columns(keys.length)

    @lanes.for_each(0, columns, 32)
    def _(first: Value) -> None:
        column = lanes.least(first + keys.lane, columns - 1)
        visible = keys.first_visible(shard.block(column))

        @lanes.for_each(0, group.count * queries.heads)
        def _(query: Value) -> None:
            n = lanes.shuffle(row_lengths, queries.split(query)[0])
            score = rule.override(lanes.pick(visible < n, 0, UNSEEN), shard.block(column), shard.blocks(n))
            write(column, query, score)


def score_blocks(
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
    lane, warp, warps = block.thread & 31, lanes.warp_index(block.thread), config.blocks * WARPS
    index = warp * config.blocks + block.index  # Little work then still reaches every multiprocessor.
    member, maxima = (warp, block.shared.maxima) if config.team > 1 else (0, None)
    stages = block.shared.keys + warp * (config.stages * stream.stage_words(keys.dtype.itemsize))

    def share_out(shard: Shard, visit: Callable[[Group, KeyStream, Value, Value], None]) -> None:
        pool, slots = stream.open_pool(keys, layer, table)

        def work(number: Value, length: Value, first: Value, stop: Value) -> None:
            group = groups.get(number, shard.rows)
            lengths = shard.length(group.first + lane) if config.drafts else length
            line = tables.Line.of(table, groups.leader(group, lane, lengths))
            visit(group, KeyStream(lane, pool, slots, shard, line, length, stop, config.team, member), first, lengths)

        def cost(length: Value) -> Value:
            return lanes.pick(rule.reads(shard, length), shard.columns(length), 1)

        longest = lambda number: groups.longest(groups.get(number, shard.rows), shard.length)  # noqa: E731
        team, teams = (block.index, config.blocks) if maxima else (index, warps)
        schedule.for_each_stretch(lane, team, teams, groups.count(shard.rows), longest, cost, work, 1)

    def prefetch(group: Group, keys: KeyStream, first: Value, lengths: Value) -> None:
        """What is read here may be stale, so nothing comes of it but hints to L2."""
        chunks = [first * keys.chunks_per_column + i for i in range(config.prefetch)]

        @pl.when(rule.reads(keys.shard, keys.length))
        def _() -> None:
            for chunk, entry in zip(chunks, list(map(keys.fetch, chunks)), strict=True):
                keys.prefetch(chunk, entry)

    def score(group: Group, keys: KeyStream, first: Value, lengths: Value) -> None:
        def write(column: Value, query: Value, score: Value) -> None:
            row, head = queries.split(query)
            out = queries.of_head(scores, head).at(group.first + row, column)
            out.store(4, [score], where=(row < group.count) & (member == 0))

        lax.cond(
            rule.reads(keys.shard, keys.length),
            lambda: _score_columns(config, rule, queries, group, keys, first, stages, maxima, lengths, write),
            lambda: _mark_columns(rule, queries, group, keys, lengths, write),
        )

    tables.prefetch_lines(table, block.thread)
    if config.prefetch:
        share_out(shard.opened(), prefetch)
    lanes.await_previous_kernel()
    share_out(opened := shard.opened(), score)
    if fill:
        fill_unseen(lane, index, warps, queries, opened, scores)
