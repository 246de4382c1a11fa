"""The kernel that scores blocks. Bound by memory: it reads each key once for all heads and draft rows.

Each warp has its own stretch of blocks (`schedule`) and its own stages of shared memory (`stream`), so there is no
barrier. Keys are the tensor cores' left operand, and the queries stay in registers as the right one.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import scalars, schedule, tables
from pallas_kernels.blocks import pooling, stream
from pallas_kernels.blocks.config import WARPS, Config
from pallas_kernels.blocks.queries import Queries
from pallas_kernels.blocks.shard import Shard
from pallas_kernels.blocks.stream import CHUNK, KeyStream
from pallas_kernels.gpu import floats, lanes, memory, tensor_core
from pallas_kernels.gpu.floats import Floats
from pallas_kernels.gpu.kernel import Block
from pallas_kernels.gpu.memory import Global, Shared
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.gpu.pytree import pytree, static
from pallas_kernels.groups import Group, Groups
from pallas_kernels.records import Table

INITIAL, LOCAL, UNSEEN = (Floats.full(1, x).words[0] for x in (1e30, 1e29, -math.inf))


@pytree
class Rule:
    """How products become scores."""

    score: str = static()
    factor: Any
    """The bits of a positive float32."""
    init_blocks: Any
    local_blocks: Any
    skip_up_to: Any

    def reads(self, shard: Shard, length: Value) -> Value:
        return shard.blocks(length) > self.skip_up_to

    def override(self, score: Value, block: Value, blocks: Value) -> Value:
        forced = lanes.pick(blocks <= self.skip_up_to, 0, score)
        forced = lanes.pick(block < self.init_blocks, INITIAL, forced)
        forced = lanes.pick(block >= blocks - self.local_blocks, LOCAL, forced)
        return lanes.pick(score == UNSEEN, UNSEEN, forced)


def _products(keys: KeyStream, stage: Shared, right: list[list[Value]], dtype: np.dtype) -> list[Floats]:
    """For each of this quad's four keys, its products with the lane's queries."""
    results = []
    for octet in (0, 2):
        top, bottom = (floats.widen_to_pairs(keys.read(stage, octet + i), keys.keys.dtype, dtype) for i in (0, 1))
        halves = zip(*(tensor_core.dot(top, bottom, columns, dtype) for columns in right), strict=True)
        results += [Floats([word for pair in half for word in pair]) for half in halves]
    return results


def _hide(products: list[Floats], keys: KeyStream, chunk: Value, visible: Value, lengths: list[Value]) -> list[Floats]:
    """Gives -inf to the keys that a query may not see. Without `lengths`, all see what the group does."""
    first = keys.start(chunk) + (keys.lane >> 2)
    room, visible = [n - first for n in lengths], visible >> (keys.lane >> 2)
    hidden = []
    for octet, x in enumerate(products):
        exists = visible & (1 << 8 * octet) != 0
        seen = [exists & (n > 8 * octet) for n in room] or [exists] * len(x)
        hidden.append(Floats([lanes.pick(where, word, UNSEEN) for where, word in zip(seen, x.words, strict=True)]))
    return hidden


def _score_columns(
    config: Config, rule: Rule, queries: Queries, group: Group, keys: KeyStream, first: Value, stages: Shared,
    row_lengths: Value, write: Callable[[Value, Value, Value], None],
) -> None:  # fmt: skip
    """Scores columns `first` to `keys.stop`, calling `write(column, query of the group, score)`."""
    shard, lane, pool = keys.shard, keys.lane, pooling.POOLS[rule.score]
    each, words = stream.chunks_per_block(shard.block_size), stream.stage_words(keys.keys.dtype.itemsize)
    entries = [keys.fetch(first * each + i) for i in range(config.stages + 1)]
    fetched = queries.fetch(group, lane, config.octets, keys.keys.dtype)
    lanes.sync_warp()  # The previous stretch's keys have been read.
    visible = [keys.copy(first * each + i, entries[i], stages + i * words) for i in range(config.stages)]
    right = [floats.widen_to_pairs(x, queries.array.dtype, queries.operand_dtype) for x in fetched]
    mine = [8 * octet + 2 * (lane & 3) + i for octet in range(config.octets) for i in (0, 1)]
    lengths = [lanes.shuffle(row_lengths, queries.split(query)[0]) for query in mine * config.drafts]
    empty = jax.tree.map(lanes.i32, pool.empty(len(mine)))

    def finish(column: Value, state: pooling.State) -> pooling.State:
        """Every quad has all the scores, and writes those of one octet."""
        scores = pool.finish(state).words
        for i in (0, 1):
            score, query = scores[i], 2 * lane + i
            for octet in range(1, config.octets):
                score = lanes.pick(lane >> 2 == octet, scores[2 * octet + i], score)
            n = lanes.shuffle(row_lengths, queries.split(query)[0]) if config.drafts else keys.length
            write(column, query, rule.override(score, shard.block(column), shard.blocks(n)))
        return empty

    def step(chunk: Value, carry: tuple[Any, ...]) -> tuple[Any, ...]:
        entry, visible, stage, state = carry
        memory.await_copies(config.stages - 1)
        lanes.sync_warp()  # What the other lanes copied has arrived.
        products = _products(keys, stages + stage, right, queries.operand_dtype)
        lanes.sync_warp()  # The stage has been read.
        bits = keys.copy(chunk + config.stages, entry, stages + stage)
        entry = keys.fetch(chunk + config.stages + 1)
        scaled = [floats.maximum(x * Floats([rule.factor]), pooling.LOWEST) for x in products]
        state = pool.add(state, _hide(scaled, keys, chunk, visible[0], lengths))
        column, within = keys.split(chunk)
        state = lax.cond(within + CHUNK >= shard.block_size, lambda: finish(column, state), lambda: state)
        return entry, [*visible[1:], bits], lanes.pick(stage == (config.stages - 1) * words, 0, stage + words), state

    lanes.repeat(first * each, keys.stop * each, 1, step, (entries[-1], visible, lanes.i32(0), empty))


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


def _fill_unseen(lane: Value, warp: Value, warps: int, queries: Queries, shard: Shard, scores: Global) -> None:
    @lanes.for_each(warp, shard.rows * queries.heads, warps)
    def _(index: Value) -> None:
        row, head = queries.split(index)
        out = queries.of_head(scores, head)[row]

        @lanes.for_each(shard.columns(shard.length(row)) + lane, out.shape[0], 32)
        def _(column: Value) -> None:
            out.at(column).store(4, [UNSEEN])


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
    stages = block.shared.keys + warp * (config.stages * stream.stage_words(keys.dtype.itemsize))

    def share_out(shard: Shard, visit: Callable[[Group, KeyStream, Value, Value], None]) -> None:
        pool, slots = scalars.layer_of(keys, layer)

        def work(number: Value, length: Value, first: Value, stop: Value) -> None:
            group = groups.get(number, shard.rows)
            lengths = shard.length(group.first + lane) if config.drafts else length
            line = tables.Line.of(table, groups.leader(group, lane, lengths))
            visit(group, KeyStream(lane, pool, slots, shard, line, length, stop), first, lengths)

        def cost(length: Value) -> Value:
            return lanes.pick(rule.reads(shard, length), shard.columns(length), 1)

        longest = lambda number: groups.longest(groups.get(number, shard.rows), shard.length)  # noqa: E731
        schedule.for_each_stretch(lane, index, warps, groups.count(shard.rows), longest, cost, work, 1)

    def prefetch(group: Group, keys: KeyStream, first: Value, lengths: Value) -> None:
        """What is read here may be stale, so nothing comes of it but hints to L2."""
        chunks = [first * stream.chunks_per_block(shard.block_size) + i for i in range(config.prefetch)]

        @pl.when(rule.reads(keys.shard, keys.length))
        def _() -> None:
            for chunk, entry in zip(chunks, list(map(keys.fetch, chunks)), strict=True):
                keys.prefetch(chunk, entry)

    def score(group: Group, keys: KeyStream, first: Value, lengths: Value) -> None:
        def write(column: Value, query: Value, score: Value) -> None:
            row, head = queries.split(query)
            out = queries.of_head(scores, head).at(group.first + row, column)
            out.store(4, [score], where=row < group.count)

        lax.cond(
            rule.reads(keys.shard, keys.length),
            lambda: _score_columns(config, rule, queries, group, keys, first, stages, lengths, write),
            lambda: _mark_columns(rule, queries, group, keys, lengths, write),
        )

    tables.prefetch_lines(table, block.thread)
    if config.prefetch:
        share_out(shard.opened(), prefetch)
    lanes.await_previous_kernel()
    share_out(opened := shard.opened(), score)
    if fill:
        _fill_unseen(lane, index, warps, queries, opened, scores)
