"""Keeps JAX from taking the GPU memory that a torch engine expects to have."""

import functools
import os
import warnings

import jax
import torch

from pallas_kernels.gpu import unstable

_SETTING = "XLA_PYTHON_CLIENT_PREALLOCATE"
_ON_DEMAND = "false", "False", "0"
"""JAX takes any other spelling for yes."""
VISIBLE_DEVICES = "jax_cuda_visible_devices"


@functools.cache
def warn_if_reserved() -> None:
    if not unstable.backends_have_started() or jax.default_backend() != "gpu":
        return
    if os.environ.get(_SETTING) not in _ON_DEMAND and os.environ.get("XLA_PYTHON_CLIENT_ALLOCATOR") != "platform":
        warnings.warn(
            f"JAX started before the torch bridge and reserves most of the GPU's memory; set {_SETTING}=false",
            stacklevel=4,
        )


def _keep_to_own_gpu(device: torch.device) -> None:
    """JAX opens a context on every GPU that it sees. Where each has its own rank, that wastes the others' memory."""
    ranks = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
    if 1 < torch.cuda.device_count() <= ranks and jax.config.values[VISIBLE_DEVICES] == "all":
        jax.config.update(VISIBLE_DEVICES, str(device.index if device.type == "cuda" else torch.cuda.current_device()))


def before_starting_jax(device: torch.device) -> None:
    """Unless the user has chosen otherwise, JAX will take memory as it needs it."""
    if unstable.backends_have_started():
        warn_if_reserved()
        return
    if os.environ.get(_SETTING, "").lower() in ("", "false", "no", "off"):
        os.environ[_SETTING] = "false"
    _keep_to_own_gpu(device)
