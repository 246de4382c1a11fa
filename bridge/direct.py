"""Launches an op's kernels on torch's current stream, over the tensors' own memory."""

import array
import dataclasses
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import torch

from pallas_kernels.gpu import compiler, unstable
from pallas_kernels.gpu.devices import Device
from pallas_kernels.gpu.interpreter import interpret
from pallas_kernels.gpu.kernel import Buffer, Kernel, Launcher
from pallas_kernels.gpu.machine import Region

_compiling = threading.Lock()
_this_thread = threading.local()


@functools.cache
def describe_device(index: int) -> Device:
    found: Any = torch.cuda.get_device_properties(index)
    return Device(
        found.name, (found.major, found.minor), found.multi_processor_count, found.shared_memory_per_block_optin
    )


@functools.cache
def _entry(kernel: Kernel, index: int) -> unstable.Entry:
    return compiler.compile_kernel(kernel, describe_device(index), index)


def _bind_context(index: int) -> None:
    """The driver launches into the thread's current context, which a new thread lacks until a runtime call."""
    if not hasattr(_this_thread, "bound"):
        torch.cuda.mem_get_info(index)
        _this_thread.bound = True


@dataclasses.dataclass(frozen=True)
class Step:
    kernel: Kernel
    sizes: list[int]
    inputs: list[Buffer]
    outputs: list[Buffer]


class Recorder(Launcher):
    """Notes an op's launches. A buffer's handle is its place among the call's tensors, then the new buffers."""

    passes_sizes = overlaps = True

    def __init__(self, device: Device, tensors: int) -> None:
        super().__init__(device)
        self.tensors = tensors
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


class Plan:
    """The allocations and launches of an op for one combination of shapes, strides and options."""

    def __init__(self, recorder: Recorder, results: Any, device: torch.device, interpreted: bool) -> None:
        self.device, self.steps = device, recorder.steps
        self.tree: Any
        leaves, self.tree = jax.tree.flatten(results)
        self.results = [buffer.handle for buffer in leaves]
        # Results are tensors of their own. All other buffers are parts of one, which is freed on return.
        self.new: list[tuple[tuple[int, ...], torch.dtype] | int] = []
        self.scratch_bytes = 0
        for buffer in recorder.allocated:
            if buffer in leaves:
                self.new.append((buffer.shape, getattr(torch, buffer.dtype.name)))
            else:
                self.new.append(self.scratch_bytes)
                self.scratch_bytes += -(-buffer.span // 256) * 256 or 256
        self.scratch_bytes = max(self.scratch_bytes, recorder.reserved)
        self.enqueue: Callable[[list[int]], None] = self._interpret
        if not interpreted:
            with _compiling, torch.cuda.device(device):
                _bind_context(device.index)
                self.launches = [
                    (
                        _entry(step.kernel, device.index),
                        array.array("Q", step.sizes),
                        [x.handle for x in step.inputs + step.outputs],
                    )
                    for step in self.steps
                ]
            self.enqueue = self._launch

    def __call__(self, tensors: list[Any]) -> Any:
        addresses = [tensor.data_ptr() for tensor in tensors]
        scratch = torch.empty(self.scratch_bytes, dtype=torch.uint8, device=self.device) if self.scratch_bytes else None
        for new in self.new:
            tensor: Any = scratch if isinstance(new, int) else torch.empty(new[0], dtype=new[1], device=self.device)
            tensors.append(tensor)
            addresses.append(tensor.data_ptr() + (new if isinstance(new, int) else 0))
        self.enqueue(addresses)
        return self.tree.unflatten([tensors[i] for i in self.results])

    def _launch(self, addresses: list[int]) -> None:
        index = self.device.index
        if torch._C._cuda_getDevice() != index:
            with torch.cuda.device(index):
                return self._launch(addresses)
        _bind_context(index)
        stream = torch._C._cuda_getCurrentRawStream(index)
        for entry, sizes, handles in self.launches:
            arguments = sizes + array.array("Q", [addresses[i] for i in handles])
            entry(stream, arguments.buffer_info()[0])

    def _interpret(self, addresses: list[int]) -> None:
        for step in self.steps:
            regions = [Region(addresses[x.handle], x.span, x in step.outputs) for x in step.inputs + step.outputs]
            interpret(step.kernel, step.sizes + [region.address for region in regions], regions)
