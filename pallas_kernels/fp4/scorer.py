"""The scoring kernel, for dense rows and candidate lists alike.

Each block is one warpgroup with its own stretch of chunks (`schedule`). While the next chunks' keys arrive
(`stream`), it widens the current one's in registers and multiplies them with the row's query (`decode`).
At 32 heads a block has 42 KiB of shared memory. The kernel is bound by memory, with instruction issue close behind.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

from pallas_kernels import schedule
from pallas_kernels.fp4 import decode, stream
from pallas_kernels.fp4.context import BLOCK, Context
from pallas_kernels.fp4.stream import THREADS
from pallas_kernels.gpu import lanes, memory
from pallas_kernels.gpu.kernel import Block
from pallas_kernels.gpu.memory import Global
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.topk import keys as order

_FILL_SEGMENT = 4096


@dataclasses.dataclass(frozen=True)
class Config:
    heads: int
    tiles: int
    """Tiles of 64 keys in a chunk: 1, 2 or 4."""
    stages: int
    """Chunks in shared memory; all but one are in flight."""
    blocks: int
    prefetch: bool

    @property
    def shared_words(self) -> dict[str, int]:
        return {"query": self.heads * decode.HEAD_DIM // 2, "keys": self.stages * stream.stage_words(self.tiles)}


def _score_chunks(
    block: Block,
    config: Config,
    keys: stream.KeyStream,
    q: Global,
    weights: Global,
    first: Value,
    stop: Value,
    write: Callable[[Value, Value, Value], None],
) -> None:
    """Calls `write(column, BF16 pair, two visibility bits)` for the two columns that each lane finishes."""
    thread, words, ahead = block.thread, stream.stage_words(config.tiles), config.stages - 1
    cursor = keys.cursor(keys.block(first), keys.block(first + 1))
    query = decode.fetch_query(q, thread, config.heads)
    head_weights = decode.fetch_weights(weights, thread, config.heads)
    lanes.sync_block()  # Every warp has finished with the previous row's query and keys.
    visible = []
    for i in range(ahead):
        cursor, bits = keys.copy(first + i, cursor, block.shared.keys + i * words)
        visible.append(bits)
    decode.stage_query(query, thread, block.shared.query)
    lanes.sync_block()
    my_tile = thread & (config.tiles - 1)

    def chunk(index: Value, state: tuple[Any, ...]) -> tuple[Any, ...]:
        cursor, visible, current, free = state
        lanes.sync_warp()  # The free stage's scales have been read.
        cursor, bits = keys.copy(index + ahead, cursor, block.shared.keys + free)
        memory.await_copies(ahead)
        lanes.sync_warp()  # The scales that other lanes copied have arrived.
        mine: list[Value] = []
        for tile in range(config.tiles):
            decoded = decode.decode(*keys.read(block.shared.keys + current, tile))
            sums = decode.score_tile(decoded, block.shared.query, head_weights)
            mine = [lanes.pick(my_tile == tile, *pair) for pair in zip(sums, mine, strict=True)] if mine else sums
        write(keys.column(index) + 2 * my_tile, lanes.round_to_pair(*mine), visible[0] >> 2 * my_tile)
        return cursor, [*visible[1:], bits], lanes.pick(current == ahead * words, 0, current + words), current

    lanes.repeat(first, stop, 1, chunk, (cursor, visible, lanes.i32(0), lanes.i32(ahead * words)))


def _write_floats(scores: Global, columns: Value, mine: Value, column: Value, pair: Value, visible: Value) -> None:
    pointer = scores.at(column)
    for i, value in enumerate((pair << 16, pair & -65536)):
        value = lanes.pick(visible & (1 << i) != 0, value, lanes.NEGATIVE_INFINITY["float32"])
        pointer.store(4, [value], offset=4 * i, where=mine & (column + i < columns))


def _write_keys(
    scores: Global,
    maxima: Global | None,
    tiles: int,
    columns: Value,
    mine: Value,
    column: Value,
    pair: Value,
    visible: Value,
) -> None:
    keys = order.to_keys(pair, np.dtype(jnp.bfloat16))
    keys = [lanes.pick(visible & (1 << i) != 0, key, order.ABSENT) for i, key in enumerate(keys)]
    wanted = mine & (column < columns)
    scores.at(column).store(4, [lanes.permute_bytes(keys[0], keys[1], 0x7632)], where=wanted)
    if maxima is not None:
        best = lanes.largest(keys)
        for distance in {1: (4, 8), 2: (1, 4), 4: (1, 2)}[tiles]:  # The other lanes that hold this block.
            best = lanes.greatest(best, lanes.shuffle_xor(best, distance))
        maxima.at(column >> 3).store(2, [best >> 16], where=wanted & (column & (BLOCK - 1) == 0))


def _fill_unseen(block: Block, blocks: int, context: Context, scores: Global) -> None:
    width = scores.shape[1]
    segments = lanes.divide_up(width, _FILL_SEGMENT)

    @lanes.for_each(block.index, context.rows * segments, blocks)
    def _(index: Value) -> None:
        row = lanes.divide(index, segments)
        start = (index - row * segments) * _FILL_SEGMENT
        first = lanes.greatest(start, context.length(row)) + block.thread

        @lanes.for_each(first, lanes.least(start + _FILL_SEGMENT, width), THREADS)
        def _(column: Value) -> None:
            scores.at(row, column).store(4, [lanes.NEGATIVE_INFINITY["float32"]])


def _prefetch(block: Block, config: Config, pool: stream.Pool, context: Context, q: Global, weights: Global) -> None:
    """Follows lengths and tables to each stretch's first keys while the previous kernel still runs.

    What it reads may be stale or half written, so nothing comes of it but hints to L2. The first half of the grid
    does it for all, because the last blocks may find no room until that kernel has ended.
    """
    thread = block.thread & 63

    def work(row: Value, length: Value, first: Value, stop: Value) -> None:
        q.at(row, thread >> 1, (thread & 1) * 64).prefetch(where=thread < 2 * config.heads)
        weights.at(row).prefetch(where=thread == 0)
        keys = stream.KeyStream(block.thread, config.tiles, pool, context, row, length, stop)
        keys.prefetch(first * (64 * config.tiles) + thread * BLOCK)

    index = 2 * block.index + (lanes.warp_index(block.thread) >> 1)
    pl.when(index < config.blocks)(lambda: _share_out(block.thread, index, config, context, work))


def _share_out(thread: Value, index: Value, config: Config, context: Context, work: Callable[..., None]) -> None:
    def chunks(length: Value) -> Value:
        return lanes.divide_up(context.columns(length), 64 * config.tiles)

    schedule.for_each_stretch(thread, index, config.blocks, context.rows, context.length, chunks, work, 2)


def fp4_score(
    block: Block,
    *,
    q: Global,
    weights: Global,
    cache: Global,
    layer: Any,
    context: Context,
    scores: Global,
    maxima: Global | None,
    page_size: int,
    fill: bool,
    config: Config,
) -> None:
    """Writes float32 scores, or int16 keys (see `topk.keys`) and optionally the best of each block."""
    if context.table.requests is not None:
        context.table.requests.at(block.thread).prefetch(where=block.thread < context.rows)
    if config.prefetch:
        _prefetch(block, config, stream.Pool.of(cache, layer, page_size), context, q, weights)
    lanes.await_previous_kernel()
    lanes.admit_next_kernel()
    pool = stream.Pool.of(cache, layer, page_size)
    mine = block.thread & 3 < config.tiles

    def work(row: Value, length: Value, first: Value, stop: Value) -> None:
        columns, out, best = context.columns(length), scores[row], maxima and maxima[row]

        def write(*result: Value) -> None:
            if scores.dtype == np.float32:
                _write_floats(out, columns, mine, *result)
            else:
                _write_keys(out, best, config.tiles, columns, mine, *result)

        keys = stream.KeyStream(block.thread, config.tiles, pool, context, row, length, stop)
        _score_chunks(block, config, keys, q[row], weights[row], first, stop, write)

    _share_out(block.thread, block.index, config, context, work)
    if fill:
        _fill_unseen(block, config.blocks, context, scores)
