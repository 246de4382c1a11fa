"""The scoring kernel for rows with keys of their own: dense decode, and candidate lists.

A CTA is one warpgroup, with its own stretches of the rows' chunks (`schedule`). While the next chunk's keys arrive
(`stream`), it unpacks the current one's in registers and multiplies them with the row's query (`products`).

Shared memory, with the figures for FP4, 32 heads and four tiles:
    keys         two stages of a chunk each    34 KiB
    the query    see `queries`                  8 KiB

It is bound by memory, with instruction issue close behind.
"""

import jax

from pallas_kernels import tables
from pallas_kernels.gpu import lanes
from pallas_kernels.gpu.kernel import Cta
from pallas_kernels.gpu.memory import Global
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.groups import Group
from pallas_kernels.scalars import Scalar
from pallas_kernels.schedule import Job, Schedule, Stretch
from pallas_kernels.scoring import arithmetic, output
from pallas_kernels.scoring.config import Config
from pallas_kernels.scoring.context import Context
from pallas_kernels.scoring.pages import Cache
from pallas_kernels.scoring.prefetch import prefetch
from pallas_kernels.scoring.products import NO_MISSES
from pallas_kernels.scoring.queries import Queries
from pallas_kernels.scoring.slab import Slab
from pallas_kernels.scoring.stream import Chunk, KeyStream

_PARTNERS = {1: (4, 8), 2: (1, 4), 4: (1, 2)}
"""By the number of tiles, for `RowWriter`. Lane `i` of a quad writes the quad's two columns of tile `i`."""


def score_rows(
    cta: Cta,
    *,
    queries: Queries[Global],
    cache: Cache[Global],
    layer: Scalar | None,
    context: Context,
    within: Slab | None,
    scores: Global,
    maxima: Global | None,
    fill: bool,
    config: Config,
) -> None:
    tables.prefetch_lines(context.table, cta.thread)
    if config.prefetch and not within:
        prefetch(cta, config, cache.pool(layer), context, queries, _schedule(config, context), _alone)
    lanes.await_previous_kernel()
    pool, my_tile = cache.pool(layer), cta.thread & (config.tiles - 1)
    staging = arithmetic.staging(cta, config, pool.format)
    targets = output.Targets(scores, maxima, arithmetic.score_dtype(pool.format))
    if within:
        slab = within.opened()
        queries, context = jax.tree.map(slab.of_input, queries), context.within(slab)

    @_schedule(config, context).for_each_stretch(cta.thread, cta.index, config.ctas)
    def _(stretch: Stretch) -> None:
        row, length, first, stop = stretch
        columns = lanes.pick(cta.thread & 3 < config.tiles, context.columns(length), 0)
        out = output.RowWriter.of(targets, context, row, columns, _PARTNERS[config.tiles])
        keys = KeyStream(cta.thread, config.tiles, pool, context, row, length, stop)

        # Start every read that the first chunk needs, and stage the query while its keys are on their way.
        cursor = keys.look_ahead(first)
        fetched = staging.fetch(queries, _alone(row))
        lanes.sync_cta()  # Every warp has finished with the previous stretch.
        flight = keys.start(first, cursor, cta.shared.keys)
        products = arithmetic.products(cta, config, pool.format, 1, staging.finish(queries, _alone(row), fetched))

        @keys.for_each_chunk(first, flight, cta.shared.keys, NO_MISSES)
        def _(chunk: Chunk, misses: Value) -> Value:
            ((mine,), *others), misses = products.score(chunk, misses)
            for tile, (words,) in enumerate(others, 1):
                mine = [lanes.pick(my_tile == tile, *two) for two in zip(words, mine, strict=True)]
            out.write(chunk.column + 2 * my_tile, mine, chunk.visible >> 2 * my_tile)
            return misses

    if fill:
        output.fill_unseen(cta, config.ctas, config.threads, context, scores)


def _alone(row: Value) -> Group:
    return Group(row, 1)


def _schedule(config: Config, context: Context) -> Schedule:
    def chunks(length: Value) -> Value:
        return lanes.divide_up(context.columns(length), config.chunk)

    return Schedule(context.rows, lambda row: Job(context.length(row)), chunks, config.gap)
