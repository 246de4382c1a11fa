"""Runs a kernel in tiles on the CPU, in Pallas's own GPU interpreter, which checks its bounds, barriers and races.

That knows no inline PTX, so sizes become constants, and a `Global` gets a stand-in made of stock operations. Each
warpgroup is a thread of the host that waits inside XLA: for more than one, set `PJRT_NPROC=32` before JAX starts.
"""

import ctypes
import dataclasses
import functools
import threading
from collections.abc import Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpu import lanes, unstable
from pallas_kernels.gpu.buffer import Buffer
from pallas_kernels.gpu.kernel import SIZE_SHIFT, Layout, resolve
from pallas_kernels.gpu.machine import Region
from pallas_kernels.gpu.memory import Global, Pointer
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.gpu.races import KernelFault
from pallas_kernels.gpu.tiles import TiledLayout, TileKernel

_one_at_a_time = threading.Lock()
"""Pallas's interpreter keeps its state in globals."""


ROW_PADDING = 64
"""A stand-in's last axis is padded to a multiple of this, so that a tile may reach past its end."""


class _NoPointer:
    def prefetch(self, **_: object) -> None:
        pass


class StandIn(Global):
    """For a `Global`. Its strides count the elements of a flat ref, which are int32 or float32."""

    def __init__(
        self, ref: jax.Ref, dtype: np.dtype, shape: tuple[Value, ...], strides: tuple[Value, ...], start: Value = 0
    ) -> None:
        self.ref, self.dtype, self.shape, self.strides, self.start = ref, dtype, shape, strides, start

    def at(self, *indices: Value) -> Pointer:
        return cast(Pointer, _NoPointer())

    def __getitem__(self, index: Value) -> "StandIn":
        return StandIn(self.ref, self.dtype, self.shape[1:], self.strides[1:], self.start + index * self.strides[0])

    def run(self, first: Value, count: Value) -> "StandIn":
        return StandIn(self.ref, self.dtype, (count, *self.shape[1:]), self.strides, self[first].start)

    def integer(self, *indices: Value, where: Value = True, other: int = -1) -> Value:
        place = functools.reduce(StandIn.__getitem__, indices, self).start
        return lax.cond(where, lambda: self.ref[place], lambda: lanes.i32(other))

    def part(self, first: Value, count: int) -> jax.Ref:
        """Of a vector."""
        return self.ref.at[pl.ds(self.start + first, count)]


def _padded(shape: Sequence[int]) -> list[int]:
    return [*shape[:-1], *(-(-size // ROW_PADDING) * ROW_PADDING for size in shape[-1:])]


@dataclasses.dataclass(frozen=True)
class _Interpreted(TileKernel):
    values: tuple[int, ...]
    """Of the sizes."""

    is_interpreted = True

    def _options(self) -> dict[str, Any]:
        return super()._options() | dict(interpret=plgpu.InterpretGPUParams(detect_races=True))

    def _sizes(self, refs: Sequence[jax.Ref]) -> list[Value]:
        return list(map(lanes.i32, self.values))

    def _await_previous_kernel(self) -> None:
        pass

    def _array(self, layout: Layout, ref: jax.Ref, sizes: list[Value]) -> object:
        if isinstance(layout, TiledLayout):
            return super()._array(layout, ref, sizes)
        shape = resolve(layout.shape, self.values)
        return StandIn(ref, layout.dtype, shape, Buffer.dense(_padded(shape), layout.dtype).strides)


@functools.lru_cache(maxsize=64)
def _compiled(kernel: _Interpreted) -> jax.stages.Wrapped:
    """From every buffer's contents to those of the outputs, which so keep what the kernel does not write."""

    def run(*arrays: jax.Array) -> list[jax.Array]:
        inputs = kernel.count("read")
        outputs = list(map(jax.new_ref, arrays[inputs:]))
        kernel.call(())(*[jnp.zeros(1, jnp.uint8)] * kernel.sizes, *arrays[:inputs], *outputs)
        return list(map(jax.freeze, outputs))

    return jax.jit(run)


def _view(layout: Layout, region: Region, values: Sequence[int]) -> np.ndarray:
    """A buffer, in place."""
    memory = (ctypes.c_char * region.size).from_address(region.address)
    return np.ndarray(resolve(layout.shape, values), layout.dtype, memory, strides=resolve(layout.strides, values))


def _contents(layout: Layout, view: np.ndarray) -> np.ndarray:
    if isinstance(layout, TiledLayout):
        padding = [(0, size - used) for size, used in zip(layout.enclosing, view.shape[1:], strict=True)]
        return np.pad(view, [(0, 0), *padding])
    if layout.dtype.kind == "i":
        view = view.clip(lanes.INT_MIN, lanes.INT_MAX)
    padded = np.zeros(_padded(view.shape), np.int32 if layout.dtype.kind in "ib" else np.float32)
    padded[tuple(slice(size) for size in view.shape)] = view
    return padded.ravel() if padded.size else np.zeros(1, padded.dtype)


def interpret(kernel: TileKernel, grid: int, sizes: Sequence[int], regions: Sequence[Region]) -> None:
    """As `interpreter.interpret`."""
    values = tuple(size >> SIZE_SHIFT for size in sizes)
    views = [_view(layout, region, values) for layout, region in zip(kernel.layouts, regions, strict=True)]
    run = _compiled(_Interpreted(**vars(dataclasses.replace(kernel, grid=grid)), values=values))
    with _one_at_a_time, jax.default_device(jax.devices("cpu")[0]), unstable.interpreting_strictly() as has_raced:
        results = list(map(np.asarray, run(*map(_contents, kernel.layouts, views))))
        if has_raced():
            raise KernelFault("race: Pallas's interpreter has printed the two accesses")
    inputs = kernel.count("read")
    for layout, view, result in zip(kernel.layouts[inputs:], views[inputs:], results, strict=True):
        whole = result if isinstance(layout, TiledLayout) else result.reshape(_padded(view.shape))
        view[...] = whole[*map(slice, view.shape)]
