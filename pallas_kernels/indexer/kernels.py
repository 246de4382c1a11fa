"""The kernels that follow the scorer in a layer: choosing positions, and publishing blocks.

A CTA or a cluster takes each row, and a source layer has a second one beside it for the row's blocks. Both call
`topk.select`, which has the shared memory and the limits. The scorer has left the rows' ordinals in L2, and the best of
each block with them, which serve as the maxima of segments.
"""

import dataclasses

import jax
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import tables
from pallas_kernels.gpu import lanes
from pallas_kernels.gpu.kernel import Cta
from pallas_kernels.gpu.memory import Global
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.indexer.listing import Listing
from pallas_kernels.records import Selection
from pallas_kernels.scoring.context import BLOCK, Context
from pallas_kernels.scoring.slab import Slab
from pallas_kernels.topk import maxima, select
from pallas_kernels.topk.config import Config
from pallas_kernels.topk.ordinals import Row
from pallas_kernels.topk.output import Destination, shifted
from pallas_kernels.topk.rows import Rows
from pallas_kernels.topk.team import Loader


def select_positions(
    cta: Cta,
    *,
    context: Context,
    within: Slab | None,
    scores: Global,
    block_maxima: Global | None,
    offsets: Global | None,
    out: Selection[Global | None],
    published: Global | None,
    k: Value,
    num_candidates: int,
    config: Config,
) -> None:
    row = cta.index if published is None else cta.index >> 1
    has_output: Value = True
    if within:
        slab = within.opened()
        context, (out, published) = context.within(slab), jax.tree.map(slab.of_output, (out, published))
        offsets = offsets and slab.of_input(offsets)
        has_output = row < lanes.largest([x.shape[0] for x in jax.tree.leaves((out, published))])

    @pl.when(has_output)
    def _() -> None:
        select.prepare(cta, config)
        # The scorer admits this kernel only after its own wait, so everything but its output is ready.
        length = context.length(row)
        line = tables.Line.of(context.table, row, row < context.rows)
        offset = None if offsets is None else offsets.integer(row, where=row < context.rows)
        listing = None if context.reach is None else Listing.of(context, row, length)
        lanes.await_previous_kernel()

        def words(columns: list[Value], exist: list[Value]) -> list[list[Value] | None]:
            positions = _positions(context, row, columns, exist)
            return [shifted(positions, offset), line.slots(positions, exist) if out.slots else None]

        def choose() -> None:
            ordinals = Row.of(scores, row, 0, context.columns(length))
            segments: Loader | None = None
            if block_maxima and config.segment:
                segments = maxima.row(block_maxima, row, ordinals, BLOCK).load
                segments = listing.maxima(block_maxima[row], segments) if listing else segments
            destination = Destination(row, [out.positions, out.slots], words)
            select.select(cta, config, k, listing.scores(ordinals) if listing else ordinals, segments, destination)

        if published is None or block_maxima is None:
            choose()
        else:
            for_blocks = dataclasses.replace(config, longest=config.longest // BLOCK, segment=0)
            lax.cond(
                cta.index & 1 == 1,
                lambda: _publish(cta, for_blocks, row, length, block_maxima, num_candidates, published),
                choose,
            )


def publish_blocks(
    cta: Cta, *, rows: Rows[Global], block_maxima: Global, out: Global, num_candidates: int, config: Config
) -> None:
    select.prepare(cta, config)
    _, length = rows.bounds(cta.index)  # The kernel of maxima has waited for it.
    lanes.await_previous_kernel()
    _publish(cta, config, cta.index, length, block_maxima, num_candidates, out)


def _positions(context: Context, row: Value, columns: list[Value], exist: list[Value]) -> list[Value]:
    if context.candidates is None:
        return columns
    blocks = [context.block_of(row, column, where) for column, where in zip(columns, exist, strict=True)]
    return [block * BLOCK + (column & (BLOCK - 1)) for block, column in zip(blocks, columns, strict=True)]


def _publish(cta: Cta, config: Config, row: Value, length: Value, best: Global, count: int, out: Global) -> None:
    """The newest block always has a place and is the last in order, so the others compete for the rest."""
    newest = lanes.divide_up(length, BLOCK) - 1
    config = dataclasses.replace(config, most_k=count - 1, usual_k=0)
    others = Row.of(best, row, 0, lanes.greatest(newest, 0))
    select.select(cta, config, count - 1, others, None, Destination(row, [out], last=newest))
