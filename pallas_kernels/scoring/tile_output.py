"""Turns the products of `tile_scorer` into scores, and writes them.

This part is per thread, because it shares its order of summation with the gathering scorers (`plain_products`), and
because Pallas has no masked stores. The four lanes of a quad each have a part of every sum, and swap halves twice:

    lane of the quad      0          1          2          3
    has parts of          both keys, all rows
    after distance 1      top        bottom     top        bottom     all rows
    after distance 2      top        bottom     top        bottom
                          first half of rows    second half of rows
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.gpu import floats, lanes, tiles
from pallas_kernels.gpu.floats import Floats
from pallas_kernels.gpu.memory import Global, Shared
from pallas_kernels.gpu.ptx import Value, address_of
from pallas_kernels.gpu.tile_interpreter import StandIn
from pallas_kernels.groups import Group
from pallas_kernels.reference import topk
from pallas_kernels.scoring.context import BLOCK, Context
from pallas_kernels.scoring.output import RowWriter, Targets
from pallas_kernels.scoring.plain_products import PlainProducts, weigh
from pallas_kernels.scoring.stream import TILE
from pallas_kernels.scoring.tile_config import TileConfig


class Outputs(NamedTuple):
    """With what it takes to fill them."""

    context: Context
    weights: Global
    scores: Global
    maxima: Global | None


class Tile(NamedTuple):
    stage: Value
    place: Value
    """Within its chunk."""
    column: Value
    """Its first."""
    exists: Value
    """1 or 0."""


type Finisher = Callable[[jax.Array, Tile], None]
"""Takes the products `[64, rows x heads]` of a tile."""


def finisher(warpgroup: tiles.Warpgroup, config: TileConfig, outputs: Outputs, rows: Group) -> Finisher:
    """For a consumer's rows. Their count may exceed `rows_at_once`, or be negative."""
    if warpgroup.is_interpreted:
        return functools.partial(_finish_in_arrays, warpgroup.shared.scales, config, outputs, rows)
    return _by_thread(Shared(address_of(warpgroup.shared.scales, writes=False)[0]), config, outputs, rows)


def _swap_halves(first: Floats, second: Floats, lane: Value, distance: int) -> Floats:
    """The sums of `first` over two lanes in the lower of them, and of `second` in the higher."""
    is_higher = lane & distance != 0
    return floats.pick(is_higher, second, first) + floats.pick(is_higher, first, second).shuffle_xor(distance)


def _by_thread(scales: Shared, config: TileConfig, outputs: Outputs, rows: Group) -> Finisher:
    context, weights, scores, maxima = outputs
    thread, each = lanes.thread_index(), max(config.rows_at_once // 2, 1)
    key = (thread >> 5 & 3) * 16 + (thread & 1) * 8 + (thread >> 2 & 7)

    def load_weights(i: int) -> list[Value]:
        mine, stride = weights.at(rows.first + i, 2 * (thread & 3)), cast(int, weights.strides[1])
        offsets = [(first + odd) * stride for first in range(0, config.heads, 8) for odd in (0, 1)]
        words = [mine.load(weights.dtype.itemsize, offset=x, where=i < rows.count, other=0)[0] for x in offsets]
        return [floats.widen([word], weights.dtype).words[0] for word in words]

    def writer(i: Value) -> RowWriter:
        row = rows.first + i
        length = context.length(lanes.pick(i < lanes.least(rows.count, config.rows_at_once), row, lanes.INT_MAX))
        return RowWriter.of(Targets(scores, maxima, PlainProducts.dtype), context, row, length, lanes.BETWEEN_QUADS)

    my_weights = list(map(load_weights, range(config.rows_at_once)))
    writers = [writer((thread >> 1 & 1) * each + i) for i in range(each)]

    def finish(products: jax.Array, tile: Tile) -> None:
        scale = Floats(scales.load((tile.stage * config.tiles + tile.place) * TILE + key))
        sums = weigh(tiles.registers(products), my_weights)
        sums = _swap_halves(sums[::2], sums[1::2], thread, 1)
        sums = _swap_halves(sums[:each], sums[each:], thread, 2) if len(sums) > 1 else sums + sums.shuffle_xor(2)
        column = tile.column + key
        for out, score in zip(writers, (sums * scale).words, strict=True):
            out.write(column, [score], lanes.pick(column < out.columns, tile.exists, 0))

    return finish


def _finish_in_arrays(
    scales: jax.Ref, config: TileConfig, outputs: Outputs, rows: Group, products: jax.Array, tile: Tile
) -> None:
    """The stand-in, for Pallas's interpreter."""
    context, (weights, scores, maxima) = outputs.context, cast(tuple[StandIn, StandIn, StandIn | None], outputs[1:])
    scale = lax.bitcast_convert_type(scales[tile.stage, tile.place].reshape(TILE, -1), jnp.float32)
    columns = tile.column + jnp.arange(TILE)

    @lanes.for_each(0, lanes.least(rows.count, config.rows_at_once))
    def _(i: Value) -> None:
        row, length = rows.first + i, context.length(rows.first + i)
        mine = lax.dynamic_slice_in_dim(products, i * config.heads, config.heads, axis=1)
        values = (jnp.maximum(mine, 0) * weights[row].part(0, config.heads)[...]).sum(1) * scale
        visible = (columns < length) & (tile.exists == 1)
        if context.kept:
            values = jnp.where(context.kept.has(columns, length), jnp.inf, values)
        values = jnp.where(visible, values, -jnp.inf) if scores.dtype == np.float32 else topk.ordinals(values, visible)

        @pl.when(tile.column < length)
        def _() -> None:
            scores[row].part(tile.column, TILE)[...] = values
            if maxima:
                maxima[row].part(tile.column // BLOCK, TILE // BLOCK)[...] = values.reshape(-1, BLOCK).max(1)
