"""Kernels in stock Pallas: refs, TMA copies, barriers and asynchronous `wgmma`. `tutorial.py` has a whole one.

The body gets a `Warpgroup` and then its operands. Those are of three kinds:

    on the host        in the kernel
    `ref(buffer)`      a Pallas ref in global memory, for copies and for stores of whole tiles
    any other buffer   a `Global`, for reading lengths and tables by `integer`, at any size, stride and width
    `Size(n)`          an int32 scalar

A TMA descriptor fixes an array's sizes and strides when the kernel is compiled, so every shape of a ref has a kernel of
its own. Only the first axis is exempt: a direct launch makes it endless, and the kernel must stay within it.

Per-thread operations compile here too, but no interpreter runs them. A kernel keeps them behind one function, and calls
a stand-in made of stock operations if `Warpgroup.is_interpreted`.
"""

import dataclasses
import itertools
import math
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, cast

import jax
import numpy as np
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import vector

from pallas_kernels.gpu import lanes, tensor_core, unstable
from pallas_kernels.gpu.buffer import Buffer
from pallas_kernels.gpu.kernel import CLUSTER_AXIS, GRID_AXIS, ONE_BYTE, WARPGROUP_AXIS, Kernel, Layout, Passed
from pallas_kernels.gpu.memory import EVICT_FIRST
from pallas_kernels.gpu.ptx import Value

_ENDLESS = 2**31 - 1
_TMA_ALIGNMENT = 16
_SWIZZLE = plgpu.SwizzleTransform(128)  # type: ignore[abstract]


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
    is_interpreted: bool


