"""The scoring kernel for verify and prefill: each tile of keys is unpacked once for a group of a request's rows.

A CTA has a multiprocessor to itself, and its own stretches of the groups' chunks (`schedule`). Its two or four
warpgroups share the group's queries, and each streams a part of the stretch. Each waits for its own products, so it is
the others that keep the tensor cores busy meanwhile. A score has the same bits as in `row_scorer`.

Shared memory, with the figures for FP4 and 12 rows of 32 heads on Hopper:
    keys           two stages for each warpgroup     68 KiB
    the queries    see `queries`                    146 KiB
    sums, ones     for `Crew` and for `sum_rows`    192 bytes

It is bound by latency: in INT8, instruction issue and the tensor cores are each busy for about half the time.
"""

import functools
from collections.abc import Sequence

import jax
from jax.experimental import pallas as pl

from pallas_kernels import tables
from pallas_kernels.gpu import lanes, tensor_core
from pallas_kernels.gpu.kernel import Cta
from pallas_kernels.gpu.memory import Global
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.groups import Groups
from pallas_kernels.scalars import Scalar
from pallas_kernels.schedule import Crew, Job, Schedule, Stretch
from pallas_kernels.scoring import arithmetic, output
from pallas_kernels.scoring.config import Config
from pallas_kernels.scoring.context import Context
from pallas_kernels.scoring.pages import Cache
from pallas_kernels.scoring.prefetch import prefetch
from pallas_kernels.scoring.products import NO_MISSES, Scores
from pallas_kernels.scoring.queries import Queries
from pallas_kernels.scoring.slab import Slab
from pallas_kernels.scoring.stream import THREADS, Chunk, KeyStream

_PARTNERS = {1: (4, 8), 2: (4,)}
"""By the number of tiles, for `RowWriter`. Lane `i` of a quad writes all its columns of row `i` of every four."""


def score_groups(
    cta: Cta,
    *,
    queries: Queries[Global],
    cache: Cache[Global],
    layer: Scalar | None,
    context: Context,
    within: Slab | None,
    groups: Groups,
    scores: Global,
    maxima: Global | None,
    fill: bool,
    config: Config,
) -> None:
    tables.prefetch_lines(context.table, cta.thread)
    context.lengths.at(cta.thread).prefetch(where=cta.thread < context.rows)
    if config.prefetch and not within:
        early = _schedule(config, context, groups)
        prefetch(cta, config, cache.pool(layer), context, queries, early, lambda i: groups.get(i, context.rows))
    tensor_core.store_ones(cta.shared.ones, cta.thread)  # They are published with the queries.
    lanes.await_previous_kernel()
    pool, lane = cache.pool(layer), cta.thread & 31
    crew = Crew.of(cta, config.threads)
    staging = arithmetic.staging(cta, config, pool.format)
    targets = output.Targets(scores, maxima, arithmetic.score_dtype(pool.format))
    if within:
        slab = within.opened()
        queries, context = jax.tree.map(slab.of_input, queries), context.within(slab)
        groups = groups.within(slab.offset, context.rows)

    @_schedule(config, context, groups).for_each_stretch(lane, cta.index, config.ctas, crew)
    def _(stretch: Stretch) -> None:
        group = groups.get(stretch.row, context.rows)
        fetched = staging.fetch(queries, group)
        lengths = lanes.pick(lane < group.count, context.length(group.first + lane), 0)

        def writer(four: int) -> output.RowWriter:
            """For the lane's row among the group's first four, second four, and so on."""
            row, columns = (lanes.shuffle(x, 4 * four + (lane & 3)) for x in (group.first + lane, lengths))
            return output.RowWriter.of(targets, context, row, columns, _PARTNERS[config.tiles])

        first_writer = writer(0)  # The others are made for each chunk, since there are no registers to keep them in.
        warpgroup = lanes.warp_index(cta.thread) >> 2
        leader, chunks = groups.leader(group, lane, lengths), stretch.stop - stretch.first
        first, stop = (stretch.first + lanes.divide(chunks * (warpgroup + i), config.warpgroups) for i in (0, 1))
        keys = KeyStream(cta.thread & THREADS - 1, config.tiles, pool, context, leader, stretch.length, stop)

        # Stage the queries while the first keys are on their way.
        cursor = keys.look_ahead(first)
        stages = cta.shared.keys + warpgroup * config.stream_words(pool.format)
        lanes.sync_cta()  # Every warp has finished with the previous stretch.
        flight = keys.start(first, cursor, stages)
        are_exact = staging.finish(queries, group, fetched)
        products = arithmetic.products(cta, config, pool.format, group.count, are_exact, barrier=1 + warpgroup)

        @keys.for_each_chunk(first, flight, stages, NO_MISSES)
        def _(chunk: Chunk, misses: Value) -> Value:
            by_tile, misses = products.score(chunk, misses)
            by_four = list(zip(*by_tile, strict=True))

            def write_later(four: int) -> None:
                _write(writer(four), chunk, by_four[four])

            _write(first_writer, chunk, by_four[0])
            for four in range(1, len(by_four)):
                pl.when(4 * four < group.count)(functools.partial(write_later, four))
            return misses

    if fill:
        output.fill_unseen(cta, config.ctas, config.threads, context, scores)


def _write(out: output.RowWriter, chunk: Chunk, by_tile: Sequence[Scores]) -> None:
    """A row that is shorter than the group's longest sees only the first few of the quad's four columns."""
    words = [word for scores in by_tile for word in scores]
    out.write(chunk.column, words, chunk.visible & ((1 << lanes.clamp(out.columns - chunk.column, 0, 4)) - 1))


def _schedule(config: Config, context: Context, groups: Groups) -> Schedule:
    is_uneven = config.lone_rows or config.rows > config.rows_at_once

    def effort(rows: Value) -> Value:
        """For a chunk: one for its keys, and two for each product, or one if that is for a lone row."""
        products = lanes.divide_up(rows, config.rows_at_once)
        return lanes.pick(config.lone_rows and rows == 1, 2, 1 + 2 * products)

    def job(index: Value) -> Job:
        group = groups.get(index, context.rows)
        return Job(groups.longest(group, context.length), effort(group.count) if is_uneven else None)

    def chunks(length: Value) -> Value:
        return lanes.divide_up(length, config.chunk)

    gap = config.gap * effort(config.rows) if is_uneven else config.gap
    return Schedule(groups.count(context.rows), job, chunks, gap)
