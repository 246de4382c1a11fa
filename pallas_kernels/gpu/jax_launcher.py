"""Launches kernels by tracing them into the surrounding JAX function."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.gpu import unstable
from pallas_kernels.gpu.devices import Device
from pallas_kernels.gpu.interpreter import interpret
from pallas_kernels.gpu.kernel import Buffer, Kernel, Launcher, Size
from pallas_kernels.gpu.machine import Region


def _interpret(kernel: Kernel, grid: int, fresh: Sequence[jax.ShapeDtypeStruct], *given: Any) -> list[np.ndarray]:
    # Unwritten output reads as a large positive number in every dtype, so that it would win a selection.
    poisoned = [np.full(x.size * x.dtype.itemsize, 0x7B, np.uint8).view(x.dtype).reshape(x.shape) for x in fresh]
    arrays, inputs = [np.array(x, order="C") for x in given] + poisoned, kernel.count("read")
    regions = [Region(x.ctypes.data, x.nbytes, i >= inputs) for i, x in enumerate(arrays)]
    interpret(kernel, grid, [region.address for region in regions], regions)
    return arrays[inputs:]


class JaxLauncher(Launcher):
    """A buffer's handle is its JAX array, or None until a kernel has written it."""

    passes_sizes = overlaps = False

    def __init__(self, device: Device, interpreted: bool) -> None:
        super().__init__(device)
        self.interpreted = interpreted

    def empty(self, shape: Sequence[int], dtype: Any) -> Buffer:
        return Buffer.dense(shape, dtype)

    def enqueue(self, kernel: Kernel, grid: int, sizes: list[int], inputs: list[Buffer], outputs: list[Buffer]) -> None:
        types = [jax.ShapeDtypeStruct((x if x.handle is None else x.handle).shape, x.dtype) for x in outputs]
        arrays, updated = ([x.handle for x in some] for some in (inputs, outputs[: kernel.count("update")]))
        fresh = types[len(updated) :]
        if self.interpreted:
            run = functools.partial(_interpret, kernel, grid, fresh)
            results = jax.pure_callback(run, types, *arrays, *updated, vmap_method="sequential")
        else:
            refs = [jax.new_ref(unstable.forget_varying(x)) for x in updated]
            results = kernel.call(fresh)(*arrays, *refs)
            results = [*map(jax.freeze, refs), *results]
        # Under `shard_map` a kernel's results would otherwise pass as equal on every device.
        varying = frozenset().union(*(jax.typeof(x).manual_axis_type.varying for x in arrays + updated))
        for buffer, x in zip(outputs, results, strict=True):
            missing = tuple(varying - jax.typeof(x).manual_axis_type.varying)
            buffer.handle = lax.pcast(x, missing, to="varying") if missing else x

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
        return buffer.handle if all(buffer.shape) else jnp.zeros(buffer.shape, buffer.dtype)
