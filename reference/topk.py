"""The selection rule, and `top_k`."""

import functools
import math
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.records import Selection, Table
from pallas_kernels.reference import tables

_LOWEST, _HIGHEST = -(2**31), 2**31 - 1


def ordinals(scores: jax.Array, eligible: jax.Array) -> jax.Array:
    """Integers that order like the scores: -0 equals +0, NaN equals -inf, and what is not eligible is below both.

    They come from the bits, because float comparisons flush subnormals on some devices.
    """
    scores = jnp.where(jnp.isnan(scores), -jnp.inf, scores)
    bits = lax.bitcast_convert_type(scores, f"int{8 * scores.dtype.itemsize}")
    size = (bits & jnp.iinfo(bits.dtype).max).astype(jnp.int32)
    return jnp.where(eligible, jnp.where(bits < 0, -size, size), _LOWEST)


@functools.partial(jax.jit, static_argnums=1)
def _columns_of_largest(order: jax.Array, k: int) -> jax.Array:
    def by_floats(order: jax.Array) -> jax.Array:
        """A CPU sorts whole rows unless they are float32, whose bits it puts in IEEE's total order."""
        return lax.top_k(lax.bitcast_convert_type(jnp.where(order < 0, order ^ _HIGHEST, order), jnp.float32), k)[1]

    columns: jax.Array = lax.platform_dependent(order, cpu=by_floats, default=lambda x: lax.top_k(x, k)[1])
    return columns


def best(order: jax.Array, k: int) -> jax.Array:
    """The columns of each row's best `k` eligible ordinals, the lower column among equals: ascending, then -1."""
    width = order.shape[1]
    columns = _columns_of_largest(order, min(k, width))
    columns = jnp.sort(jnp.where(jnp.take_along_axis(order, columns, 1) > _LOWEST, columns, width))
    columns = jnp.where(columns < width, columns, -1).astype(jnp.int32)
    return jnp.pad(columns, ((0, 0), (0, k - columns.shape[1])), constant_values=-1)


def shifted(picks: jax.Array, offsets: jax.Array | None) -> jax.Array:
    """-1 stays, and so does a sum that would not fit an int32."""
    if offsets is None:
        return picks
    moved = picks + jnp.clip(offsets, _LOWEST, _HIGHEST).astype(jnp.int32)[:, None]
    fits = (offsets[:, None] > _LOWEST) & (offsets[:, None] < _HIGHEST - jnp.maximum(picks, 0))
    return jnp.where((picks >= 0) & fits, moved, -1)


def top_k(
    scores: jax.Array,
    k: int,
    lengths: jax.Array | None = None,
    *,
    starts: jax.Array | None = None,
    return_values: bool = False,
    offsets: jax.Array | None = None,
    table: Table[jax.Array] | None = None,
    order: Literal["index", "score"] = "index",
) -> Any:
    *leading, width = scores.shape
    rows = math.prod(leading)
    lengths, starts, offsets = jax.tree.map(lambda x: x.reshape(rows), (lengths, starts, offsets))
    result = _top_k(scores.reshape(rows, width), k, lengths, starts, return_values, offsets, table, order == "score")
    return jax.tree.map(lambda x: x.reshape(*leading, k), result)


def _best_first(scores: jax.Array, eligible: jax.Array, k: int) -> jax.Array:
    """The columns of each row's best `k` eligible scores, the lower column among equals; then -1."""
    if jnp.issubdtype(scores.dtype, jnp.integer):  # No value is free to stand for what is not eligible.
        column = lax.broadcasted_iota(jnp.int32, scores.shape, 1)
        columns = lax.sort((~eligible, ~scores, column), num_keys=3)[2][:, :k]
    else:
        columns = _columns_of_largest(ordinals(scores, eligible), k)
    return jnp.where(jnp.take_along_axis(eligible, columns, 1), columns, -1)


@functools.partial(jax.jit, static_argnums=1)
def _best_first_of_whole_rows(scores: jax.Array, k: int) -> jax.Array:
    def by_the_rule() -> jax.Array:
        return _columns_of_largest(ordinals(scores, jnp.bool(True)), k)

    def without_a_copy() -> jax.Array:
        """`lax.top_k` agrees with the rule unless it picks a zero, NaN or -inf."""
        values, columns = lax.top_k(scores, k)
        chosen: jax.Array = lax.cond(((values != 0) & (values > -jnp.inf)).all(), lambda: columns, by_the_rule)
        return chosen

    if jnp.issubdtype(scores.dtype, jnp.integer):
        return lax.top_k(scores, k)[1]
    on_cpu = without_a_copy if scores.dtype == jnp.float32 else by_the_rule
    best_columns: jax.Array = lax.platform_dependent(cpu=on_cpu, default=by_the_rule)
    return best_columns


def _top_k(
    scores: jax.Array,
    k: int,
    lengths: jax.Array | None,
    starts: jax.Array | None,
    return_values: bool,
    offsets: jax.Array | None,
    table: Table[jax.Array] | None,
    by_score: bool,
) -> Any:
    rows, width = scores.shape
    first = jnp.zeros((rows, 1), jnp.int32) if starts is None else jnp.clip(starts, 0, width).astype(jnp.int32)[:, None]
    index = jnp.arange(width, dtype=jnp.int32) - first
    eligible = index >= 0
    if lengths is not None:
        eligible &= index < lengths[:, None]
    if table is not None:
        eligible &= index < tables.capacity(table)
    if lengths is None and starts is None and table is None:
        columns = _best_first_of_whole_rows(scores, min(k, width))
    else:
        columns = _best_first(scores, eligible, min(k, width))
    if not by_score:
        columns = jnp.sort(columns.astype(jnp.uint32)).astype(jnp.int32)  # -1 goes last.
    columns = jnp.pad(columns, ((0, 0), (0, k - columns.shape[1])), constant_values=-1)
    picked = columns >= 0
    picks = jnp.where(picked, columns - first, -1)
    result: Any = shifted(picks, offsets)
    if table is not None:
        result = Selection(result, tables.slots_of(table, picks))
    if return_values:
        padding = -jnp.inf if jnp.issubdtype(scores.dtype, jnp.floating) else -1
        return jnp.where(picked, jnp.take_along_axis(scores, columns, 1), padding), result
    return result
