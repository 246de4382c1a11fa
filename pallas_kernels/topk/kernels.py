"""The kernels that select from long rows, in ascending order of index.

In `top_k` a CTA or a cluster takes each row; `select` has its shared memory and its limits. For the longest rows
`segment_maxima` runs first, whose CTAs share the rows out by their lengths (`schedule`). That is bound by memory.
"""

from jax.experimental import pallas as pl

from pallas_kernels.gpu import lanes
from pallas_kernels.gpu.kernel import Cta
from pallas_kernels.gpu.memory import Global
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.schedule import Crew, Job, Schedule, Stretch
from pallas_kernels.topk import maxima, select
from pallas_kernels.topk.config import Config
from pallas_kernels.topk.ordinals import Row
from pallas_kernels.topk.rows import Results, Rows


def segment_maxima(
    cta: Cta, *, rows: Rows[Global], out: Global, segment: int, direct: int, skewed: bool, ctas: int
) -> None:
    """Of the rows longer than `direct`. Segments count from the row's start, or if `skewed` from `Row.base`."""
    lanes.await_previous_kernel()

    def row(index: Value) -> Row:
        return rows.row(index) if skewed else Row.unskewed(rows.scores, index, rows.bounds(index)[1])

    def chunks(end: Value) -> Value:
        return lanes.pick(end > direct, lanes.divide_up(end, maxima.CHUNK), 0)

    schedule = Schedule(rows.count, lambda index: Job(row(index).end), chunks, gap=0)

    @schedule.for_each_stretch(cta.thread, cta.index, ctas, Crew.of(cta, maxima.THREADS))
    def _(stretch: Stretch) -> None:
        maxima.reduce(cta, row(stretch.row), out[stretch.row], segment, stretch.first, stretch.stop)


def top_k(
    cta: Cta,
    *,
    rows: Rows[Global],
    best: Global | None,
    offsets: Global | None,
    results: Results[Global],
    k: Value,
    config: Config,
) -> None:
    """`best` is from `segment_maxima`."""
    index = cta.index
    rows.prefetch(index)
    select.prepare(cta, config)
    if best is None:
        lanes.await_previous_kernel()
    scores = rows.row(index)
    if best is not None:  # `segment_maxima` admits this kernel only after its own wait, so a short row can go ahead.
        lanes.admit_next_kernel()
        pl.when(scores.end > config.direct)(lanes.await_previous_kernel)
    destination = results.destination(rows, index, scores, offsets)
    segments = None if best is None else maxima.row(best, index, scores, config.segment).load
    select.select(cta, config, k, scores, segments, destination)
    if best is not None:  # The next kernel takes this one's end for the end of all before it.
        lanes.await_previous_kernel()
