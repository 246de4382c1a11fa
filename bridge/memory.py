"""Keeps JAX from taking the GPU memory that a torch engine expects to have."""

import functools
import os
import warnings

import jax

from pallas_kernels.gpu import unstable

_SETTING = "XLA_PYTHON_CLIENT_PREALLOCATE"


@functools.cache
def warn_if_reserved() -> None:
    if not unstable.backends_have_started() or jax.default_backend() != "gpu":
        return
    on_demand = os.environ.get(_SETTING, "").lower() in ("false", "0")
    if not on_demand and os.environ.get("XLA_PYTHON_CLIENT_ALLOCATOR") != "platform":
        warnings.warn(
            f"JAX started before the torch bridge and reserves most of the GPU's memory; set {_SETTING}=false",
            stacklevel=4,
        )


def before_starting_jax() -> None:
    """Unless the user has chosen otherwise, JAX will take memory as it needs it."""
    warn_if_reserved()
    if not unstable.backends_have_started():
        os.environ.setdefault(_SETTING, "false")
