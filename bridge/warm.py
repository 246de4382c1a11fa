"""Compiling ahead of time."""

import sys
from collections.abc import Callable, Iterable

from pallas_kernels.bridge import dispatch, loading

_BAR_WIDTH = 30


def _draw(done: int, total: int) -> None:
    if total:
        bar = ("#" * (_BAR_WIDTH * done // total)).ljust(_BAR_WIDTH, ".")
        print(f"\rCompiling kernels [{bar}] {done}/{total}", end="\n" * (done == total), file=sys.stderr, flush=True)


def warm_up[T](step: Callable[[T], object], shapes: Iterable[T], *, progress: bool = True) -> int:
    """Compiles every kernel that `step(shape)` would launch for any of `shapes`, and returns how many were new.

    `step` is called for each shape, but none of our kernels runs: new results hold zeros, and no pool is written.
    Collectives and calls that go through DLPack do run. Afterwards the same calls can be captured in a CUDA graph at
    once. The progress bar goes to standard error.
    """
    if not callable(step):
        raise TypeError(f"step must be a function of one shape, got {type(step).__name__}")
    with dispatch.planning() as plans:
        for shape in shapes:
            step(shape)
    known = len(loading.entries)
    loading.load([key for plan in plans for key in plan.kernels], _draw if progress else lambda done, total: None)
    return len(loading.entries) - known
