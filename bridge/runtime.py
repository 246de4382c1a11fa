"""What a direct launch asks of torch's CUDA runtime. Every private torch call is here."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from pallas_kernels.gpu import driver
from pallas_kernels.gpu.devices import Device

_guards: Any = torch._C._dynamo.guards
_this_thread = threading.local()
_PLAIN = torch.Tensor, torch.nn.Parameter

current_device: Callable[[], int] = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
current_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)
on_device: Any = torch.cuda.device
empty_on_current_device: Any = _guards._empty_strided_cuda
"""Takes a shape, strides and a dtype, without the argument parsing of `torch.empty`."""
any_requires_grad: Any = torch._C._any_requires_grad
note_written: Any = torch._C._increment_version
"""Takes a list of tensors. Autograd then refuses a backward pass that needs what they held before."""

_dispatch_modes: Any = torch._C._len_torch_dispatch_stack
_is_jit_tracing: Any = torch._C._is_tracing
_function_modes: Any = torch._C._len_torch_function_stack


def is_watched() -> bool:
    """Whether something records or fakes torch's operations, and would miss a launch: `make_fx`, say."""
    return bool(
        _dispatch_modes()
        or _is_jit_tracing()
        or (_function_modes() and torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PreDispatch))
    )


def is_wrapper(x: torch.Tensor) -> bool:
    """Whether a tensor's values are not simply those in its memory."""
    return type(x).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ or x.is_neg()


def is_subclass(x: torch.Tensor) -> bool:
    """Whether torch's functions might mean something else for a tensor, as they do for a `DTensor`."""
    return type(x) not in _PLAIN or (not torch.compiler.is_compiling() and x.is_neg())


def is_transformed() -> bool:
    """By `torch.func`, or by forward differentiation."""
    return bool(torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0)


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


@functools.cache
def describe_device(index: int) -> Device:
    found: Any = torch.cuda.get_device_properties(index)
    sizes = found.multi_processor_count, found.shared_memory_per_block_optin
    return driver.examine(Device(found.name, (found.major, found.minor), *sizes), index)


def bind_context(index: int) -> None:
    """The driver launches into the thread's current context, which a new thread lacks until a runtime call."""
    if getattr(_this_thread, "bound", None) != index:
        torch.cuda.mem_get_info(index)
        _this_thread.bound = index


def matcher(tensors: Sequence[torch.Tensor], shapes: Sequence[Any], strides: Sequence[Any]) -> Callable[..., bool]:
    """One call that says whether tensors are of the kinds of these, with these lists of sizes. None stands for any."""
    return _guards.TensorGuards(*tensors, dynamic_dims_sizes=shapes, dynamic_dims_strides=strides).check


def graph_inputs() -> list[torch.Tensor]:
    """The fake tensors that stand for the inputs of the graph which `torch.compile` is tracing, if any."""
    shapes = getattr(torch._guards.detect_fake_mode(), "shape_env", None)
    return [x.fake for x in getattr(shapes, "tracked_fakes", None) or () if isinstance(x.fake, torch.Tensor)]
