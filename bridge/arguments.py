"""Walks an op's arguments, which hold tensors directly, in records or in tuples."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from pallas_kernels import records
from pallas_kernels.gpu.kernel import Buffer

_TENSOR = torch.Tensor
_RECORDS = frozenset(x for x in vars(records).values() if dataclasses.is_dataclass(x))


def outline(values: Any, key: list[Any], tensors: list[torch.Tensor]) -> None:
    """Appends the tensors to `tensors`, and all else, with its place among them, to `key`. Runs on every call."""
    for x in values:
        if (kind := type(x)) is _TENSOR:
            tensors.append(x)
        elif x is None:
            key.append(len(tensors))
        elif kind in _RECORDS:
            key += len(tensors), kind
            outline(x.__dict__.values(), key, tensors)
        elif kind is tuple:
            key += len(tensors), kind, len(x)
            outline(x, key, tensors)
        elif kind is int or not isinstance(x, _TENSOR):
            key += len(tensors), kind, x
        else:
            tensors.append(x)


def layouts(tensors: list[torch.Tensor]) -> tuple[Any, ...]:
    """All that a launch plan depends on, beside the outline, and all else that `runtime.matcher` tells apart."""
    each = [(x.shape, x.stride(), x.dtype, x.device, x.data_ptr() & 15) for x in tensors]
    return torch.is_inference_mode_enabled(), *each, *((x.requires_grad, x.is_inference()) for x in tensors)


def torch_dtype(dtype: Any) -> torch.dtype:
    return dtype if isinstance(dtype, torch.dtype) else getattr(torch, jnp.dtype(dtype).name)


def convert(arguments: dict[str, Any], tensor: Callable[[str, torch.Tensor], Any]) -> dict[str, Any]:
    """Replaces each tensor with `tensor(its name, it)`, in the order of `outline`."""

    def walk(name: str, x: Any) -> Any:
        if isinstance(x, torch.Tensor):
            return tensor(name, x)
        if type(x) in _RECORDS:
            return type(x)(**{field: walk(f"{name}.{field}", value) for field, value in vars(x).items()})
        if type(x) is tuple:
            return tuple(walk(f"{name}[{i}]", value) for i, value in enumerate(x))
        if isinstance(x, jax.Array | np.ndarray | list):
            raise TypeError(f"{name} must be a torch tensor, got {type(x).__name__}")
        return x.item() if isinstance(x, np.generic) else x

    return {name: walk(name, x) for name, x in arguments.items()}


def as_buffers(arguments: dict[str, Any]) -> tuple[dict[str, Any], torch.device]:
    """The arguments with `Buffer`s, whose handles number the tensors, and the one device that they are on."""
    seen: list[tuple[str, torch.device]] = []

    def buffer(name: str, x: torch.Tensor) -> Buffer:
        seen.append((name, x.device))
        if x.device != seen[0][1]:
            raise ValueError(f"{name} must be on the same device as {seen[0][0]}, {seen[0][1]}, got {x.device}")
        if x.device.type not in ("cuda", "cpu"):
            raise ValueError(f"{name} must be a CUDA or CPU tensor, got one on {x.device}")
        if not hasattr(jnp, dtype := str(x.dtype).removeprefix("torch.")):
            raise ValueError(f"{name} has dtype {dtype}, which no op takes")
        return Buffer(tuple(x.shape), jnp.dtype(dtype), x.stride(), x.data_ptr() & 15, len(seen) - 1)

    return convert(arguments, buffer), seen[0][1] if seen else torch.device("cpu")
