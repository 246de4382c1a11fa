"""Runs an op on torch tensors by way of JAX: for CPU tensors, the XLA implementation, and unknown JAX versions.

It takes whatever a direct launch does, so it copies the tensors that DLPack cannot share, and writes pools back.
"""

import math
from typing import Any

import jax
import torch

from pallas_kernels import dispatch
from pallas_kernels.bridge import arguments, dlpack, runtime
from pallas_kernels.op import Implementation, Op


def _fill(out: torch.Tensor | None, result: Any) -> torch.Tensor | None:
    if out is not None:
        if out.shape != result.shape:
            out.fill_(-math.inf if out.is_floating_point() else -1)
        out[tuple(map(slice, result.shape))] = result
    return out


def deliver(out: Any, results: Any) -> Any:
    return results if out is None else jax.tree.map(_fill, out, results, is_leaf=lambda x: x is None)


def _write_back(updated: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
    runtime.note_written([updated])
    if result.data_ptr() == updated.data_ptr():
        return updated
    steps = [stride if size > 1 else None for size, stride in zip(updated.shape, updated.stride(), strict=True)]
    sliding = next((axis for axis, step in enumerate(steps) if step and step in steps[axis + 1 :]), None)
    if sliding is None:
        return updated.copy_(result)
    for i in reversed(range(updated.shape[sliding])):  # Of windows that overlap, the later ones may be stale.
        updated.select(sliding, i).copy_(result.select(sliding, i))
    return updated


def call(op: Op, for_kernels: bool, /, implementation: Implementation, copy: bool, **given: Any) -> Any:
    dlpack.refuse_capture(f"this call of {op.name}")
    with jax.enable_x64(True):  # Otherwise JAX would copy int64 indices to narrow them.
        inputs = {name: x for name, x in given.items() if name != "out"}
        shared = arguments.convert(inputs, lambda name, x: dlpack.share(name, x, True, for_kernels=for_kernels))
        results = jax.tree.map(
            dlpack.to_torch, dispatch.call(op, implementation if for_kernels else "xla", donate=True, **shared)
        )
    if not op.updates:
        return deliver(given["out"], results)
    updated = given[op.updates]
    if not isinstance(results, tuple):
        return jax.tree.map(_write_back, updated, results)
    return deliver(given["out"], results[0]), jax.tree.map(_write_back, updated, results[1])
