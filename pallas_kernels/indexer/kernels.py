"""The kernels that follow the scorer in a layer: choosing positions and publishing blocks."""

import dataclasses
from typing import Any

import jax
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import tables
from pallas_kernels.fp4.context import BLOCK, Context
from pallas_kernels.fp4.window import Window
from pallas_kernels.gpu import lanes
from pallas_kernels.gpu.kernel import Block
from pallas_kernels.gpu.memory import Global
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.records import Selection
from pallas_kernels.topk import maxima, select
from pallas_kernels.topk.config import Config
from pallas_kernels.topk.kernels import Windows
from pallas_kernels.topk.keys import Row


def _publish(block: Block, config: Config, row: Value, length: Value, best: Global, count: int, out: Global) -> None:
    """The newest block always has a place and is the last in order, so the others compete for the rest."""
    newest = lanes.divide_up(length, BLOCK) - 1

    def finish(picks: select.Picks) -> None:
        select.write(picks, row, [out], lambda blocks, _: [blocks], last=newest)

    config = dataclasses.replace(config, most_k=count - 1, usual_k=0)
    select.select(block, config, count - 1, Row.window(best, row, 0, lanes.greatest(newest, 0)), None, finish)


def select_positions(
    block: Block, *, context: Context, window: Window | None, out: Selection, published: Global | None, **rest: Any
) -> None:
    """A cluster per row selects positions; a source layer has a second one beside it, for the row's blocks."""
    row = block.index if published is None else block.index >> 1
    if window is None:
        _select_row(block, row, context, out, published, **rest)
        return
    window = window.opened()
    context, (out, published) = context.within(window), jax.tree.map(window.of_output, (out, published))
    rows = lanes.largest([x.shape[0] for x in jax.tree.leaves((out, published))])
    pl.when(row < rows)(lambda: _select_row(block, row, context, out, published, **rest))


def _select_row(
    block: Block,
    row: Value,
    context: Context,
    out: Selection,
    published: Global | None,
    *,
    scores: Global,
    block_maxima: Global | None,
    k: Value,
    num_candidates: int,
    config: Config,
) -> None:
    select.prepare(block, config)
    # The scorer admits this kernel only after its own wait, so everything but its output is ready.
    length = context.length(row)
    line = tables.Line.of(context.table, row, row < context.rows)
    lanes.await_previous_kernel()

    def words(columns: list[Value], exist: list[Value]) -> list[list[Value] | None]:
        positions = columns
        if context.candidates is not None:
            blocks = [context.block_of(row, column, where) for column, where in zip(columns, exist, strict=True)]
            positions = [b * BLOCK + (column & (BLOCK - 1)) for b, column in zip(blocks, columns, strict=True)]
        return [positions, out.slots and line.slots(positions, exist)]

    def choose() -> None:
        keys = Row.window(scores, row, 0, context.columns(length))
        groups = maxima.row(block_maxima, row, keys, BLOCK) if block_maxima and config.group else None
        outputs = [out.positions, out.slots]
        select.select(block, config, k, keys, groups, lambda picks: select.write(picks, row, outputs, words))

    if published is None or block_maxima is None:
        choose()
    else:
        publish_config = dataclasses.replace(config, longest=config.longest // BLOCK, group=0)
        publish = lambda: _publish(block, publish_config, row, length, block_maxima, num_candidates, published)  # noqa: E731
        lax.cond(block.index & 1 == 1, publish, choose)


def publish_blocks(
    block: Block, *, windows: Windows, block_maxima: Global, out: Global, num_candidates: int, config: Config
) -> None:
    select.prepare(block, config)
    length = windows.span(block.index)[1]  # The kernel of maxima has waited for it.
    lanes.await_previous_kernel()
    _publish(block, config, block.index, length, block_maxima, num_candidates, out)
