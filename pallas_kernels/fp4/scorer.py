"""The scoring kernel for rows with keys of their own: dense decode, and candidate lists.

Each block is one warpgroup with its own stretch of chunks (`schedule`). While the next chunks' keys arrive
(`stream`), it widens the current one's in registers and multiplies them with the row's query (`decode`).
At 32 heads a block has 42 KiB of shared memory. The kernel is bound by memory, with instruction issue close behind.
"""

from collections.abc import Callable
from typing import Any

from jax.experimental import pallas as pl

from pallas_kernels import schedule, tables
from pallas_kernels.fp4 import decode, output, stream
from pallas_kernels.fp4.config import Config
from pallas_kernels.fp4.context import BLOCK, Context
from pallas_kernels.fp4.window import Window
from pallas_kernels.gpu import lanes, packed
from pallas_kernels.gpu.kernel import Block
from pallas_kernels.gpu.memory import Global, Shared
from pallas_kernels.gpu.ptx import Value

_PARTNERS = {1: (4, 8), 2: (1, 4), 4: (1, 2)}
_MOST_PREFETCHED_ROWS = 8


def _score_chunks(
    block: Block,
    config: Config,
    keys: stream.KeyStream,
    q: Global,
    weights: Global,
    first: Value,
    out: output.RowWriter,
) -> None:
    """Each lane finishes the two columns that its quad has in one tile."""
    thread, my_tile = block.thread, block.thread & (config.tiles - 1)
    cursor = keys.begin(first)
    query = decode.fetch_query(q, thread, config.heads - config.lacking)
    head_weights = decode.fetch_weights(weights, thread, config.heads - config.lacking)

    def score(chunk: Value, stage: Shared, visible: Value) -> None:
        mine: list[Value] = []
        for tile in range(config.tiles):
            products = decode.multiply(decode.decode(*keys.read(stage, tile)), block.shared.query, config.heads)
            sums = decode.weigh(products, head_weights, config.lacking)
            mine = [lanes.pick(my_tile == tile, *pair) for pair in zip(sums, mine, strict=True)] if mine else sums
        out.write(keys.column(chunk) + 2 * my_tile, [packed.round_to_pair(*mine)], visible >> 2 * my_tile)

    stage_query = lambda: decode.stage_query(query, thread, block.shared.query)  # noqa: E731
    keys.pipeline(first, cursor, block.shared.keys, stage_query, score)


def _prefetch(block: Block, config: Config, pool: stream.Pool, context: Context, q: Global, weights: Global) -> None:
    """Follows lengths and tables to each stretch's first keys while the previous kernel still runs.

    What it reads may be stale or half written, so nothing comes of it but hints to L2. The first half of the grid
    does it for all, because the last blocks may find no room until that kernel has ended.
    """
    thread = block.thread & 63

    def work(row: Value, length: Value, first: Value, stop: Value) -> None:
        q.at(row, thread >> 1, (thread & 1) * 64).prefetch(where=thread < 2 * (config.heads - config.lacking))
        weights.at(row).prefetch(where=thread == 0)
        keys = stream.KeyStream(block.thread, config.tiles, pool, context, row, length, stop)
        keys.prefetch(first * (64 * config.tiles) + thread * BLOCK)

    index = 2 * block.index + (lanes.warp_index(block.thread) >> 1)
    wanted = (index < config.blocks) & (context.rows <= _MOST_PREFETCHED_ROWS)
    pl.when(wanted)(lambda: _share_out(block.thread, index, config, context, work))


def _share_out(thread: Value, index: Value, config: Config, context: Context, work: Callable[..., None]) -> None:
    def chunks(length: Value) -> Value:
        return lanes.divide_up(context.columns(length), 64 * config.tiles)

    schedule.for_each_stretch(thread, index, config.blocks, context.rows, context.length, chunks, work, config.row_cost)


def fp4_score(
    block: Block,
    *,
    q: Global,
    weights: Global,
    cache: Global,
    layer: Any,
    context: Context,
    window: Window | None,
    scores: Global,
    maxima: Global | None,
    page_size: int,
    fill: bool,
    config: Config,
) -> None:
    tables.prefetch_lines(context.table, block.thread)
    if config.prefetch and not window:
        _prefetch(block, config, stream.Pool.of(cache, layer, page_size), context, q, weights)
    lanes.await_previous_kernel()
    pool = stream.Pool.of(cache, layer, page_size)
    if window := window and window.opened():
        q, weights, context = window.of_input(q), window.of_input(weights), context.within(window)

    def work(row: Value, length: Value, first: Value, stop: Value) -> None:
        columns = lanes.pick(block.thread & 3 < config.tiles, context.columns(length), 0)
        out = output.RowWriter(scores[row], maxima and maxima[row], columns, _PARTNERS[config.tiles])
        keys = stream.KeyStream(block.thread, config.tiles, pool, context, row, length, stop)
        _score_chunks(block, config, keys, q[row], weights[row], first, out)

    _share_out(block.thread, block.index, config, context, work)
    if fill:
        output.fill_unseen(block, config, context, scores)
