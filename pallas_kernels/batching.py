"""Launches the kernels of a call that is under `vmap`, or whose number of rows is symbolic.

An axis of `vmap` joins the rows if it can, so that one launch is shaped for all of them. Otherwise it is a loop.
"""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.flat_call import Arrays, FlatCall, RowLayout, Shaped
from pallas_kernels.targets import Target

_SLAB = 16
"""A kernel's grid is fixed, so a symbolic number of rows goes through a loop, this many at a time."""


def _joins_rows(call: FlatCall, level: tuple[bool, ...]) -> bool:
    return bool(call.rows and all(axis is not None for axis, has in zip(call.rows.operands, level, strict=True) if has))


def obstacle(call: FlatCall, operands: Sequence[Shaped]) -> str | None:
    """Why the kernels cannot take these shapes, or None if they can."""
    for i, x in enumerate(operands):
        sizes = list(x.shape[call.mapped_axes(i) :])
        if call.rows and (axis := call.rows.operands[i]) is not None:
            del sizes[axis : axis + call.rows.count]
        if any(map(jax.export.is_symbolic_dim, sizes)):
            return f"{call.op.name} has an array of shape {x.shape}, and only independent rows may be symbolic"
    return None


def launch(call: FlatCall, target: Target, operands: Arrays) -> Arrays:
    if call.rows and call.mapped and _joins_rows(call, call.mapped[-1]):
        return _joining(call, call.rows, target, operands)
    if call.mapped:
        return _looping(call, target, operands)
    if call.rows and any(jax.export.is_symbolic_dim(size) for x in operands for size in x.shape):
        return _in_slabs(call, call.rows, target, operands)
    return call.launch(target, operands)


def _merge(x: jax.Array, first: int, count: int) -> jax.Array:
    return x.reshape(*x.shape[:first], math.prod(x.shape[first : first + count]), *x.shape[first + count :])


def _joining(call: FlatCall, rows: RowLayout, target: Target, operands: Arrays) -> Arrays:
    """The innermost `vmap`'s axis becomes part of the first axis of rows; or that axis, if there was none."""
    level, types = call.mapped[-1], call.result_types(operands)
    outer = dataclasses.replace(call, mapped=call.mapped[:-1], rows=dataclasses.replace(rows, count=max(rows.count, 1)))
    place = len(outer.mapped)
    size = types[0].shape[place]

    def join(i: int, x: jax.Array, axis: int | None) -> jax.Array:
        if axis is None:
            return x
        before = outer.mapped_axes(i)
        if not level[i]:
            x = jnp.broadcast_to(jnp.expand_dims(x, before), (*x.shape[:before], size, *x.shape[before:]))
        return _merge(jnp.moveaxis(x, before, before + axis), before + axis, 1 + min(rows.count, 1))

    def split(x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        joined = place + rows.results
        x = x.reshape(*shape[:place], *shape[place + 1 : joined + 1], size, *shape[joined + 1 :])
        return jnp.moveaxis(x, joined, place)

    results = launch(outer, target, list(map(join, range(len(operands)), operands, rows.operands)))
    return list(map(split, results, [x.shape for x in types]))


def _looping(call: FlatCall, target: Target, operands: Arrays) -> Arrays:
    def turn(slices: dict[int, jax.Array]) -> Arrays:
        return launch(call.without_outer_map(), target, [slices.get(i, x) for i, x in enumerate(operands)])

    return list(lax.map(turn, {i: x for i, x in enumerate(operands) if call.mapped[0][i]}))


def _in_slabs(call: FlatCall, rows: RowLayout, target: Target, operands: Arrays) -> Arrays:
    """The last slab is filled up with zeros, which make rows that see nothing."""
    slab, types = _SLAB * rows.together, call.result_types(operands)
    count = math.prod(types[0].shape[rows.results :][: rows.count])
    slabs = (count + slab - 1) // slab

    def cut(x: jax.Array, axis: int | None) -> jax.Array:
        if axis is None:
            return x
        x = _merge(x, axis, rows.count)
        x = jnp.pad(x, [(0, slabs * slab - count) if i == axis else (0, 0) for i in range(x.ndim)])
        return jnp.moveaxis(x.reshape(*x.shape[:axis], slabs, slab, *x.shape[axis + 1 :]), axis, 0)

    def join(x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        x = _merge(jnp.moveaxis(x, 0, rows.results), rows.results, 2)
        return lax.dynamic_slice_in_dim(x, 0, count, rows.results).reshape(shape)

    looped = dataclasses.replace(call, mapped=(tuple(axis is not None for axis in rows.operands),))
    results = _looping(looped, target, list(map(cut, operands, rows.operands)))
    return list(map(join, results, [x.shape for x in types]))
