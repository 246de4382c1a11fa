"""Runs an op on torch tensors: checks it once for each kind of call, then launches directly or goes through JAX."""

import contextlib
import contextvars
import dataclasses
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from pallas_kernels.bridge import arguments, direct, fallback, memory
from pallas_kernels.dispatch import Target, forced_target
from pallas_kernels.gpu import unstable
from pallas_kernels.op import Implementation, Op, choose

_MOST_PLANS = 4096
_plans: dict[tuple[Any, ...], direct.Plan] = {}
_dlpack_forced = contextvars.ContextVar("dlpack_forced", default=False)


@contextlib.contextmanager
def force_dlpack() -> Iterator[None]:
    """Sends calls through DLPack and `jax.jit`, as happens on a JAX whose launch signature is unknown."""
    token = _dlpack_forced.set(True)
    try:
        yield
    finally:
        _dlpack_forced.reset(token)


def _target(device: torch.device) -> Target | None:
    return forced_target.get() or (Target(direct.describe_device(device.index)) if device.type == "cuda" else None)


def _plan(op: Op, implementation: Implementation, given: dict[str, Any], tensors: int) -> direct.Plan | None:
    """Checks the call, and plans its launches unless it has to go through JAX."""
    buffers, device = arguments.as_buffers(given)
    op.check(**buffers)
    target = _target(device)
    obstacle = target.device.obstacle if target else "the kernels need CUDA tensors, and these are on the CPU"
    if choose(op, implementation, obstacle) == "xla" or _dlpack_forced.get():
        return None
    assert target and op.launch
    if not target.interpreted and (obstacle := unstable.direct_launch_obstacle()):
        warnings.warn(f"{obstacle}, so calls go through DLPack: slower, and not in CUDA graphs", stacklevel=4)
        return None
    memory.warn_if_reserved()
    recorder = direct.Recorder(target.device, tensors)
    return direct.Plan(recorder, op.launch(recorder, **buffers), device, target.interpreted)


def call(op: Op, implementation: Implementation, copy: bool, **given: Any) -> Any:
    key: list[Any] = [op.name, implementation, forced_target.get(), _dlpack_forced.get()]
    tensors: list[torch.Tensor] = []
    arguments.describe(given.values(), key, tensors)
    try:
        plan = _plans.get(tuple(key))
    except TypeError:  # No valid argument is unhashable, and the checks will name this one.
        plan = None
    if plan is None:
        if (plan := _plan(op, implementation, given, len(tensors))) is None:
            return fallback.call(op, implementation, copy, given)
        if len(_plans) >= _MOST_PLANS:
            _plans.clear()
        _plans[tuple(key)] = plan
    return plan(tensors)


@dataclasses.dataclass(frozen=True)
class TorchFrontend:
    implementation: Implementation
    copy: bool

    def call(self, op: Op, /, **given: Any) -> Any:
        return call(op, self.implementation, self.copy, **given)

    def describe(self, op: Op, given: dict[str, Any], /) -> dict[str, Any]:
        return arguments.as_buffers(given)[0]

    def deliver(self, out: Any, results: Any) -> Any:
        return fallback.deliver(out, results)
