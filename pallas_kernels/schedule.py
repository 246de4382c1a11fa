"""Shares rows of uneven length evenly among a fixed grid, from lengths that only the device knows.

The rows' chunks are laid end to end and each block takes an equal stretch. Every warp works this out for itself.
"""

from collections.abc import Callable

from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.gpu import lanes
from pallas_kernels.gpu.ptx import Value


def for_each_stretch(
    thread: Value,
    index: Value,
    blocks: int,
    rows: Value,
    length: Callable[[Value], Value],
    chunks: Callable[[Value], Value],
    work: Callable[[Value, Value, Value, Value], None],
    row_cost: int,
) -> None:
    """Calls `work(row, its length, first chunk, end chunk)` for each part of a row that falls to block `index`.

    `length(row)` must tolerate rows past the last; `chunks(length)` is the size of a row. Starting a row costs
    about `row_cost` chunks, at least one, which matters when a batch has many short rows.
    """
    lane = thread & 31

    def cost(row: Value, n: Value) -> Value:
        return lanes.pick(row < rows, chunks(n) + row_cost, 0)

    first_lengths = length(lane)

    def add_four(first: Value, sum_: Value) -> Value:
        """Their reads overlap."""
        lengths = [length(first + 32 * i) for i in range(4)]
        return sum((cost(first + 32 * i, n) for i, n in enumerate(lengths)), sum_)

    total = lanes.warp_reduce("add", lanes.repeat(lane + 32, rows, 128, add_four, cost(lane, first_lengths)))
    share = lanes.divide(total, blocks)
    extra = total - share * blocks
    begin = index * share + lanes.least(index, extra)
    end = begin + share + lanes.pick(index < extra, 1, 0)

    def batch(state: tuple[Value, Value, Value]) -> tuple[Value, Value, Value]:
        base, done, lengths = state
        costs = cost(base + lane, lengths)
        ends = done + lanes.warp_scan(costs)
        starts = ends - costs + row_cost
        touched = lanes.warp_count((costs > 0) & (starts < end))

        @lanes.for_each(lanes.warp_count(ends <= begin), touched)
        def _(i: Value) -> None:
            start, n = lanes.shuffle(starts, i), lanes.shuffle(lengths, i)
            first, stop = lanes.greatest(begin - start, 0), lanes.least(end - start, chunks(n))
            pl.when(first < stop)(lambda: work(base + i, n, first, stop))

        return base + 32, lanes.shuffle(ends, 31), length(base + 32 + lane)

    def unfinished(base: Value, done: Value) -> Value:
        return (done < end) & (begin < end) & (base < rows)

    lax.while_loop(lambda state: unfinished(*state[:2]), batch, (lanes.i32(0), lanes.i32(0), first_lengths))
