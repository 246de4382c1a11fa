"""The SGLang plugin: decides what to hook, warms up before traffic, and reports what it has served."""

import dataclasses
import functools
import importlib
import importlib.metadata
import inspect
import logging
import os
import pkgutil
import time
from collections.abc import Callable
from typing import Any

import torch

from pallas_kernels.bridge import dispatch, loading
from pallas_kernels.bridge.hooks import Hook
from pallas_kernels.bridge.sglang import families, warming
from pallas_kernels.bridge.warm import warm_up
from pallas_kernels.dispatch import forced_target
from pallas_kernels.plugins import SGLANG_SETTING as SETTING
from pallas_kernels.plugins import asked_of_sglang

VERSION, ANY_VERSION = "1.0.1", "PALLAS_KERNELS_SGLANG_ANY_VERSION"
_SCHEDULER = "sglang.srt.managers.scheduler.Scheduler"
_TIMED_GPUS = "H100", "H200", "H800"

logger = logging.getLogger(__name__)


def _parameters(function: Callable[..., Any]) -> list[tuple[Any, ...]]:
    return [(x.name, x.kind, x.default) for x in inspect.signature(function).parameters.values()]


def _mismatch(family: families.Family) -> str | None:
    """Why SGLang's functions are not those that the family's adapters were written for."""
    for target, hook in family.targets:
        try:
            if _parameters(pkgutil.resolve_name(target)) != _parameters(hook.adapter):
                return f"{target} has another signature"
        except Exception as error:  # Importing a module for other hardware can raise anything.
            return f"{target} cannot be imported ({error!r})"
    return None


@dataclasses.dataclass
class Plugin:
    """One process's hooks."""

    hooked: dict[str, families.Family]
    left_out: dict[str, str]
    """Families that were asked for, each with the reason."""
    by_name: bool
    originals: dict[str, Any] = dataclasses.field(default_factory=dict)
    has_captured: bool = False
    """The graphs hold kernels that are tuned to their shapes. Calls outside them use the few that serve any shape."""
    kernels_when_warm: int | None = None

    @functools.cached_property
    def obstacle(self) -> str | None:
        """Why every call is handed back. It waits for the first call, by when the process has chosen its GPU."""
        device = torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")
        if (found := dispatch.obstacle_on(device)) or self.by_name:
            return found
        target = dispatch.target_of(device)
        assert target
        if any(name in target.device.name for name in _TIMED_GPUS):
            return None
        return f"the kernels have never been timed on {target.device.name}; name families in {SETTING} to use them"

    def _around(self, hooks: list[Hook], original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return original(*args, **kwargs)
        if (hook := next((x for x in hooks if not x.covers or x.covers(*args, **kwargs)), None)) is None:
            return original(*args, **kwargs)
        if self.obstacle:
            return hook.hand_back(self.obstacle, original, *args, **kwargs)
        with dispatch.coarsely(self.has_captured):
            return hook(original, *args, **kwargs)

    def register(self) -> None:
        """SGLang applies the hooks once every plugin has registered its own."""
        registry = importlib.import_module("sglang.srt.plugins.hook_registry")
        add, kinds = registry.HookRegistry.register, registry.HookType
        by_target: dict[str, list[Hook]] = {}
        for target, hook in (x for family in self.hooked.values() for x in family.targets):
            by_target.setdefault(target, []).append(hook)
        for target, hooks in by_target.items():
            self.originals[target] = pkgutil.resolve_name(target)
            add(target, functools.partial(self._around, hooks), kinds.AROUND)
        add(f"{_SCHEDULER}.get_init_info", self.get_ready, kinds.BEFORE)
        add(f"{_SCHEDULER}.get_internal_state", self._add_report, kinds.AFTER)

    def get_ready(self, scheduler: Any) -> None:
        """Runs in each scheduler, after the graphs are captured and before the server accepts requests."""
        if self.has_captured:
            return
        self.has_captured = True
        if missed := [
            target for target, original in self.originals.items() if pkgutil.resolve_name(target) is original
        ]:
            logger.error("SGLang did not apply these hooks of pallas-kernels: %s", ", ".join(missed))
        began = time.monotonic()
        if not self.obstacle:
            self._warm_up(scheduler)
        self.kernels_when_warm, seconds = len(loading.entries), time.monotonic() - began
        logger.warning("pallas-kernels is ready, after warming up for %.0f s: %s", seconds, self.report())

    def _warm_up(self, scheduler: Any) -> None:
        def attempt(name: str, work: Callable[[], object]) -> None:
            try:
                work()
            except Exception as error:  # The price is a pause at the first such call, so the server goes on.
                logger.warning("pallas-kernels could not warm up %s: %r", name, error, exc_info=True)

        def plan(name: str) -> None:
            attempt(name, lambda: self.hooked[name].warm_up(warming.describe(scheduler)))

        with torch.no_grad(), dispatch.coarsely():
            warm_up(plan, self.hooked, progress=False)
        if self.report()["calls"] or scheduler.tp_worker.model_runner.decode_cuda_graph_runner is None:
            attempt("batches beyond the graphs", lambda: warming.step_beyond_the_graphs(scheduler))

    def report(self) -> dict[str, Any]:
        hooks = {hook.name: hook for family in self.hooked.values() for hook in family.hooks}
        return dict(
            calls={name: hook.tally for name, hook in hooks.items() if hook.served or hook.handed_back},
            left_out=self.left_out,
            kernels=len(loading.entries),
            compiled_in_traffic=0 if self.kernels_when_warm is None else len(loading.entries) - self.kernels_when_warm,
        )

    def _add_report(self, reply: Any, *_: Any, **__: Any) -> None:
        reply.internal_state["pallas_kernels"] = self.report()


def _wanted(names: list[str]) -> dict[str, families.Family]:
    known = families.make()
    if not {"1", *known} >= set(names):
        raise ValueError(f"{SETTING} must be 0, 1 or some of {','.join(known)}, got {','.join(names)!r}")
    return {name: family for name, family in known.items() if name in names or "1" in names}


def _obstacle() -> str | None:
    """Why nothing is to be hooked."""
    if (found := importlib.metadata.version("sglang")).partition("+")[0] != VERSION:
        if os.environ.get(ANY_VERSION) != "1":
            return f"it knows SGLang {VERSION}, and this is {found}; {ANY_VERSION}=1 hooks what has kept its signature"
        logger.warning(
            "pallas-kernels has not been tested with SGLang %s, and hooks what has kept its signature", found
        )
    # Through DLPack a call would be slower than SGLang's, and no graph could capture it.
    return dispatch.direct_obstacle(forced_target.get())


def register() -> Plugin | None:
    """`PALLAS_KERNELS_SGLANG` names families, with commas between. 1 stands for all."""
    if not (asked := asked_of_sglang()):
        return None
    wanted = _wanted(names := [name.strip() for name in asked.split(",")])
    if obstacle := _obstacle():
        logger.warning("pallas-kernels replaces nothing: %s", obstacle)
        return None
    left_out = {name: reason for name, family in wanted.items() if (reason := _mismatch(family))}
    for name, reason in left_out.items():
        logger.warning("pallas-kernels leaves out %s: %s", name, reason)
    plugin = Plugin({name: x for name, x in wanted.items() if name not in left_out}, left_out, by_name="1" not in names)
    plugin.register()
    return plugin
