"""What every engine's adapters share: serving a call or handing it back, and counting both."""

import collections
import contextlib
import dataclasses
import logging
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypedDict

import torch

KERNELS: dict[str, Any] = {"implementation": "pallas"}
"""A server's own kernels are a better fallback than XLA."""

logger = logging.getLogger(__name__)


def require(condition: Any, what: str) -> None:
    """How an adapter refuses a call. It must do so before it writes anything."""
    if not condition:
        raise ValueError(f"pallas-kernels needs {what}")


@contextlib.contextmanager
def too_late_to_hand_back(what: str) -> Iterator[None]:
    """Once something is written that the engine's code would write a second time."""
    try:
        yield
    except (ValueError, TypeError) as error:
        raise RuntimeError(f"{what} cannot take this call: {error}") from error


def kind_of(*args: Any, **kwargs: Any) -> Hashable:
    """What calls have in common if they differ only in their data and, by less than twice, in their sizes."""

    def outline(x: Any) -> Hashable:
        if isinstance(x, torch.Tensor):
            misalignments = x.data_ptr() % 16, *(stride * x.itemsize % 16 for stride in x.stride())
            return x.dtype, x.device, tuple(n.bit_length() for n in x.shape), misalignments
        if type(x) is int:
            return x if x <= 256 else (x.bit_length(),)
        return x if isinstance(x, bool | float | str) else type(x).__name__

    return *map(outline, args), *((name, outline(x)) for name, x in kwargs.items())


class Tally(TypedDict):
    """Calls from Python. One that a CUDA graph captures counts once, however often it is replayed."""

    served: int
    handed_back: dict[str, int]
    """By reason."""


@dataclasses.dataclass(eq=False)
class Hook:
    """Goes round an engine's function: `hook(original, *arguments)`.

    The adapter takes the original's arguments. If it raises `ValueError` or `TypeError`, that call and every later one
    of its kind go to the original, and the adapter is not asked again.
    """

    name: str
    adapter: Callable[..., Any]
    kind: Callable[..., Hashable] = kind_of
    """Takes the arguments too, and returns whatever in them decides a refusal."""
    log_level: int = logging.WARNING
    covers: Callable[..., bool] | None = None
    """If the function has several jobs: whether a call is of the adapter's. A plugin passes others on, uncounted."""
    served: int = 0
    handed_back: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    _reasons: dict[Hashable, str] = dataclasses.field(default_factory=dict)

    def __call__(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():  # A compiled graph checks its calls when it is too late to hand them back.
            return original(*args, **kwargs)
        if not (self._reasons and (reason := self._reasons.get(self.kind(*args, **kwargs)))):
            try:
                result = self.adapter(*args, **kwargs)
            except (ValueError, TypeError) as error:
                reason = self._reasons[self.kind(*args, **kwargs)] = str(error) or repr(error)
            else:
                self.served += 1
                return result
        return self.hand_back(reason, original, *args, **kwargs)

    def hand_back(self, reason: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if reason not in self.handed_back:
            logger.log(self.log_level, "%s hands calls back: %s", self.name, reason)
        self.handed_back[reason] += 1
        return original(*args, **kwargs)

    @property
    def tally(self) -> Tally:
        return Tally(served=self.served, handed_back=dict(self.handed_back))
