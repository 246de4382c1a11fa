"""What a direct launch asks of torch's CUDA runtime. Every private torch call is here."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from pallas_kernels.gpu.devices import Device

_guards: Any = torch._C._dynamo.guards
_this_thread = threading.local()

current_device: Callable[[], int] = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
current_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)
on_device: Any = torch.cuda.device
empty_on_current_device: Any = _guards._empty_strided_cuda
"""Takes a shape, strides and a dtype, without the argument parsing of `torch.empty`."""


@functools.cache
def describe_device(index: int) -> Device:
    found: Any = torch.cuda.get_device_properties(index)
    return Device(
        found.name, (found.major, found.minor), found.multi_processor_count, found.shared_memory_per_block_optin
    )


def bind_context(index: int) -> None:
    """The driver launches into the thread's current context, which a new thread lacks until a runtime call."""
    if getattr(_this_thread, "bound", None) != index:
        torch.cuda.mem_get_info(index)
        _this_thread.bound = index


def matcher(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """One call that says whether tensors have the shapes, strides, dtypes and devices of these."""
    shapes, strides = [list(x.shape) for x in tensors], [list(x.stride()) for x in tensors]
    return _guards.TensorGuards(*tensors, dynamic_dims_sizes=shapes, dynamic_dims_strides=strides).check
