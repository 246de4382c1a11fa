"""The scoring kernel for verify and prefill: each tile of keys is widened once for several rows of a request.

It is `scorer` with several queries in shared memory, and does the same arithmetic, so a score has the same bits.
It is bound by the tensor cores, which a block's warpgroups keep busy in turn, each with a part of its stretch.
"""

import functools
from typing import Any

from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import schedule, tables
from pallas_kernels.fp4 import decode, output, stream
from pallas_kernels.fp4.config import Config
from pallas_kernels.fp4.context import Context
from pallas_kernels.fp4.window import Window
from pallas_kernels.gpu import lanes, packed
from pallas_kernels.gpu.kernel import Block
from pallas_kernels.gpu.memory import Global, Shared
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.groups import Group, Groups

_PARTNERS = {1: (4, 8), 2: (4,)}


def _score_batch(block: Block, config: Config, decoded: list[list[Value]], first_row: int) -> Value:
    """Each lane of a quad keeps one row's scores of the quad's two keys, as a BF16 pair."""
    rows = range(first_row, min(first_row + config.batch, config.rows))
    products = decode.multiply(decoded, _query(block, config, first_row), len(rows) * config.heads)
    weights = [decode.read_weights(block.shared.weights, row, block.thread, config.heads) for row in rows]
    mine, *others = [decode.weigh(products, pairs, config.lacking, i) for i, pairs in enumerate(weights)]
    for i, sums in enumerate(others, 1):
        mine = [lanes.pick(block.thread & 3 == i, *pair) for pair in zip(sums, mine, strict=True)]
    return packed.round_to_pair(*mine)


def _query(block: Block, config: Config, row: Value) -> Shared:
    return block.shared.query + row * (config.heads * decode.HEAD_DIM // 2)


def _score_chunks(
    block: Block,
    config: Config,
    keys: stream.KeyStream,
    q: Global,
    weights: Global,
    group: Group,
    first: Value,
    warpgroup: Value,
    writers: list[output.RowWriter],
) -> None:
    thread, batches = keys.thread, range(0, config.rows, config.batch)
    cursor = keys.begin(first)

    def stage_queries() -> None:
        mine = [start + warpgroup for start in range(0, config.rows, config.warpgroups)]
        rows = [group.first + lanes.least(i, group.count - 1) for i in mine]
        queries = [decode.fetch_query(q[row], thread, config.heads - config.lacking) for row in rows]
        pairs = [decode.fetch_weights(weights[row], thread, config.heads - config.lacking) for row in rows]
        for i, query, head_weights in zip(mine, queries, pairs, strict=True):
            pl.when(i < group.count)(functools.partial(stage_row, i, query, head_weights))

    def stage_row(i: Value, query: list[list[Value]], head_weights: list[Value]) -> None:
        decode.stage_weights(head_weights, block.shared.weights, i, thread)
        decode.stage_query(query, thread, _query(block, config, i))

    def score(chunk: Value, stage: Shared, visible: Value) -> None:
        results = []
        for tile in range(config.tiles):
            multiply = functools.partial(_score_batch, block, config, decode.decode(*keys.read(stage, tile)))
            results.append([multiply(0)])
            for start in batches[1:]:  # Without a branch between products, their accumulators would spill.
                results[-1].append(
                    lax.cond(start < group.count, functools.partial(multiply, start), lambda: lanes.i32(0))
                )
        column = keys.column(chunk)
        for out, pairs in zip(writers, zip(*results, strict=True), strict=True):
            out.write(column, pairs, visible & ((1 << lanes.clamp(out.columns - column, 0, 4)) - 1))

    keys.pipeline(first, cursor, block.shared.keys + warpgroup * config.stream_words, stage_queries, score)


def fp4_score_groups(
    block: Block,
    *,
    q: Global,
    weights: Global,
    cache: Global,
    layer: Any,
    context: Context,
    window: Window | None,
    groups: Groups,
    scores: Global,
    maxima: Global | None,
    page_size: int,
    fill: bool,
    config: Config,
) -> None:
    tables.prefetch_lines(context.table, block.thread)
    context.lengths.at(block.thread).prefetch(where=block.thread < context.rows)
    lanes.await_previous_kernel()
    pool, lane = stream.Pool.of(cache, layer, page_size), block.thread & 31
    warpgroup = lanes.warp_index(block.thread) >> 2
    if window := window and window.opened():
        q, weights, context = window.of_input(q), window.of_input(weights), context.within(window)
        groups = groups.within(window.offset, context.rows)

    def work(index: Value, length: Value, first: Value, stop: Value) -> None:
        group = groups.get(index, context.rows)
        lengths, writers = lanes.pick(lane < group.count, context.length(group.first + lane), 0), []
        for start in range(0, config.rows, config.batch):
            row = group.first + start + (lane & 3)
            columns = lanes.pick(lane & 3 < config.batch, lanes.shuffle(lengths, start + (lane & 3)), 0)
            writers.append(output.RowWriter(scores[row], maxima and maxima[row], columns, _PARTNERS[config.tiles]))
        leader = groups.leader(group, lane, lengths)
        first, stop = [first + lanes.divide((stop - first) * (warpgroup + i), config.warpgroups) for i in (0, 1)]
        keys = stream.KeyStream(block.thread & 127, config.tiles, pool, context, leader, length, stop)
        _score_chunks(block, config, keys, q, weights, group, first, warpgroup, writers)

    def longest(index: Value) -> Value:
        return groups.longest(groups.get(index, context.rows), context.length)

    def chunks(length: Value) -> Value:
        return lanes.divide_up(length, 64 * config.tiles)

    count = groups.count(context.rows)
    schedule.for_each_stretch(lane, block.index, config.blocks, count, longest, chunks, work, config.row_cost)
    if fill:
        output.fill_unseen(block, config, context, scores)
