"""Launches kernels by tracing them into the surrounding JAX function."""

import functools
from collections.abc import Callable, Sequence
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from pallas_kernels.gpu.buffer import Buffer, Size
from pallas_kernels.gpu.interpreter import interpret
from pallas_kernels.gpu.kernel import Kernel, Layout
from pallas_kernels.gpu.launcher import Launcher
from pallas_kernels.gpu.machine import Region
from pallas_kernels.gpu.tiles import TiledLayout


def _interpret(kernel: Kernel, grid: int, fresh: Sequence[jax.ShapeDtypeStruct], *given: jax.Array) -> list[np.ndarray]:
    # Unwritten output reads as a large positive number in every dtype, so that it would win a selection.
    poisoned = [np.full(x.size * x.dtype.itemsize, 0x7B, np.uint8).view(x.dtype).reshape(x.shape) for x in fresh]
    arrays, inputs = [np.array(x, order="C") for x in given] + poisoned, kernel.count("read")
    regions = [Region(x.ctypes.data, x.nbytes, i >= inputs) for i, x in enumerate(arrays)]
    interpret(kernel, grid, [], regions)
    return arrays[inputs:]


def _as_taken(layout: Layout, x: Buffer) -> jax.Array:
    """Only a ref cares that a buffer views its array in another shape or type. An unwritten one stands for itself."""
    if x.handle is None:
        return cast(jax.Array, x)
    return x.handle.view(x.dtype).reshape(x.shape) if isinstance(layout, TiledLayout) else x.handle


class JaxLauncher(Launcher):
    """A buffer's handle is its JAX array, or None until a kernel has written it."""

    passes_sizes = overlaps = False

    def empty(self, shape: Sequence[int], dtype: DTypeLike) -> Buffer:
        return Buffer.dense(shape, dtype)

    def enqueue(self, kernel: Kernel, grid: int, sizes: list[int], inputs: list[Buffer], outputs: list[Buffer]) -> None:
        shapes = [(x if x.handle is None else x.handle).shape for x in outputs]
        held = list(map(_as_taken, kernel.layouts, inputs + outputs))
        arrays, updated = held[: len(inputs)], held[len(inputs) :][: kernel.count("update")]
        types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in held[len(inputs) :]]
        fresh = types[len(updated) :]
        if self.interpreted:
            run = functools.partial(_interpret, kernel, grid, fresh)
            results = jax.pure_callback(run, types, *arrays, *updated, vmap_method="sequential")
        else:
            # The barriers stop XLA from fusing the call with a slice before it or an update after it, as in a `scan`.
            # Such a fusion forgets that the result starts as the operand, and so loses all that a kernel leaves alone.
            refs = [jax.new_ref(lax.optimization_barrier(x)) for x in updated]
            results = kernel.call(fresh)(*arrays, *refs)
            results = [*(lax.optimization_barrier(jax.freeze(x)) for x in refs), *results]
        for buffer, shape, x in zip(outputs, shapes, results, strict=True):
            buffer.handle = x.reshape(shape)

    def for_each(self, stop: int, step: int, changed: Sequence[Buffer], body: Callable[[Size | Buffer], None]) -> None:
        """The first turn creates the buffers. The others are one loop, so that compile time does not follow them."""

        def adopt(arrays: list[jax.Array]) -> None:
            for buffer, array in zip(changed, arrays, strict=True):
                buffer.handle = array

        def turn(_: jax.Array, state: tuple[jax.Array, list[jax.Array]]) -> tuple[jax.Array, list[jax.Array]]:
            adopt(state[1])
            body(Buffer.dense((), "int32", state[0]))
            return state[0] + step, [x.handle for x in changed]

        body(Size(0))
        if step < stop:
            adopt(lax.fori_loop(1, -(-stop // step), turn, (jnp.int32(step), [x.handle for x in changed]))[1])

    def result(self, buffer: Buffer) -> jax.Array:
        """The buffer's array. An empty one needed no kernel."""
        return buffer.handle.reshape(buffer.shape) if all(buffer.shape) else jnp.zeros(buffer.shape, buffer.dtype)
