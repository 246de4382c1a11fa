"""The kernels of `top_k`: one selection by a block or a cluster per row, after group maxima for the longest rows."""

from typing import Any

from jax.experimental import pallas as pl

from pallas_kernels import tables
from pallas_kernels.gpu import lanes
from pallas_kernels.gpu.kernel import Block
from pallas_kernels.gpu.memory import Global
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.gpu.pytree import pytree
from pallas_kernels.records import Table
from pallas_kernels.topk import maxima, select
from pallas_kernels.topk.config import Config
from pallas_kernels.topk.keys import Row


@pytree
class Windows:
    """The part of each row that is ranked. Holds `Buffer`s on the host and `Global`s in a kernel."""

    scores: Any
    lengths: Any
    starts: Any = None
    table: Table | None = None

    def row(self, index: Value) -> Row:
        return Row.window(self.scores, index, *self.span(index))

    def prefetch(self, index: Value) -> None:
        """The scores are fresh from the previous kernel, but their bounds are likely to have left L2."""
        for bounds in filter(None, (self.lengths, self.starts)):
            bounds.at(index).prefetch(where=index < self.scores.shape[0])

    def span(self, index: Value) -> tuple[Value, Value]:
        """The start and the length; empty for a row past the last."""
        rows, width = self.scores.shape
        exists = index < rows
        start, length = 0, lanes.pick(exists, width, 0)
        if self.lengths is not None:
            length = self.lengths.integer(index, where=exists, other=0)
        if self.starts is not None:
            start = lanes.clamp(self.starts.integer(index, where=exists, other=0), 0, width)
        if self.table is not None:
            length = lanes.least(length, tables.capacity(self.table))
        return start, lanes.clamp(length, 0, width - start)


def group_maxima(
    block: Block, *, windows: Windows, out: Global, group: int, direct: int, skewed: bool, parts: int
) -> None:
    """Of the rows that are longer than `direct`. Groups count from the row's start, or if `skewed` from `Row.base`."""
    index = lanes.divide(block.index, parts)
    windows.prefetch(index)
    lanes.await_previous_kernel()
    scores = windows.row(index) if skewed else Row.unskewed(windows.scores, index, windows.span(index)[1])
    pl.when(scores.end > direct)(
        lambda: maxima.reduce(block, scores, out[index], group, block.index & (parts - 1), parts)
    )


def top_k(
    block: Block,
    *,
    windows: Windows,
    best: Global | None,
    offsets: Global | None,
    outputs: tuple[Global | None, Global | None, Global | None],
    k: Value,
    config: Config,
) -> None:
    """The outputs are indices, slots and values."""
    index = block.index
    windows.prefetch(index)
    select.prepare(block, config)
    lanes.await_previous_kernel()
    exists = index < windows.scores.shape[0]
    scores = windows.row(index)
    offset = 0 if offsets is None else offsets.integer(index, where=exists)
    line = windows.table and tables.Line.of(windows.table, index, exists)

    def words(picks: list[Value], exist: list[Value]) -> list[list[Value] | None]:
        pairs, size = list(zip(picks, exist, strict=True)), scores.dtype.itemsize
        slots = values = None
        if outputs[2] is not None:
            values = [scores.base.advance(x + scores.skew, size).load(size, where=where)[0] for x, where in pairs]
        if line and outputs[1] is not None:
            slots = line.slots(picks, exist)
        if offsets is not None:  # An int64 beyond either end was saturated.
            picks = [lanes.pick((offset > lanes.INT_MIN) & (offset < lanes.INT_MAX - x), x + offset, -1) for x in picks]
        return [picks, slots, values]

    groups = None if best is None else maxima.row(best, index, scores, config.group)
    select.select(block, config, k, scores, groups, lambda picks: select.write(picks, index, outputs, words))
