"""What the engines' plugins share: choosing families of hooks, warming them up, and reporting what they served."""

import abc
import dataclasses
import functools
import importlib.metadata
import inspect
import logging
import os
import pkgutil
import time
from collections.abc import Callable
from typing import Any, ClassVar, Self

import torch

from pallas_kernels.bridge import dispatch, loading
from pallas_kernels.bridge.hooks import Hook
from pallas_kernels.bridge.warm import warm_up
from pallas_kernels.dispatch import forced_target

_TIMED_GPUS = "H100", "H200", "H800"

logger = logging.getLogger(__name__)


def parameters(function: Callable[..., Any]) -> list[tuple[Any, ...]]:
    return [(x.name, x.kind, x.default) for x in inspect.signature(function).parameters.values()]


@dataclasses.dataclass(frozen=True)
class Family:
    """Its hooks are applied all together or not at all, since one may rely on what another did."""

    hooks: dict[Hook, list[str]]
    """With the dotted names of the engine's functions that each goes round."""
    warm_up: Callable[[Any], None] = lambda server: None
    """Makes every kind of call that runs outside the graphs."""

    @property
    def targets(self) -> list[tuple[str, Hook]]:
        return [(target, hook) for hook, targets in self.hooks.items() for target in targets]

    def mismatch(self) -> str | None:
        """Why the engine's functions are not those that the adapters were written for."""
        for target, hook in self.targets:
            try:
                if parameters(pkgutil.resolve_name(target)) != parameters(hook.adapter):
                    return f"{target} has another signature"
            except Exception as error:  # Importing a module for other hardware can raise anything.
                return f"{target} cannot be imported ({error!r})"
        return None


def attempt_to_warm_up(name: str, work: Callable[[], object]) -> None:
    try:
        work()
    except Exception as error:  # The price is a pause at the first such call, so the server goes on.
        logger.warning("pallas-kernels could not warm up %s: %r", name, error, exc_info=True)


@dataclasses.dataclass
class Plugin(abc.ABC):
    """One process's hooks. A subclass applies them to its engine."""

    engine: ClassVar[str]
    version: ClassVar[str]
    setting: ClassVar[str]
    """The variable that names families, with commas between. 1 stands for all."""

    hooked: dict[str, Family]
    left_out: dict[str, str]
    """Families that were asked for, each with the reason."""
    by_name: bool
    has_captured: bool = False
    """The graphs hold kernels that are tuned to their shapes. Calls outside them use the few that serve any shape."""
    kernels_when_warm: int | None = None

    @classmethod
    def choose(cls, asked: str, known: dict[str, Family]) -> Self | None:
        """None if nothing is to be hooked."""
        if not {"1", *known} >= set(names := [name.strip() for name in asked.split(",")]):
            raise ValueError(f"{cls.setting} must be 0, 1 or some of {','.join(known)}, got {','.join(names)!r}")
        # Through DLPack a call would be slower than the engine's, and no graph could capture it.
        if obstacle := cls._unknown_version() or dispatch.direct_obstacle(forced_target.get()):
            logger.warning("pallas-kernels replaces nothing: %s", obstacle)
            return None
        wanted = {name: family for name, family in known.items() if name in names or "1" in names}
        left_out = {name: reason for name, family in wanted.items() if (reason := family.mismatch())}
        for name, reason in left_out.items():
            logger.warning("pallas-kernels leaves out %s: %s", name, reason)
        return cls({name: x for name, x in wanted.items() if name not in left_out}, left_out, by_name="1" not in names)

    @classmethod
    def _unknown_version(cls) -> str | None:
        found, override = importlib.metadata.version(cls.engine.lower()), f"{cls.setting}_ANY_VERSION"
        if found.partition("+")[0] == cls.version:
            return None
        anyway = "hooks what has kept its signature"
        if os.environ.get(override) != "1":
            return f"it knows {cls.engine} {cls.version}, and this is {found}; {override}=1 {anyway}"
        logger.warning("pallas-kernels has not been tested with %s %s, and %s", cls.engine, found, anyway)
        return None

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
        return f"the kernels have never been timed on {target.device.name}; name families in {self.setting} to use them"

    def _around(self, hooks: list[Hook], original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return original(*args, **kwargs)
        if (hook := next((x for x in hooks if not x.covers or x.covers(*args, **kwargs)), None)) is None:
            return original(*args, **kwargs)
        if self.obstacle:
            return hook.hand_back(self.obstacle, original, *args, **kwargs)
        with dispatch.coarsely(self.has_captured):
            return hook(original, *args, **kwargs)

    def wrappers(self) -> dict[str, Callable[..., Any]]:
        """By target, a function that takes the original and then its arguments."""
        by_target: dict[str, list[Hook]] = {}
        for target, hook in (x for family in self.hooked.values() for x in family.targets):
            by_target.setdefault(target, []).append(hook)
        return {target: functools.partial(self._around, hooks) for target, hooks in by_target.items()}

    def get_ready(self, server: Any) -> None:
        """Runs after the graphs are captured, and before the server accepts requests."""
        if self.has_captured:
            return
        self.has_captured, began = True, time.monotonic()
        if not self.obstacle:
            self._warm_up(server)
        self.kernels_when_warm, seconds = len(loading.entries), time.monotonic() - began
        logger.warning("pallas-kernels is ready, after warming up for %.0f s: %s", seconds, self.report())

    @abc.abstractmethod
    def _describe(self, server: Any) -> Any:
        """What the families' `warm_up` takes."""

    def _warm_up(self, server: Any) -> None:
        def plan(name: str) -> None:
            attempt_to_warm_up(name, lambda: self.hooked[name].warm_up(self._describe(server)))

        with torch.no_grad(), dispatch.coarsely():
            warm_up(plan, self.hooked, progress=False)

    def report(self) -> dict[str, Any]:
        hooks = {hook.name: hook for family in self.hooked.values() for hook in family.hooks}
        return dict(
            calls={name: hook.tally for name, hook in hooks.items() if hook.served or hook.handed_back},
            left_out=self.left_out,
            kernels=len(loading.entries),
            compiled_in_traffic=0 if self.kernels_when_warm is None else len(loading.entries) - self.kernels_when_warm,
        )
