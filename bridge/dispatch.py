"""Runs an op on torch tensors: checks it once for each kind of call, then launches directly or goes through JAX."""

import contextlib
import contextvars
import dataclasses
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from pallas_kernels import checks
from pallas_kernels.bridge import arguments, custom_ops, direct, fallback, memory, runtime
from pallas_kernels.dispatch import Target, forced_target
from pallas_kernels.gpu import unstable
from pallas_kernels.op import Implementation, Op, choose, returned

type Binder = Callable[[tuple[Any, ...], dict[str, Any]], dict[str, Any]]
"""Names a call's arguments, in the order in which they were passed, and appends the defaults."""

_MOST_PLANS = 4096
_plans: dict[tuple[Any, ...], direct.Plan] = {}
_latest: dict[tuple[Any, ...], direct.Plan] = {}
"""By a key that is quicker to make, and that several plans may share."""
_planned: contextvars.ContextVar[list[direct.Plan] | None] = contextvars.ContextVar("planned", default=None)
_coarse = contextvars.ContextVar("coarse", default=False)
_address = torch.Tensor.data_ptr


@contextlib.contextmanager
def planning() -> Iterator[list[direct.Plan]]:
    """Calls are checked and planned, and their kernels neither compiled nor launched."""
    plans: list[direct.Plan] = []
    token = _planned.set(plans)
    try:
        yield plans
    finally:
        _planned.reset(token)


@contextlib.contextmanager
def coarsely(wanted: bool = True) -> Iterator[None]:
    """Top-k and the indexer layers use a few kernels for all shapes; see `topk/tiling.py`."""
    token = _coarse.set(wanted)
    try:
        yield
    finally:
        _coarse.reset(token)


def target_of(device: torch.device) -> Target | None:
    return forced_target.get() or (Target(runtime.describe_device(device.index)) if device.type == "cuda" else None)


def _direct_obstacle(target: Target) -> str | None:
    return None if target.interpreted else unstable.direct_launch_obstacle()


def obstacle_on(device: torch.device) -> str | None:
    """Why the kernels cannot be launched directly on tensors of a device, or None if they can."""
    target = target_of(device)
    return _kernel_obstacle(target) or (_direct_obstacle(target) if target else None)


def _kernel_obstacle(target: Target | None) -> str | None:
    return target.device.obstacle if target else "the kernels need CUDA tensors, and these are on the CPU"


def _plan(op: Op, given: dict[str, Any], tensors: list[Any]) -> direct.Plan | None:
    """Checks the call, and plans its launches unless it has to go through JAX."""
    buffers, device = arguments.as_buffers(given)
    implementation = buffers.pop("implementation")
    checks.flag("copy", buffers.pop("copy"))
    op.check(**buffers)
    target = target_of(device)
    if choose(op, implementation, _kernel_obstacle(target)) == "xla":
        return None
    assert target
    if obstacle := _direct_obstacle(target):
        warnings.warn(f"{obstacle}, so calls go through DLPack: slower, and not in CUDA graphs", stacklevel=4)
        return None
    memory.warn_if_reserved()
    recorder = direct.Recorder(target.device, len(tensors), _coarse.get())
    updated = list(given).index(op.updates) if op.updates else None
    return direct.Plan(recorder, op.launch_into(recorder, **buffers), updated, tensors, target.interpreted)


def call(op: Op, bind: Binder, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A kind of call that has been seen before is neither bound nor checked."""
    if torch.compiler.is_compiling():
        return custom_ops.call(op, bind(args, kwargs))
    values, outline = (*args, *kwargs.values()), [op.name, forced_target.get(), _coarse.get(), *kwargs]
    tensors: list[torch.Tensor] = []
    arguments.outline(values, outline, tensors)
    key, addresses = (*outline, len(tensors), tensors[0].shape if tensors else None), [*map(_address, tensors)]
    try:
        plan = _latest.get(key)
    except TypeError:  # No valid argument is unhashable, and the checks will name this one.
        plan = _plan(op, bind(args, kwargs), tensors)
    if plan is None or not plan.fits(tensors, addresses):
        whole_key = key, arguments.layouts(tensors)
        if (plan := _plans.get(whole_key) or _plan(op, given := bind(args, kwargs), tensors)) is None:
            return fallback.call(op, **given)
        if len(_plans) >= _MOST_PLANS:
            _plans.clear()
            _latest.clear()
        _plans[whole_key] = _latest[key] = plan
    if (planned := _planned.get()) is None:
        out = plan(tensors, addresses)
    else:
        planned.append(plan)
        out = plan.pretend(tensors)
    return out if plan.updated is None else returned(out, values[plan.updated])


@dataclasses.dataclass(frozen=True)
class Frontend:
    implementation: Implementation
    copy: bool

    def call(self, op: Op, /, **given: Any) -> Any:
        return call(op, lambda _, kwargs: kwargs, (), dict(given, implementation=self.implementation, copy=self.copy))

    def describe(self, op: Op, given: dict[str, Any], /) -> dict[str, Any]:
        return arguments.as_buffers(given)[0]

    def deliver(self, out: Any, results: Any) -> Any:
        return fallback.deliver(out, results)