def operand(shape: tuple[int, ...], dtype: DTypeLike) -> Any:
    """Shared memory in the layout that `wgmma` reads: tiles of eight rows of 128 bytes."""
    tiling = plgpu.TilingTransform((8, 128 // np.dtype(dtype).itemsize))  # type: ignore[abstract]
    return plgpu.SMEM(shape, np.dtype(dtype), transforms=(tiling, _SWIZZLE))


class Views(NamedTuple):
    """Of a `Rows`."""

    for_copies: jax.Ref
    for_wgmma: jax.Ref


@dataclasses.dataclass(frozen=True)
class Rows:
    """Shared memory for rows of 128 bytes, which `wgmma` reads, and which may be copied from any row of a ref.

    Pallas copies to tiled memory only from an array of whole tiles. But a tile of eight such rows is just those rows,
    so the same bytes can be an untiled array too.
    """

    shape: tuple[int, ...]
    dtype: np.dtype

    def scratch(self, is_interpreted: bool) -> object:
        """The interpreter would keep the two views apart, and needs no tiles."""
        tiled, untiled = operand(self.shape, self.dtype), plgpu.SMEM(self.shape, self.dtype, transforms=(_SWIZZLE,))
        return [tiled] if is_interpreted else plgpu.RefUnion(untiled, tiled)


@dataclasses.dataclass(frozen=True)
class Gathered(Rows):
    """An `operand` of any width that threads fill themselves, through a view of it as flat words."""

    def scratch(self, is_interpreted: bool) -> object:
        words = plgpu.SMEM((math.prod(self.shape) * self.dtype.itemsize // 4,), np.dtype(np.int32))
        return plgpu.RefUnion(words, operand(self.shape, self.dtype))


def place_in_ring(turn: Value, places: int) -> Value:
    return turn - lanes.divide(turn, places) * places


def read_once() -> None:
    """Says of the latest copy to shared memory that L2 should drop its source first. It is only a hint."""
    plgpu.inline_mgpu()(lambda _: unstable.hint_latest_copy(EVICT_FIRST))()


def arrive_twice(barrier: Any) -> None:
    """Now, and again once this thread's `Shared.copy_from`s have landed. It does not wait for them."""
    plgpu.barrier_arrive(barrier)
    plgpu.inline_mgpu()(lambda _: unstable.arrive_again_after_copies())()


def registers(products: jax.Array) -> list[list[Value]]:
    """The float32 result of a `wgmma`, as `tensor_core.dot_shared` would give each 64 rows of it to each thread."""
    scalar = plgpu.ShapeDtypeStruct((), np.dtype(np.int32), layout=plgpu.Layout.WG_SPLAT(()))

    @plgpu.inline_mgpu(arg_types=(plgpu.Layout.WGMMA,), return_type=[scalar] * (products.size // 128))
    def unpack(_: object, array: mgpu.FragmentedArray) -> list[mgpu.FragmentedArray]:
        pairs = array.bitcast(ir.IntegerType.get_signless(32), output_is_signed=True).registers.flat
        return [
            mgpu.FragmentedArray.splat(vector.extract(x, [], [i]), (), is_signed=True) for x in pairs for i in (0, 1)
        ]

    return tensor_core.by_half(unpack(products))


def from_registers(halves: Sequence[Sequence[Value]], rows: int = 64) -> jax.Array:
    """The inverse of `registers`."""
    pairs = [half[first : first + 2] for first in range(0, len(halves[0]), 2) for half in halves]
    result = plgpu.ShapeDtypeStruct((rows, 256 * len(pairs) // rows), np.dtype(np.float32), layout=plgpu.Layout.WGMMA)

    @plgpu.inline_mgpu(arg_types=(plgpu.Layout.WG_SPLAT(()),) * (2 * len(pairs)), return_type=result)
    def pack(_: object, *words: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        word = ir.IntegerType.get_signless(32)
        array = mgpu.FragmentedArray.splat(mgpu.c(0, word), result.shape, mgpu.WGMMA_LAYOUT, is_signed=True)
        for i, pair in enumerate(itertools.batched(words, 2)):
            array.registers.flat[i] = vector.from_elements(
                ir.VectorType.get([2], word), [x.registers.item() for x in pair]
            )
        return array.bitcast(ir.F32Type.get())

    return cast(jax.Array, pack(*itertools.chain(*pairs)))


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
    auto_barriers: bool
    """Pallas makes a warpgroup's warps meet before each copy and round each store to shared memory."""

    is_interpreted: ClassVar[bool] = False

    def _traced_as(self, layout: Layout) -> jax.ShapeDtypeStruct:
        if not isinstance(layout, TiledLayout):
            return ONE_BYTE
        rows = _ENDLESS if isinstance(layout.shape[0], Passed) else layout.shape[0]
        return jax.ShapeDtypeStruct((rows, *layout.enclosing), layout.dtype)

    def _options(self) -> dict[str, Any]:
        """Lane semantics, because reading a `Global` is inline PTX."""
        params = plgpu.CompilerParams(
            lowering_semantics=plgpu.LoweringSemantics.Lane, unsafe_no_auto_barriers=not self.auto_barriers
        )
        scratch = {name: x.scratch(self.is_interpreted) if isinstance(x, Rows) else x for name, x in self.shared}
        return dict(scratch_types=scratch, compiler_params=params)

    def _run(self, refs: Sequence[jax.Ref], scratch: Mapping[str, Any]) -> None:
        member = lax.axis_index(CLUSTER_AXIS) if self.cluster > 1 else 0
        place = lax.axis_index(GRID_AXIS), member, lax.axis_index(WARPGROUP_AXIS)
        views = {name: Views(scratch[name][0], scratch[name][-1]) for name, x in self.shared if isinstance(x, Rows)}
        shared = types.SimpleNamespace(**{**scratch, **views})
        warpgroup = Warpgroup(*place, shared, self._await_previous_kernel, self.is_interpreted)
        self.body(warpgroup, **self._operands(self._sizes(refs), refs))

    def _await_previous_kernel(self) -> None:
        lanes.await_previous_kernel()

    def _array(self, layout: Layout, ref: jax.Ref, sizes: list[Value]) -> object:
        if not isinstance(layout, TiledLayout):
            return super()._array(layout, ref, sizes)
        return ref if layout.enclosing == layout.shape[1:] else ref.at[:, *map(slice, layout.shape[1:])]
