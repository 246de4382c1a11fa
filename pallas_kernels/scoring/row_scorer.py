"""The scoring kernel for rows with keys of their own: dense decode, and candidate lists.

A CTA is one warpgroup, with its own stretches of the rows' chunks (`schedule`). While the next chunk's keys arrive
(`stream`), it widens the current one's in registers and multiplies them with the row's query (`products`).

Shared memory, with the figures for FP4, 32 heads and four tiles:
    keys     two stages of a chunk each    34 KiB
    query    256 bytes a head               8 KiB

It is bound by memory, with instruction issue close behind.
"""

from jax.experimental import pallas as pl

from pallas_kernels import tables
from pallas_kernels.gpu import lanes, packed
from pallas_kernels.gpu.kernel import Cta
from pallas_kernels.gpu.memory import Global, Shared
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.scalars import Scalar
from pallas_kernels.schedule import Schedule, Stretch
from pallas_kernels.scoring import output, products
from pallas_kernels.scoring.config import Config
from pallas_kernels.scoring.context import BLOCK, Context
from pallas_kernels.scoring.pages import Cache, Pool
from pallas_kernels.scoring.slab import Slab
from pallas_kernels.scoring.stream import KeyStream

_PARTNERS = {1: (4, 8), 2: (1, 4), 4: (1, 2)}
"""By the number of tiles, for `RowWriter`. Lane `i` of a quad writes the quad's two columns of tile `i`."""
_MOST_PREFETCHED_ROWS = 8


def score_rows(
    cta: Cta,
    *,
    q: Global,
    weights: Global,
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
        _prefetch(cta, config, cache.pool(layer), context, q, weights)
    lanes.await_previous_kernel()
    pool = cache.pool(layer)
    if within:
        slab = within.opened()
        q, weights, context = slab.of_input(q), slab.of_input(weights), context.within(slab)

    @_schedule(config, context).for_each_stretch(cta.thread, cta.index, config.ctas)
    def _(stretch: Stretch) -> None:
        row, length, first, stop = stretch
        columns = lanes.pick(cta.thread & 3 < config.tiles, context.columns(length), 0)
        out = output.RowWriter(scores[row], maxima and maxima[row], columns, _PARTNERS[config.tiles])
        keys = KeyStream(cta.thread, config.tiles, pool, context, row, length, stop)
        _score_stretch(cta, config, keys, q[row], weights[row], first, out)

    if fill:
        output.fill_unseen(cta, config, context, scores)


def _schedule(config: Config, context: Context) -> Schedule:
    def chunks(length: Value) -> Value:
        return lanes.divide_up(context.columns(length), config.chunk)

    return Schedule(context.rows, context.length, chunks, config.gap)


def _score_stretch(
    cta: Cta, config: Config, keys: KeyStream, q: Global, weights: Global, first: Value, out: output.RowWriter
) -> None:
    thread, my_tile = cta.thread, cta.thread & (config.tiles - 1)

    # Start every read that the first chunk needs, and stage the query while its keys are on their way.
    cursor = keys.look_ahead(first)
    query = products.fetch_query(q, thread, config.real_heads)
    head_weights = products.fetch_weights(weights, thread, config.real_heads)
    lanes.sync_cta()  # Every warp has finished with the previous stretch.
    flight = keys.start(first, cursor, cta.shared.keys)
    products.stage_query(query, thread, cta.shared.query, keys.pool.format)
    lanes.sync_cta()  # The query is staged.

    @keys.for_each_chunk(first, flight, cta.shared.keys)
    def _(chunk: Value, stage: Shared, visible: Value) -> None:
        mine: list[Value] = []
        for tile in range(config.tiles):  # All four lanes of a quad get the sums, and each keeps those of one tile.
            rectified = products.multiply(keys.read(stage, tile), cta.shared.query, config.heads)
            sums = products.weigh(rectified, head_weights, config.lacking)
            mine = [lanes.pick(my_tile == tile, *pair) for pair in zip(sums, mine, strict=True)] if mine else sums
        out.write(keys.column(chunk) + 2 * my_tile, [packed.round_to_pair(*mine)], visible >> 2 * my_tile)


def _prefetch(cta: Cta, config: Config, pool: Pool, context: Context, q: Global, weights: Global) -> None:
    """Follows lengths and tables to each stretch's first keys while the previous kernel still runs.

    What it reads may be stale or half written, so nothing comes of it but hints to L2. Each half of a CTA in the first
    half of the grid does it for one CTA, because the last ones may find no room until that kernel has ended.
    """
    thread = cta.thread & 63
    index = 2 * cta.index + (lanes.warp_index(cta.thread) >> 1)

    @pl.when((index < config.ctas) & (context.rows <= _MOST_PREFETCHED_ROWS))
    def _() -> None:
        @_schedule(config, context).for_each_stretch(cta.thread, index, config.ctas)
        def _(stretch: Stretch) -> None:
            row, length, first, stop = stretch
            q.at(row, thread >> 1, (thread & 1) * 64).prefetch(where=thread < 2 * config.real_heads)
            weights.at(row).prefetch(where=thread == 0)
            keys = KeyStream(cta.thread, config.tiles, pool, context, row, length, stop)
            keys.prefetch(first * config.chunk + thread * BLOCK)
