"""The scoring kernel for verify and prefill: each tile of keys is widened once for a group of a request's rows.

A CTA has a multiprocessor to itself, and its own stretches of the groups' chunks (`schedule`). Its two or three
warpgroups share the group's queries, and each streams a part of the stretch. The arithmetic is that of `row_scorer`, so
a score has the same bits.

Shared memory, with the figures for FP4 and 12 rows of 32 heads on Hopper:
    keys       two stages for each warpgroup    51 KiB
    query      256 bytes a row and head         96 KiB
    weights    64 or 128 bytes a row           0.8 KiB

It is bound by the tensor cores, which the warpgroups keep busy in turn.
"""

import functools

from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import tables
from pallas_kernels.gpu import lanes, packed
from pallas_kernels.gpu.kernel import Cta
from pallas_kernels.gpu.memory import Global, Shared
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.groups import Group, Groups
from pallas_kernels.scalars import Scalar
from pallas_kernels.schedule import Schedule, Stretch
from pallas_kernels.scoring import output, products
from pallas_kernels.scoring.config import Config
from pallas_kernels.scoring.context import Context
from pallas_kernels.scoring.pages import Cache
from pallas_kernels.scoring.slab import Slab
from pallas_kernels.scoring.stream import THREADS, KeyStream

_PARTNERS = {1: (4, 8), 2: (4,)}
"""By the number of tiles, for `RowWriter`. Lane `i` of a quad writes all its columns of row `i` of each product."""


def score_groups(
    cta: Cta,
    *,
    q: Global,
    weights: Global,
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
    lanes.await_previous_kernel()
    pool, lane = cache.pool(layer), cta.thread & 31
    warpgroup = lanes.warp_index(cta.thread) >> 2
    if within:
        slab = within.opened()
        q, weights, context = slab.of_input(q), slab.of_input(weights), context.within(slab)
        groups = groups.within(slab.offset, context.rows)

    schedule = Schedule(
        groups.count(context.rows),
        length=lambda index: groups.longest(groups.get(index, context.rows), context.length),
        chunks=lambda length: lanes.divide_up(length, config.chunk),
        gap=config.gap,
    )

    @schedule.for_each_stretch(lane, cta.index, config.ctas)
    def _(stretch: Stretch) -> None:
        group = groups.get(stretch.row, context.rows)
        lengths, writers = lanes.pick(lane < group.count, context.length(group.first + lane), 0), []
        for start in range(0, config.rows, config.rows_at_once):
            row = group.first + start + (lane & 3)
            columns = lanes.pick(lane & 3 < config.rows_at_once, lanes.shuffle(lengths, start + (lane & 3)), 0)
            writers.append(output.RowWriter(scores[row], maxima and maxima[row], columns, _PARTNERS[config.tiles]))
        leader, chunks = groups.leader(group, lane, lengths), stretch.stop - stretch.first
        first, stop = (stretch.first + lanes.divide(chunks * (warpgroup + i), config.warpgroups) for i in (0, 1))
        keys = KeyStream(cta.thread & THREADS - 1, config.tiles, pool, context, leader, stretch.length, stop)

        # Stage the queries while the first keys are on their way.
        cursor = keys.look_ahead(first)
        stages = cta.shared.keys + warpgroup * config.stream_words(pool.format)
        lanes.sync_cta()  # Every warp has finished with the previous stretch.
        flight = keys.start(first, cursor, stages)
        _stage_queries(cta, config, keys, q, weights, group, warpgroup)
        lanes.sync_cta()  # The queries are staged.

        @keys.for_each_chunk(first, flight, stages)
        def _(chunk: Value, stage: Shared, visible: Value) -> None:
            by_tile = [_score_tile(cta, config, group, keys.read(stage, tile)) for tile in range(config.tiles)]
            column = keys.column(chunk)
            for out, pairs in zip(writers, zip(*by_tile, strict=True), strict=True):
                # A row that is shorter than the group's longest sees only the first few of the quad's four columns.
                out.write(column, pairs, visible & ((1 << lanes.clamp(out.columns - column, 0, 4)) - 1))

    if fill:
        output.fill_unseen(cta, config, context, scores)


def _query(cta: Cta, config: Config, row: Value) -> Shared:
    return cta.shared.query + row * products.query_words(config.heads)


def _stage_queries(
    cta: Cta, config: Config, keys: KeyStream, q: Global, weights: Global, group: Group, warpgroup: Value
) -> None:
    """The warpgroups take the rows in turn."""
    mine = [start + warpgroup for start in range(0, config.rows, config.warpgroups)]
    rows = [group.first + lanes.least(i, group.count - 1) for i in mine]
    queries = [products.fetch_query(q[row], keys.thread, config.real_heads) for row in rows]
    head_weights = [products.fetch_weights(weights[row], keys.thread, config.real_heads) for row in rows]

    def stage(i: Value, query: list[list[Value]], pairs: list[Value]) -> None:
        products.stage_weights(pairs, cta.shared.weights, i, keys.thread)
        products.stage_query(query, keys.thread, _query(cta, config, i), keys.pool.format)

    for i, query, pairs in zip(mine, queries, head_weights, strict=True):
        pl.when(i < group.count)(functools.partial(stage, i, query, pairs))


def _score_tile(cta: Cta, config: Config, group: Group, keys: list[list[Value]]) -> list[Value]:
    """A BF16 pair for each product: this lane's row's scores of the quad's two keys."""
    pairs = [_score_rows(cta, config, keys, 0)]
    for start in range(config.rows_at_once, config.rows, config.rows_at_once):
        # Without a branch between products, their accumulators would spill.
        score = functools.partial(_score_rows, cta, config, keys, start)
        pairs.append(lax.cond(start < group.count, score, lambda: lanes.i32(0)))
    return pairs


def _score_rows(cta: Cta, config: Config, keys: list[list[Value]], first_row: int) -> Value:
    """One product. All four lanes of a quad get every row's sums, and each keeps one row's."""
    rows = range(first_row, min(first_row + config.rows_at_once, config.rows))
    rectified = products.multiply(keys, _query(cta, config, first_row), len(rows) * config.heads)
    weights = [products.read_weights(cta.shared.weights, row, cta.thread, config.heads) for row in rows]
    mine, *others = [products.weigh(rectified, pairs, config.lacking, i) for i, pairs in enumerate(weights)]
    for i, sums in enumerate(others, 1):
        mine = [lanes.pick(cta.thread & 3 == i, *pair) for pair in zip(sums, mine, strict=True)]
    return packed.round_to_pair(*mine)
