"""Walks an op's arguments, which hold tensors directly, in records or in tuples."""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax.typing import DTypeLike

from pallas_kernels import axes, records
from pallas_kernels.gpu.buffer import Buffer
from pallas_kernels.op import Op

type Layout = tuple[int, ...]
"""A tensor's shape, its strides, and its address modulo 16."""

_TENSOR = torch.Tensor
_RECORDS = frozenset(x for x in vars(records).values() if dataclasses.is_dataclass(x))


def outline(values: Collection[Any], key: list[object], tensors: list[torch.Tensor], numbers: list[int]) -> None:
    """Appends each tensor and int to its list, and every type and all other values to `key`. Runs on every call."""
    key += map(type, values)
    for x in values:
        if x is None:
            continue
        if (kind := type(x)) is _TENSOR:
            tensors.append(x)
        elif kind is int:
            numbers.append(x)
        elif kind is bool or kind is str:  # Only to spare them the slower tests.
            key.append(x)
        elif kind in _RECORDS:
            outline(x.__dict__.values(), key, tensors, numbers)
        elif kind is tuple:
            key.append(len(x))
            outline(x, key, tensors, numbers)
        elif isinstance(x, _TENSOR):
            tensors.append(x)
        else:
            key.append(x)


def torch_dtype(dtype: torch.dtype | DTypeLike) -> torch.dtype:
    return dtype if isinstance(dtype, torch.dtype) else getattr(torch, jnp.dtype(dtype).name)


type _ForTensors = Callable[[str, torch.Tensor], object]


def _convert(name: str, x: object, tensor: _ForTensors, number: Callable[[int], int]) -> object:
    # No closure: one that calls itself is a cycle, which would keep the tensors until the next garbage collection.
    if isinstance(x, torch.Tensor):
        return tensor(name, x)
    if type(x) in _RECORDS:
        return type(x)(**{field: _convert(f"{name}.{field}", y, tensor, number) for field, y in vars(x).items()})
    if type(x) is tuple:
        return tuple(_convert(f"{name}[{i}]", y, tensor, number) for i, y in enumerate(x))
    if isinstance(x, jax.Array | np.ndarray | list):
        raise TypeError(f"{name} must be a torch tensor, got {type(x).__name__}")
    return number(x) if type(x) is int else x.item() if isinstance(x, np.generic) else x


def convert(arguments: dict[str, Any], tensor: _ForTensors, number: Callable[[int], int] = int) -> dict[str, Any]:
    """Replaces each tensor with `tensor(its name, it)`, and each int with `number(it)`, in the order of `outline`."""
    return {name: _convert(name, x, tensor, number) for name, x in arguments.items()}


@dataclasses.dataclass(frozen=True)
class Call:
    """An op's arguments, with a `Buffer` for each tensor. Its handle is its place in each of the lists."""

    arguments: dict[str, Any]
    names: list[str]
    tensors: list[torch.Tensor]
    buffers: list[Buffer]
    written: list[int]
    """The handles of `out`, and of what the op updates."""

    @property
    def device(self) -> torch.device:
        return self.tensors[0].device if self.tensors else torch.device("cpu")


def layout(x: torch.Tensor) -> Layout:
    return *x.shape, *x.stride(), x.data_ptr() & 15


def describe(
    op: Op, given: dict[str, Any], layouts: Sequence[Layout] | None = None, number: Callable[[int], int] = int
) -> Call:
    """`layouts` stand in for the tensors' own."""
    names, tensors, buffers = [], list[torch.Tensor](), list[Buffer]()

    def buffer(name: str, x: torch.Tensor) -> Buffer:
        names.append(name)
        tensors.append(x)
        if x.device != tensors[0].device:
            raise ValueError(f"{name} must be on the same device as {names[0]}, {tensors[0].device}, got {x.device}")
        if x.device.type not in ("cuda", "cpu"):
            raise ValueError(f"{name} must be a CUDA or CPU tensor, got one on {x.device}")
        if not hasattr(jnp, dtype := str(x.dtype).removeprefix("torch.")):
            raise ValueError(f"{name} has dtype {dtype}, which no op takes")
        *sizes, misalignment = layout(x) if layouts is None else layouts[len(buffers)]
        shape, strides = tuple(sizes[: x.ndim]), tuple(sizes[x.ndim :])
        buffers.append(Buffer(shape, jnp.dtype(dtype), strides, misalignment, len(buffers)))
        return buffers[-1]

    described = convert(given, buffer, number)
    written = [x.handle for x in jax.tree.leaves((described["out"], described.get(op.updates))) if type(x) is Buffer]
    return Call(axes.merge(op.axes, described), names, tensors, buffers, written)
