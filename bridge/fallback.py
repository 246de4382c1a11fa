"""Runs an op on torch tensors by way of JAX: for CPU tensors, the XLA implementation, and unknown JAX versions."""

import math
from typing import Any

import jax
import torch

from pallas_kernels import dispatch
from pallas_kernels.bridge import arguments, dlpack
from pallas_kernels.op import Implementation, Op


def _deliver(out: torch.Tensor | None, result: Any) -> torch.Tensor | None:
    if out is not None:
        if out.shape != result.shape:
            out.fill_(-math.inf if out.is_floating_point() else -1)
        out[: result.shape[0], : result.shape[1]] = result
    return out


def call(op: Op, implementation: Implementation, copy: bool, given: dict[str, Any]) -> Any:
    dlpack.refuse_capture(f"this call of {op.name}")
    with jax.enable_x64(True):  # Otherwise JAX would copy int64 indices to narrow them.
        inputs = {name: x for name, x in given.items() if name != "out"}
        shared = arguments.convert(inputs, lambda name, x: dlpack.share(name, x, copy and name != op.updates))
        results = jax.tree.map(dlpack.to_torch, dispatch.call(op, implementation, True, **shared))
    if op.updates:
        updated = given[op.updates]
        return updated if results.data_ptr() == updated.data_ptr() else updated.copy_(results)
    if given["out"] is None:
        return results
    return jax.tree.map(_deliver, given["out"], results, is_leaf=lambda x: x is None)
