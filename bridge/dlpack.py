"""Shares memory between torch and JAX through DLPack, in stream order and without waiting on the host."""

import atexit
import collections
import contextlib
import functools
import time
import weakref
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import torch

from pallas_kernels.bridge import memory, runtime

_ALIGNMENT = {"cuda": 16, "cpu": 64}
"""What XLA asks of an array's address."""
KERNEL_ALIGNMENT = 256
"""What it asks of one that a kernel reads."""
_in_use: collections.deque[tuple[torch.cuda.Event, jax.Array]] = collections.deque()
"""Arrays whose tensors are gone, while work that torch queued on them may still be running."""
_dropped: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()
"""Tensors whose arrays are gone, which one of JAX's threads will let go of when its queued work has finished."""
_PATIENCE_AT_EXIT = 0.25  # Seconds. A donated tensor lives on in its result, so the wait must end of itself.


@atexit.register
def _await_dropped() -> None:
    """That thread needs the interpreter lock, and aborts the process if Python shuts down while it waits for it."""
    for device in {tensor.device for tensor in _dropped.values() if tensor.is_cuda}:
        torch.cuda.synchronize(device)
    deadline = time.monotonic() + _PATIENCE_AT_EXIT
    while _dropped and time.monotonic() < deadline:
        time.sleep(0.001)
    time.sleep(0.001)


def _obstacle(tensor: torch.Tensor, alignment: int) -> str | None:
    dtype = str(tensor.dtype).removeprefix("torch.")
    if hasattr(jnp, dtype) and jax.dtypes.canonicalize_dtype(dtype) != jnp.dtype(dtype):
        return f"is {dtype}, which JAX narrows unless jax_enable_x64 is set"
    if not tensor.is_contiguous():
        return f"is not contiguous (shape {list(tensor.shape)}, strides {tensor.stride()})"
    if tensor.data_ptr() % alignment:
        return f"does not start on a multiple of {alignment} bytes"
    return None


def _require_backend(name: str, device: torch.device) -> None:
    if device.type != "cuda":
        return
    try:
        reached = [gpu.local_hardware_id for gpu in jax.local_devices(backend="gpu")]
    except RuntimeError as error:
        package = "JAX's ROCm plugin" if torch.version.hip else "the cuda13 extra"
        raise RuntimeError(
            f"{name} is on {device}, and JAX has no GPU; install {package}, or use CPU tensors"
        ) from error
    if device.index not in reached:
        raise RuntimeError(
            f"{name} is on {device}, and JAX started with only GPUs {reached}; "
            f"name every GPU that is needed beforehand, with jax.config.update({memory.VISIBLE_DEVICES!r}, '0,1')"
        )


def share(name: str, tensor: torch.Tensor, copy: bool, *, for_kernels: bool = False) -> jax.Array:
    """`to_jax`, with the name to use in errors."""
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} must be a torch tensor, got {type(tensor).__name__}")
    memory.before_starting_jax(tensor.device)
    tensor = tensor.detach()
    alignment = KERNEL_ALIGNMENT if for_kernels and tensor.is_cuda else _ALIGNMENT.get(tensor.device.type, 1)
    if obstacle := _obstacle(tensor, alignment):
        if not copy:
            raise ValueError(f"{name} {obstacle}, so DLPack cannot share it; pass copy=True to allow a copy")
        tensor = tensor.clone(memory_format=torch.contiguous_format)
    # An axis of size 1 may have any stride, which JAX would take for an unusual layout.
    tensor = tensor.reshape(-1).view(tensor.shape)
    with torch.cuda.device(tensor.device) if tensor.is_cuda else contextlib.nullcontext():
        _require_backend(name, tensor.device)
        array = jax.dlpack.from_dlpack(tensor)
    weakref.finalize(array, _dropped.__setitem__, id(tensor), tensor).atexit = False
    return array


def to_jax(tensor: torch.Tensor, *, copy: bool = False) -> jax.Array:
    """A JAX array over the tensor's memory. JAX's uses of it follow the work now on torch's current stream.

    Later torch work is not ordered after those uses until a result of theirs has passed through `to_torch`.
    A tensor that cannot be shared (strided, misaligned, or 64-bit in JAX's 32-bit mode) is refused unless `copy`.
    """
    return share("tensor", tensor, copy)


def _retire(stream: torch.cuda.Stream, array: jax.Array) -> None:
    _in_use.append((stream.record_event(), array))


def _release_finished() -> None:
    with contextlib.suppress(IndexError):
        while (oldest := _in_use.popleft())[0].query():
            pass
        _in_use.appendleft(oldest)


def to_torch(array: jax.Array) -> torch.Tensor:
    """A tensor over the array's memory. Torch's current stream waits for the array to be computed."""
    if not isinstance(array, jax.Array) or isinstance(array, jax.core.Tracer):
        raise TypeError(f"array must be a JAX array outside any trace, got {type(array).__name__}")
    if len(array.devices()) != 1:
        raise ValueError(f"array must be on one device, got {len(array.devices())}; convert its shards one by one")
    tensor = torch.from_dlpack(array)
    if tensor.is_cuda:
        # JAX knows nothing of torch's stream, and would reuse the memory as soon as the tensor is dropped.
        _release_finished()
        finalizer = weakref.finalize(tensor.untyped_storage(), _retire, torch.cuda.current_stream(tensor.device), array)
        finalizer.atexit = False
    return tensor


def refuse_capture(what: str) -> None:
    if runtime.is_capturing():
        raise RuntimeError(f"{what} runs through DLPack on JAX's own stream, which a CUDA graph cannot capture")


def wrap(jax_function: Callable[..., Any], *, copy: bool = False) -> Callable[..., Any]:
    """Makes a JAX function callable on torch tensors, in any pytree, as if it ran on torch's current stream.

    `copy` is as for `to_jax`, but a function that calls a kernel needs CUDA tensors to start on multiples of 256 bytes.
    Gradients do not flow, and the call cannot be captured in a CUDA graph.
    """

    @functools.wraps(jax_function)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        refuse_capture("a wrapped function")
        misaligned = []

        def enter(path: Any, x: Any) -> Any:
            if not isinstance(x, torch.Tensor):
                return x
            name = ("args", "kwargs")[path[0].idx] + jax.tree_util.keystr(path[1:])
            if x.data_ptr() % KERNEL_ALIGNMENT:
                misaligned.append(name)
            return share(name, x, copy, for_kernels=copy)

        args, kwargs = jax.tree.map_with_path(enter, (args, kwargs))
        try:
            results = jax_function(*args, **kwargs)
            return jax.tree.map(lambda x: to_torch(x) if isinstance(x, jax.Array) else x, results)
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            if misaligned and "-byte aligned" in str(error):
                raise ValueError(
                    f"{' or '.join(misaligned)} does not start on a multiple of {KERNEL_ALIGNMENT} bytes, as a kernel "
                    "under jax.jit needs; pass copy=True to wrap, or call the bridge's own function, which takes any"
                ) from error
            raise

    return wrapped
