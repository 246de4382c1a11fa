"""Runs an op on torch tensors: checks it once for each kind of call, then launches directly or goes through JAX."""

import contextlib
import contextvars
import dataclasses
import functools
import operator
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from pallas_kernels import checks
from pallas_kernels.bridge import arguments, custom_ops, direct, fallback, gradients, memory, overlap, plans, runtime
from pallas_kernels.dispatch import Target, forced_target
from pallas_kernels.gpu import plugin
from pallas_kernels.op import Implementation, Op, choose, members, returned

_planned: contextvars.ContextVar[list[direct.Plan] | None] = contextvars.ContextVar("planned", default=None)
_coarse = contextvars.ContextVar("coarse", default=False)
_address, _axes = torch.Tensor.data_ptr, operator.attrgetter("ndim")


@contextlib.contextmanager
def planning() -> Iterator[list[direct.Plan]]:
    """Calls are checked and planned, and their kernels neither compiled nor launched."""
    planned: list[direct.Plan] = []
    token = _planned.set(planned)
    try:
        yield planned
    finally:
        _planned.reset(token)


@contextlib.contextmanager
def coarsely(wanted: bool = True) -> Iterator[None]:
    """Top-k and the indexer layers use a few kernels for all shapes; see `topk/coarse.py`."""
    token = _coarse.set(wanted)
    try:
        yield
    finally:
        _coarse.reset(token)


def target_of(device: torch.device) -> Target | None:
    is_nvidia = device.type == "cuda" and not torch.version.hip
    return forced_target.get() or (Target(runtime.describe_device(device.index)) if is_nvidia else None)


def direct_obstacle(target: Target | None) -> str | None:
    """Why this installation cannot launch directly, or None if it can."""
    return None if target and target.interpreted else plugin.obstacle()


def obstacle_on(device: torch.device) -> str | None:
    """Why the kernels cannot be launched directly on tensors of a device, or None if they can."""
    target = target_of(device)
    return _kernel_obstacle(target, device) or (direct_obstacle(target) if target else None)


def _kernel_obstacle(target: Target | None, device: torch.device) -> str | None:
    if target:
        return target.device.obstacle
    place = "an AMD GPU" if device.type == "cuda" else "the CPU"
    return f"the kernels need tensors on an NVIDIA GPU, and these are on {place}"


def _check_overlap(described: arguments.Call) -> None:
    addresses, spans = list(map(_address, described.tensors)), [x.span for x in described.buffers]
    overlap.check(described.names, described.tensors, addresses, spans, described.written)


def _checked(op: Op, described: arguments.Call) -> dict[str, Any]:
    """What the op's own functions take."""
    own = {name: x for name, x in described.arguments.items() if name not in ("implementation", "copy")}
    checks.flag("copy", described.arguments["copy"])
    op.check(**own)
    return own


def _kernels_target(op: Op, described: arguments.Call) -> Target | None:
    """Checks a call. None if it is to use XLA."""
    _checked(op, described)
    _check_overlap(described)
    target = target_of(described.device)
    obstacle = op.obstacle_on(target.device) if target else _kernel_obstacle(None, described.device)
    return target if choose(op, described.arguments["implementation"], obstacle) == "pallas" else None


def _launches_directly(target: Target) -> bool:
    if obstacle := direct_obstacle(target):
        warnings.warn(f"{obstacle}, so calls go through DLPack: slower, and not in CUDA graphs", stacklevel=4)
        return False
    memory.warn_if_reserved()
    return True


def _record(op: Op, given: dict[str, Any], target: Target, *stand_ins: Any) -> direct.Recording:
    """`stand_ins` are for `arguments.describe`."""
    described = arguments.describe(op, given, *stand_ins)
    recorder = direct.Recorder(target.device, len(described.tensors), _coarse.get(), target.interpreted)
    return direct.Recording(described, recorder, op.launch_into(recorder, **_checked(op, described)))


def _through_custom_op(op: Op, given: dict[str, Any]) -> Any:
    flat = custom_ops.REGISTRY[op.name].flatten(given)
    if torch.is_grad_enabled() and any(isinstance(x, torch.Tensor) and x.requires_grad for x in flat):
        return gradients.call(op, given, flat, functools.partial(custom_ops.call, op))
    return custom_ops.call(op, given)


def run[Call](op: Op[Call], record: Call, out: object, implementation: Implementation, copy: bool) -> Any:
    if torch.compiler.is_compiling() or runtime.is_watched():
        return _through_custom_op(op, dict(members(record), out=out, implementation=implementation, copy=copy))
    given = record.__dict__.copy()
    given["out"], given["implementation"], given["copy"] = out, implementation, copy
    return _eagerly(op, given, [op, forced_target.get(), _coarse.get()])


def launch[Call](op: Op[Call], record: Call) -> Any:
    """`run`, for an op that has a custom op and gradients of its own, and is called only where its kernels can run."""
    given = dict(record.__dict__, out=None, implementation="pallas", copy=False)
    return _eagerly(op, given, [op, forced_target.get(), _coarse.get()])


def call(op: Op, given: dict[str, Any]) -> Any:
    """`run`, with the arguments by keyword and in any order. They include `out`, `implementation` and `copy`."""
    if torch.compiler.is_compiling() or runtime.is_watched():
        return _through_custom_op(op, given)
    return _eagerly(op, given, [op, forced_target.get(), _coarse.get(), *given])


def _eagerly(op: Op, given: dict[str, Any], outline: list[object]) -> Any:
    """A kind of call that has been seen before is not checked."""
    tensors: list[torch.Tensor] = []
    numbers: list[int] = []
    arguments.outline(given.values(), outline, tensors, numbers)
    if runtime.any_requires_grad(*tensors) and torch.is_grad_enabled():
        return gradients.call(op, given, tensors, functools.partial(call, op))
    key, found = (*outline, *map(_axes, tensors)), None
    try:
        site = plans.sites.get(key)
    except TypeError:  # No valid argument is unhashable, and the checks will name this one.
        site = None
    if site:
        addresses = [*map(_address, tensors)]
        found = site.find(values := site.read(numbers, tensors, addresses), tensors, addresses)
    if not found:
        if any(map(runtime.is_wrapper, tensors)):
            return custom_ops.call(op, given)
        target = _kernels_target(op, described := arguments.describe(op, given))
        if target is None or not _launches_directly(target):
            return fallback.call(op, target is not None, **given)
        record, addresses = functools.partial(_record, op, given, target), [*map(_address, tensors)]
        plan = direct.Plan(record())
        found, values = plans.site_for(key, described).add(plan, record, tensors, numbers)
    plan, sizes = found
    if plan.written:
        plan.prepare_writes(sizes, values, tensors, addresses)
    if (planned := _planned.get()) is None or runtime.is_capturing():
        out = plan(sizes, tensors, addresses)
    else:
        planned.append(plan)
        out = plan.pretend(sizes, tensors)
    return returned(out, given[op.updates]) if op.updates else out


@dataclasses.dataclass(slots=True)
class Frontend:
    """Torch's `op.Frontend`."""

    implementation: Implementation
    copy: bool

    def run[Call](self, op: Op[Call], record: Call, out: object = None, /) -> Any:
        return run(op, record, out, self.implementation, self.copy)

    def call(self, op: Op, /, **given: object) -> Any:
        return call(op, dict(given, implementation=self.implementation, copy=self.copy))

    def describe(self, op: Op, given: dict[str, Any], /) -> dict[str, Any]:
        _check_overlap(described := arguments.describe(op, given))
        return described.arguments

    def deliver(self, out: Any, results: Any) -> Any:
        return fallback.deliver(out, results)
