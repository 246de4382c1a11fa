"""An op as both frameworks see it."""

import dataclasses
import typing
from collections.abc import Callable, Mapping
from typing import Any, Literal, Protocol

from jax.typing import DTypeLike

from pallas_kernels.axes import Axes, RowAxes
from pallas_kernels.gpu.buffer import Buffer
from pallas_kernels.gpu.devices import Device
from pallas_kernels.gpu.launcher import Launcher

type Empty = Callable[[tuple[int, ...], DTypeLike], Buffer]
type Implementation = Literal["pallas", "xla"] | None


@typing.dataclass_transform(frozen_default=True)
def arguments[T](cls: type[T]) -> type[T]:
    """Declares the record in which an op's arguments travel, from its public function to its launches.

    It is generic in the type of its arrays: a framework's in the public function, and `Buffer`s from the check on.
    Only the type checker holds it frozen, since a frozen dataclass would cost every torch call a microsecond.
    """
    return dataclasses.dataclass(cls)


def members(call: Any) -> dict[str, Any]:
    """`vars(call)`, in a form that `torch.compile` can trace."""
    return {name: getattr(call, name) for name in call.__dataclass_fields__}


def fill[Call](record: Callable[..., Call], given: Mapping[str, object]) -> Call:
    """A record from those of `given` that are its members."""
    return record(**{name: given[name] for name in record.__dataclass_fields__ if name in given})  # type: ignore[attr-defined]


@dataclasses.dataclass(frozen=True, eq=False)
class Op[Call]:
    """The functions take the public one's arguments by keyword. `Op.of` makes them from ones that take a record."""

    name: str
    check: Callable[..., None]
    """Raises unless the arguments are valid for every implementation. It gets `Buffer`s for arrays, and `out` too."""
    results: Callable[..., Any]
    """Given `empty(shape, dtype)` too, makes the new results with it, in order.

    It may read only shapes, dtypes and options, because `torch.compile` gives it tensors.
    """
    launch: Callable[..., None] | None
    """Given a `Launcher` and `out` too, launches the kernels. None if there are none."""
    reference: Callable[..., Any]
    updates: str = ""
    """The argument whose new value the op returns: alone, or as the second of a pair."""
    axes: Axes = dataclasses.field(default_factory=dict)
    architectures: tuple[str, ...] = ()
    """If the kernels run only on some, such as "sm90". Elsewhere the reference runs."""
    row_axes: Callable[..., RowAxes | None] = lambda **_: None
    """Of a checked call, if its rows are independent. JAX can then shard them, and `vmap` can add to them."""

    def __post_init__(self) -> None:
        OPS[self.name] = self

    @classmethod
    def of[Out](
        cls,
        name: str,
        record: Callable[..., Call],
        check: Callable[[Call, Out], None],
        results: Callable[[Empty, Call], Out],
        launch: Callable[[Launcher, Call, Out], None] | None,
        reference: Callable[..., object],
        *,
        updates: str = "",
        axes: Axes | None = None,
        architectures: tuple[str, ...] = (),
        row_axes: Callable[[Call], RowAxes | None] = lambda _: None,
    ) -> "Op[Call]":
        """`check` gets None for `out` unless the caller supplied one, and must trust the type of nothing."""

        def check_by_keyword(out: Out, **given: object) -> None:
            check(record(**given), out)

        def results_by_keyword(empty: Empty, /, **given: object) -> Out:
            return results(empty, fill(record, given))

        def launch_by_keyword(launcher: Launcher, /, out: Out, **given: object) -> None:
            assert launch
            launch(launcher, record(**given), out)

        def row_axes_by_keyword(**given: object) -> RowAxes | None:
            return row_axes(record(**given))

        functions = check_by_keyword, results_by_keyword, launch and launch_by_keyword
        return cls(name, *functions, reference, updates, axes or {}, architectures, row_axes_by_keyword)

    def launch_into(self, launcher: Launcher, out: object, **given: object) -> Any:
        """Returns `out`, made if it is None."""
        assert self.launch
        out = out or self.results(launcher.empty, **given)
        self.launch(launcher, out=out, **given)
        return out

    def obstacle_on(self, device: Device) -> str | None:
        """Why the kernels cannot run on a GPU, or None if they can."""
        if self.architectures and device.architecture not in self.architectures:
            return f"{self.name} needs {' or '.join(self.architectures)}, and {device.name} is {device.architecture}"
        return device.obstacle


OPS: dict[str, Op[Any]] = {}


def returned(out: object, updated: object) -> Any:
    """What a function returns, given its new results and what it updated, either of which may be None."""
    return out if updated is None else updated if out is None else (out, updated)


def no_results(empty: Empty, /, *_: object, **__: object) -> None:
    """For an op that only updates."""


class Frontend(Protocol):
    """JAX or torch, for a function that runs several ops with collectives between them."""

    def run[Call](self, op: Op[Call], record: Call, out: Any = None, /) -> Any: ...

    def call(self, op: Op[Any], /, **given: object) -> Any:
        """`run`, with the arguments by keyword. Here and in `describe` they include `out`."""

    def describe(self, op: Op[Any], given: dict[str, Any], /) -> dict[str, Any]:
        """The arguments with `Buffer`s for arrays."""

    def deliver(self, out: Any, results: Any, /) -> Any:
        """Copies the results into `out`, if there is one."""


def checked[Call](frontend: Frontend, op: Op[Call], call: Call, out: object) -> Call:
    """Checks a call without running it, and returns it with `Buffer`s for arrays."""
    op.check(**(described := frontend.describe(op, dict(members(call), out=out))))
    return fill(type(call), described)


def choose(op: Op[Any], implementation: object, obstacle: str | None) -> Literal["pallas", "xla"]:
    """The implementation to run, given why the kernels cannot (if so). One asked for by name runs or raises."""
    if implementation not in (None, "pallas", "xla"):
        raise ValueError(f"implementation must be None, 'pallas' or 'xla', got {implementation!r}")
    if op.launch is None:
        obstacle = f"{op.name} has no kernel"
    if implementation == "pallas" and obstacle:
        raise ValueError(f"implementation='pallas' cannot run: {obstacle}; use 'xla' or None")
    return "xla" if implementation == "xla" or obstacle else "pallas"
