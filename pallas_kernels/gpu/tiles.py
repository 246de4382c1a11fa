"""Kernels in stock Pallas: refs, TMA copies, barriers and asynchronous `wgmma`. `tutorial.py` has a whole one.

The body gets a `Warpgroup` and then its operands. Those are of three kinds:

    on the host        in the kernel
    `ref(buffer)`      a Pallas ref in global memory, for copies and for stores of whole tiles
    any other buffer   a `Global`, for reading lengths and tables by `integer`, at any size, stride and width
    `Size(n)`          an int32 scalar

A TMA descriptor fixes an array's sizes and strides when the kernel is compiled, so every shape of a ref has a kernel of
its own. Only the first axis is exempt: a direct launch makes it endless, and the kernel must stay within it.
"""

import dataclasses
import itertools
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import jax
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpu.buffer import Buffer
from pallas_kernels.gpu.kernel import CLUSTER_AXIS, GRID_AXIS, ONE_BYTE, WARPGROUP_AXIS, Kernel, Layout, Passed
from pallas_kernels.gpu.ptx import Value

_ENDLESS = 2**31 - 1
_TMA_ALIGNMENT = 16


@dataclasses.dataclass(frozen=True)
class Warpgroup:
    """What a kernel in tiles is told about the 128 threads that run it together."""

    cta: Value
    """The CTA's place in the grid; with clusters, its cluster's."""
    member: Value
    """The CTA's place in its cluster."""
    index: Value
    """Within the CTA."""
    shared: types.SimpleNamespace
    """A ref or a barrier under each name that the launch asked for."""
    await_previous_kernel: Callable[[], None]
    """Must precede every use of global memory; see `lanes.await_previous_kernel`."""


@dataclasses.dataclass(frozen=True)
class Tiled:
    """An operand that `ref` has marked."""

    buffer: Buffer


def enclosing_shape(x: Buffer) -> tuple[int, ...] | None:
    """The shape of a dense array of which `x` is a corner, as a pool with padded pages is. None if there is none.

    Pallas's refs have no strides of their own, so that is what a ref is made of.
    """
    if not x.unit_stride or x.alignment < _TMA_ALIGNMENT:
        return None
    strides = [1]  # From the last axis to the first. An axis of size 1 may have any stride.
    for axis in reversed(range(x.ndim - 1)):
        strides.append(x.strides[axis] if x.shape[axis] > 1 else strides[-1] * x.shape[axis + 1])
    sizes = [outer // max(inner, 1) for inner, outer in itertools.pairwise(strides)][::-1]
    is_nested = all(inner and outer % inner == 0 for inner, outer in itertools.pairwise(strides))
    fits = all(size >= needed for size, needed in zip(sizes, x.shape[1:], strict=True))
    return (x.shape[0], *sizes) if is_nested and fits else None


def ref(buffer: Buffer) -> jax.Ref:
    """Makes an operand reach the kernel as a ref. Check it first, with `checks.tileable`."""
    return cast(jax.Ref, Tiled(buffer))


@dataclasses.dataclass(frozen=True)
class TiledLayout(Layout):
    """Stands for a buffer that reaches the kernel as a ref. Only the first of its sizes may be passed."""

    enclosing: tuple[int, ...]
    """`enclosing_shape`, less the first axis."""


@dataclasses.dataclass(frozen=True)
class TileKernel(Kernel):
    def _traced_as(self, layout: Layout) -> jax.ShapeDtypeStruct:
        if not isinstance(layout, TiledLayout):
            return ONE_BYTE
        rows = _ENDLESS if isinstance(layout.shape[0], Passed) else layout.shape[0]
        return jax.ShapeDtypeStruct((rows, *layout.enclosing), layout.dtype)

    def _options(self) -> dict[str, Any]:
        """Lane semantics, because reading a `Global` is inline PTX."""
        params = plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane)
        return dict(scratch_types=dict(self.shared), compiler_params=params)

    def _run(self, refs: Sequence[jax.Ref], scratch: Mapping[str, jax.Ref]) -> None:
        member = lax.axis_index(CLUSTER_AXIS) if self.cluster > 1 else 0
        place = lax.axis_index(GRID_AXIS), member, lax.axis_index(WARPGROUP_AXIS)
        warpgroup = Warpgroup(*place, types.SimpleNamespace(**scratch), self._await_previous_kernel)
        self.body(warpgroup, **self._operands(self._sizes(refs), refs))

    def _await_previous_kernel(self) -> None:
        if self.capability >= (9, 0):
            plgpu.griddepcontrol_wait()
            plgpu.griddepcontrol_launch_dependents()

    def _array(self, layout: Layout, ref: jax.Ref, sizes: list[Value]) -> object:
        if not isinstance(layout, TiledLayout):
            return super()._array(layout, ref, sizes)
        return ref if layout.enclosing == layout.shape[1:] else ref.at[:, *map(slice, layout.shape[1:])]
