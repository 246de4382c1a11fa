"""Compiling ahead of time."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

from tqdm import tqdm

from pallas_kernels.bridge import dispatch, loading


def warm_up[T](step: Callable[[T], object], shapes: Iterable[T], *, progress: bool = True) -> int:
    """Compiles every kernel that `step(shape)` would launch for any of `shapes`, and returns how many were new.

    `step` is called for each shape, but none of our kernels runs: results hold zeros, also in `out`, and no pool is
    written. Collectives and calls that go through DLPack do run, and a CUDA graph that `step` captures gets the real
    kernels. Afterwards the same calls can be captured at once. The progress bar goes to standard error.
    """
    if not callable(step):
        raise TypeError(f"step must be a function of one shape, got {type(step).__name__}")
    known = len(loading.entries)
    with dispatch.planning() as plans:
        for shape in shapes:
            step(shape)
    track: Callable[..., Any] = functools.partial(tqdm, desc="Compiling kernels") if progress else iter
    loading.load([key for plan in dict.fromkeys(plans) for key in plan.kernels], track)
    return len(loading.entries) - known
