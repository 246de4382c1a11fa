"""The GPU that JAX's kernels are built for."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator
from typing import Any

import jax

from pallas_kernels.gpu import driver
from pallas_kernels.gpu.devices import H100, Device


@dataclasses.dataclass(frozen=True)
class Target:
    device: Device
    interpreted: bool = False


forced_target: contextvars.ContextVar[Target | None] = contextvars.ContextVar("forced_target", default=None)


@contextlib.contextmanager
def targeting(device: Device = H100, *, interpreted: bool) -> Iterator[None]:
    """Builds kernels for `device` whatever is present: to interpret them on the CPU, or to lower them offline."""
    token = forced_target.set(Target(device, interpreted))
    try:
        yield
    finally:
        forced_target.reset(token)


def find_target(array: jax.Array | None = None) -> tuple[Target | None, str | None]:
    """Where kernels would run for this array (by default, on JAX's default device), or else why they cannot."""
    if target := forced_target.get():
        return target, target.device.obstacle
    if array is not None:
        device = next(iter(array.devices()))
    else:
        default = jax.config.jax_default_device
        device = jax.local_devices(backend=default)[0] if default is None or isinstance(default, str) else default
    return target_of(device)


def target_of(device: Any) -> tuple[Target | None, str | None]:
    """`find_target`, for one of JAX's devices."""
    capability = getattr(device, "compute_capability", "") if device.platform == "gpu" else ""
    if "." not in capability:
        return None, f"the kernels need an NVIDIA GPU, and JAX is using {device.device_kind}"
    major, minor = map(int, capability.split("."))
    found = Device(device.device_kind, (major, minor), device.core_count, device.shared_memory_per_block_optin)
    found = driver.examine(found, device.local_hardware_id)
    return Target(found), found.obstacle
