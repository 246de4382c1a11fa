"""Launches an op's kernels on torch's current stream, over the tensors' own memory."""

import dataclasses
import functools
import itertools
import operator
import struct
from collections.abc import Callable, Sequence
from typing import Any

import jax
import torch

from pallas_kernels.bridge import arguments, loading, runtime
from pallas_kernels.gpu.devices import Device
from pallas_kernels.gpu.interpreter import interpret
from pallas_kernels.gpu.kernel import Buffer, Kernel, Launcher
from pallas_kernels.gpu.machine import Region

_MODULO_16 = bytes(range(16)) * 16


@dataclasses.dataclass(frozen=True)
class Step:
    kernel: Kernel
    sizes: list[int]
    inputs: list[Buffer]
    outputs: list[Buffer]


class Recorder(Launcher):
    """Notes an op's launches. A buffer's handle is its place among the call's tensors, then the new buffers."""

    passes_sizes = True

    def __init__(self, device: Device, tensors: int, is_coarse: bool = False) -> None:
        super().__init__(device)
        self.tensors, self.overlaps, self.is_coarse = tensors, device.capability >= (9, 0), is_coarse
        self.allocated: list[Buffer] = []
        self.steps: list[Step] = []
        self.reserved = 0

    def reserve(self, scratch_bytes: int) -> None:
        self.reserved = scratch_bytes

    def empty(self, shape: Sequence[int], dtype: Any) -> Buffer:
        self.allocated.append(Buffer.dense(shape, dtype, self.tensors + len(self.allocated)))
        return self.allocated[-1]

    def enqueue(self, kernel: Kernel, sizes: list[int], inputs: list[Buffer], outputs: list[Buffer]) -> None:
        self.steps.append(Step(kernel, sizes, inputs, outputs))


def _assembler(results: Any) -> Callable[[list[Any]], Any]:
    """Gives a call's tensors the structure of its results."""
    if isinstance(results, Buffer):
        return operator.itemgetter(results.handle)
    if results is None:
        return lambda _: None
    if isinstance(results, tuple):
        first, second = map(_assembler, results)
        return lambda tensors: (first(tensors), second(tensors))
    kind, members = type(results), list(map(_assembler, vars(results).values()))
    return lambda tensors: kind(*[member(tensors) for member in members])


class Plan:
    """The allocations and launches of an op for one combination of shapes, strides and options."""

    def __init__(
        self, recorder: Recorder, out: Any, updated: int | None, tensors: list[Any], interpreted: bool
    ) -> None:
        """`updated` is the place among the call's arguments of the one that the op updates."""
        self.device, self.steps, self.interpreted = tensors[0].device, recorder.steps, interpreted
        self.index, self.assemble, self.updated = self.device.index, _assembler(out), updated
        self._matches, self._pack = runtime.matcher(tensors), struct.Struct(f"<{len(tensors)}Q").pack
        self._misalignments = bytes(x.data_ptr() & 15 for x in tensors)
        # Results are tensors of their own, and come first. The other buffers are parts of one, freed on return.
        results = [x for x in recorder.allocated if x in jax.tree.leaves(out)]
        self.new = [(x.shape, x.strides, arguments.torch_dtype(x.dtype)) for x in results]
        sizes = [-(-x.span // 256) * 256 or 256 for x in recorder.allocated[len(results) :]]
        self.offsets = list(itertools.accumulate(sizes, initial=0))[:-1]
        self.scratch_bytes = max(sum(sizes), recorder.reserved)

    def fits(self, tensors: list[Any], addresses: list[int]) -> bool:
        """Whether the tensors have the layouts of those that were planned for. Bytes are quicker than a loop."""
        return self._matches(*tensors) and self._pack(*addresses)[::8].translate(_MODULO_16) == self._misalignments

    @property
    def kernels(self) -> list[tuple[Kernel, int]]:
        return [] if self.interpreted else [(step.kernel, self.index) for step in self.steps]

    @functools.cached_property
    def _launches(self) -> list[tuple[Any, bytes, Callable[..., bytes], Callable[[list[int]], Any]]]:
        """For each kernel: its entry, its sizes, and how to pack and to pick its addresses."""
        loading.load(self.kernels)
        launches = []
        for step, key in zip(self.steps, self.kernels, strict=True):
            handles = [x.handle for x in step.inputs + step.outputs] + [0]  # A spare makes even one a tuple.
            sizes, pack = struct.pack(f"{len(step.sizes)}Q", *step.sizes), struct.Struct(f"{len(handles)}Q").pack
            launches.append((loading.entries[key], sizes, pack, operator.itemgetter(*handles)))
        return launches  # type: ignore[return-value]

    def pretend(self, tensors: list[Any]) -> Any:
        """The results, as zeros."""
        return self.assemble(
            tensors + [torch.zeros(shape, dtype=dtype, device=self.device) for shape, _, dtype in self.new]
        )

    def _allocate(self, empty: Callable[..., torch.Tensor], tensors: list[Any], addresses: list[int]) -> Any:
        """Returns the scratch, for the caller to hold until it has launched."""
        scratch = empty((self.scratch_bytes,), (1,), torch.uint8) if self.scratch_bytes else None
        for new in self.new:
            tensors.append(tensor := empty(*new))
            addresses.append(tensor.data_ptr())
        if scratch is not None:
            addresses += map(scratch.data_ptr().__add__, self.offsets)
        return scratch

    def __call__(self, tensors: list[Any], addresses: list[int]) -> Any:
        if self.interpreted:
            _scratch = self._allocate(lambda shape, _, dtype: torch.empty(shape, dtype=dtype), tensors, addresses)
            self._interpret(addresses)
            return self.assemble(tensors)
        if runtime.current_device() != (index := self.index):
            with runtime.on_device(index):
                return self(tensors, addresses)
        runtime.bind_context(index)
        launches, stream = self._launches, runtime.current_stream(index)
        _scratch = self._allocate(runtime.empty_on_current_device, tensors, addresses)
        for entry, sizes, pack, pick in launches:
            entry(stream, sizes + pack(*pick(addresses)))
        return self.assemble(tensors)

    def _interpret(self, addresses: list[int]) -> None:
        for step in self.steps:
            regions = [Region(addresses[x.handle], x.span, x in step.outputs) for x in step.inputs + step.outputs]
            interpret(step.kernel, step.sizes + [region.address for region in regions], regions)
