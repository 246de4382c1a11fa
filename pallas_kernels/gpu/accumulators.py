"""Arrays in the registers of a warpgroup, as `wgmma` leaves them and takes them for its left operand.

Pallas's interpreter cannot multiply from registers, so there an `Accumulator` is a plain array.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpu.tiles import Warpgroup

type Shape = tuple[int, int]

_LAYOUT = plgpu.Layout.WGMMA


@dataclasses.dataclass
class Accumulator:
    ref: Any

    def add(self, left: jax.Array, right: Any, *, transposed: bool = False) -> None:
        """Starts adding a product with a ref in shared memory, or with its transpose."""
        plgpu.wgmma(self.ref, left, right.T if transposed else right)

    def read(self, pending: int = 0) -> jax.Array:
        """Waits for all of the warpgroup's products but the latest `pending`."""
        sums = plgpu.wgmma_accumulator_load(self.ref, wait_n=pending)
        return cast(jax.Array, lax.optimization_barrier(sums))  # No use may precede the wait.

    def write(self, x: jax.Array) -> None:
        self.ref[...] = x


class _Interpreted(Accumulator):
    def add(self, left: jax.Array, right: Any, *, transposed: bool = False) -> None:
        self.ref += jnp.dot(left, right[...].T if transposed else right[...], preferred_element_type=jnp.float32)

    def read(self, pending: int = 0) -> jax.Array:
        return cast(jax.Array, self.ref)

    def write(self, x: jax.Array) -> None:
        self.ref = x


def scoped[T](warpgroup: Warpgroup, body: Callable[..., T], shapes: Sequence[Shape], *arguments: object) -> T:
    """`body(*arguments, *accumulators)`, with float32 zeros in each. It must use them outside any branch or loop."""
    if warpgroup.is_interpreted:
        return body(*arguments, *(_Interpreted(jnp.zeros(shape, jnp.float32)) for shape in shapes))
    kinds = (plgpu.ACC(shape, jnp.float32) for shape in shapes)
    return cast(T, pl.run_scoped(lambda *refs: body(*arguments, *map(Accumulator, refs)), *kinds))


def load(ref: Any) -> jax.Array:
    return plgpu.load(ref, layout=_LAYOUT)


def load_transposed(warpgroup: Warpgroup, ref: Any) -> jax.Array:
    return cast(jax.Array, ref[...].T) if warpgroup.is_interpreted else load(ref.T)


def store_transposed(warpgroup: Warpgroup, ref: Any, x: jax.Array) -> None:
    if warpgroup.is_interpreted:
        ref[...] = x.T
    else:
        ref.T[...] = x


def spread(vector: Any, shape: Shape, axis: int) -> jax.Array:
    """A vector in shared memory, laid along an axis and repeated along the other."""
    loaded = plgpu.load(vector, layout=_LAYOUT.reduce(1 - axis), optimized=False)
    return cast(jax.Array, plgpu.layout_cast(lax.broadcast_in_dim(loaded, shape, [axis]), _LAYOUT))


def indices(shape: Shape, axis: int) -> jax.Array:
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=_LAYOUT)
