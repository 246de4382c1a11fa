"""An op as both frameworks see it."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal, Protocol

from pallas_kernels.axes import Axes
from pallas_kernels.gpu.kernel import Launcher

type Empty = Callable[[tuple[int, ...], Any], Any]
type Implementation = Literal["pallas", "xla"] | None


@dataclasses.dataclass(frozen=True, eq=False)
class Op:
    """The functions take the public one's arguments by keyword; `check` and `launch` get `Buffer`s for arrays."""

    name: str
    check: Callable[..., None]
    """Raises unless the arguments are valid for every implementation. Also gets `out`."""
    results: Callable[..., Any]
    """Given `empty(shape, dtype)` too, makes the new results with it, in order. It reads only shapes and options."""
    launch: Callable[..., None] | None
    """Given a `Launcher` and `out` too, launches the kernels. None if there are none."""
    reference: Callable[..., Any]
    updates: str = ""
    """The argument whose new value the op returns: alone, or as the second of a pair."""
    axes: Axes = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        OPS[self.name] = self

    def launch_into(self, launcher: Launcher, out: Any, **arguments: Any) -> Any:
        """Returns `out`, made if it is None."""
        assert self.launch
        out = out or self.results(launcher.empty, **arguments)
        self.launch(launcher, out=out, **arguments)
        return out


OPS: dict[str, Op] = {}


def returned(out: Any, updated: Any) -> Any:
    """What a function returns, given its new results and what it updated, either of which may be None."""
    return out if updated is None else updated if out is None else (out, updated)


def no_results(empty: Empty, /, **_: Any) -> None:
    """For an op that only updates."""


class Frontend(Protocol):
    """JAX or torch, for a function that runs several ops with collectives between them. Arguments include `out`."""

    def call(self, op: Op, /, **arguments: Any) -> Any: ...

    def describe(self, op: Op, arguments: dict[str, Any], /) -> dict[str, Any]:
        """The arguments with `Buffer`s for arrays."""

    def deliver(self, out: Any, results: Any, /) -> Any:
        """Copies the results into `out`, if there is one."""


def choose(op: Op, implementation: Any, obstacle: str | None) -> Literal["pallas", "xla"]:
    """The implementation to run, given why the kernels cannot (if so). One asked for by name runs or raises."""
    if implementation not in (None, "pallas", "xla"):
        raise ValueError(f"implementation must be None, 'pallas' or 'xla', got {implementation!r}")
    if op.launch is None:
        obstacle = f"{op.name} has no kernel"
    if implementation == "pallas" and obstacle:
        raise ValueError(f"implementation='pallas' cannot run: {obstacle}; use 'xla' or None")
    return "xla" if implementation == "xla" or obstacle else "pallas"
