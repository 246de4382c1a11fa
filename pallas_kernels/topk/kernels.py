"""The kernels of `top_k`.

In `top_k` a CTA or a cluster takes each row; `select` has its shared memory and its limits. For the longest rows
`segment_maxima` runs first, whose CTAs share the rows out by their lengths (`schedule`). That is bound by memory.
"""

from jax.experimental import pallas as pl

from pallas_kernels import tables
from pallas_kernels.gpu import lanes
from pallas_kernels.gpu.kernel import Cta
from pallas_kernels.gpu.memory import Global
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.gpu.pytree import pytree
from pallas_kernels.records import Table
from pallas_kernels.schedule import Crew, Job, Schedule, Stretch
from pallas_kernels.topk import maxima, select
from pallas_kernels.topk.config import Config
from pallas_kernels.topk.ordinals import Row
from pallas_kernels.topk.output import Destination


@pytree
class Rows[A: Global]:
    """The scores, and which of each row's compete."""

    scores: A
    lengths: Global | None
    starts: Global | None = None
    table: Table[Global] | None = None

    def row(self, index: Value) -> Row:
        return Row.of(self.scores, index, *self.bounds(index))

    def prefetch(self, index: Value) -> None:
        """The scores are fresh from the previous kernel, but their bounds are likely to have left L2."""
        for bounds in filter(None, (self.lengths, self.starts)):
            bounds.at(index).prefetch(where=index < self.scores.shape[0])

    def bounds(self, index: Value) -> tuple[Value, Value]:
        """The start and the length; empty for a row past the last."""
        rows, width = self.scores.shape
        exists = index < rows
        start: Value = 0
        length = lanes.pick(exists, width, 0)
        if self.lengths is not None:
            length = self.lengths.integer(index, where=exists, other=0)
        if self.starts is not None:
            start = lanes.clamp(self.starts.integer(index, where=exists, other=0), 0, width)
        if self.table is not None:
            length = lanes.least(length, tables.capacity(self.table))
        return start, lanes.clamp(length, 0, width - start)


def segment_maxima(
    cta: Cta, *, rows: Rows[Global], out: Global, segment: int, direct: int, skewed: bool, ctas: int
) -> None:
    """Of the rows longer than `direct`. Segments count from the row's start, or if `skewed` from `Row.base`."""
    lanes.await_previous_kernel()

    def row(index: Value) -> Row:
        return rows.row(index) if skewed else Row.unskewed(rows.scores, index, rows.bounds(index)[1])

    def chunks(end: Value) -> Value:
        return lanes.pick(end > direct, lanes.divide_up(end, maxima.CHUNK), 0)

    schedule = Schedule(rows.scores.shape[0], lambda index: Job(row(index).end), chunks, gap=0)

    @schedule.for_each_stretch(cta.thread, cta.index, ctas, Crew.of(cta, maxima.THREADS))
    def _(stretch: Stretch) -> None:
        maxima.reduce(cta, row(stretch.row), out[stretch.row], segment, stretch.first, stretch.stop)


def top_k(
    cta: Cta,
    *,
    rows: Rows[Global],
    best: Global | None,
    offsets: Global | None,
    outputs: tuple[Global | None, Global | None, Global | None],
    k: Value,
    config: Config,
) -> None:
    """`best` is from `segment_maxima`. The outputs are indices, slots and values."""
    index, (_, out_slots, out_values) = cta.index, outputs
    rows.prefetch(index)
    select.prepare(cta, config)
    if best is None:
        lanes.await_previous_kernel()
    exists = index < rows.scores.shape[0]
    scores = rows.row(index)
    if best is not None:  # `segment_maxima` admits this kernel only after its own wait, so a short row can go ahead.
        lanes.admit_next_kernel()
        pl.when(scores.end > config.direct)(lanes.await_previous_kernel)
    offset = 0 if offsets is None else offsets.integer(index, where=exists)
    line = rows.table and tables.Line.of(rows.table, index, exists)

    def words(picks: list[Value], exist: list[Value]) -> list[list[Value] | None]:
        pairs, size = list(zip(picks, exist, strict=True)), scores.dtype.itemsize
        slots = values = None
        if out_values is not None:
            values = [scores.base.advance(x + scores.skew, size).load(size, where=where)[0] for x, where in pairs]
        if line and out_slots is not None:
            slots = line.slots(picks, exist)
        if offsets is not None:  # An int64 beyond either end was saturated.
            picks = [lanes.pick((offset > lanes.INT_MIN) & (offset < lanes.INT_MAX - x), x + offset, -1) for x in picks]
        return [picks, slots, values]

    segments = None if best is None else maxima.row(best, index, scores, config.segment).load
    select.select(cta, config, k, scores, segments, Destination(index, outputs, words))
    if best is not None:  # The next kernel takes this one's end for the end of all before it.
        lanes.await_previous_kernel()
