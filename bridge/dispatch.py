"""Runs an op on torch tensors: checks it once for each kind of call, then launches directly or goes through JAX."""

import contextlib
import contextvars
import dataclasses
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from pallas_kernels.bridge import arguments, custom_ops, direct, fallback, memory, runtime
from pallas_kernels.dispatch import Target, forced_target
from pallas_kernels.gpu import unstable
from pallas_kernels.op import Implementation, Op, choose

_MOST_PLANS = 4096
_plans: dict[tuple[Any, ...], direct.Plan] = {}
_latest: dict[tuple[Any, ...], direct.Plan] = {}
"""By a key that is quicker to make, and that several plans may share."""
_planned: contextvars.ContextVar[list[direct.Plan] | None] = contextvars.ContextVar("planned", default=None)
_address, _modulo_16 = torch.Tensor.data_ptr, (15).__and__
_dlpack_forced = contextvars.ContextVar("dlpack_forced", default=False)


@contextlib.contextmanager
def force_dlpack() -> Iterator[None]:
    """Sends calls through DLPack and `jax.jit`, as happens on a JAX whose launch signature is unknown."""
    token = _dlpack_forced.set(True)
    try:
        yield
    finally:
        _dlpack_forced.reset(token)


@contextlib.contextmanager
def planning() -> Iterator[list[direct.Plan]]:
    """Calls are checked and planned, and their kernels neither compiled nor launched."""
    plans: list[direct.Plan] = []
    token = _planned.set(plans)
    try:
        yield plans
    finally:
        _planned.reset(token)


def _target(device: torch.device) -> Target | None:
    return forced_target.get() or (Target(runtime.describe_device(device.index)) if device.type == "cuda" else None)


def _plan(op: Op, implementation: Implementation, given: dict[str, Any], tensors: list[Any]) -> direct.Plan | None:
    """Checks the call, and plans its launches unless it has to go through JAX."""
    buffers, device = arguments.as_buffers(given)
    op.check(**buffers)
    target = _target(device)
    obstacle = target.device.obstacle if target else "the kernels need CUDA tensors, and these are on the CPU"
    if choose(op, implementation, obstacle) == "xla" or _dlpack_forced.get():
        return None
    assert target and op.launch
    if not target.interpreted and (obstacle := unstable.direct_launch_obstacle()):
        warnings.warn(f"{obstacle}, so calls go through DLPack: slower, and not in CUDA graphs", stacklevel=5)
        return None
    memory.warn_if_reserved()
    recorder = direct.Recorder(target.device, len(tensors))
    return direct.Plan(recorder, op.launch_into(recorder, **buffers), tensors, target.interpreted)


def _find(
    op: Op, implementation: Implementation, given: dict[str, Any], key: tuple[Any, ...], tensors: list[Any]
) -> direct.Plan | None:
    whole_key = key, arguments.layouts(tensors)
    if (plan := _plans.get(whole_key) or _plan(op, implementation, given, tensors)) is not None:
        if len(_plans) >= _MOST_PLANS:
            _plans.clear()
            _latest.clear()
        _plans[whole_key] = _latest[key] = plan
    return plan


def call(op: Op, implementation: Implementation, copy: bool, /, **given: Any) -> Any:
    if torch.compiler.is_compiling():
        return custom_ops.call(op, given | {"implementation": implementation, "copy": copy})
    outline: list[Any] = [op.name, implementation, forced_target.get(), _dlpack_forced.get()]
    tensors: list[torch.Tensor] = []
    arguments.outline(given.values(), outline, tensors)
    key, addresses = (*outline, tensors[0].shape if tensors else None), [*map(_address, tensors)]
    try:
        plan = _latest.get(key)
    except TypeError:  # No valid argument is unhashable, and the checks will name this one.
        plan = _plan(op, implementation, given, tensors)
    if plan is None or not plan.matches(*tensors) or [*map(_modulo_16, addresses)] != plan.misalignments:
        plan = _find(op, implementation, given, key, tensors)
    if plan is None:
        return fallback.call(op, implementation, copy, given)
    if (planned := _planned.get()) is not None:
        planned.append(plan)
        return op.returned(plan.pretend(tensors), given)
    return op.returned(plan(tensors, addresses), given)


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
