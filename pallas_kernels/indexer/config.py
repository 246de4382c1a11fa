"""The selection kernel of a layer. Measured on Hopper; no choice changes a result.

A server meets every row count, width and `k`, so a direct launch has only a few kernels, each good for a range of
them. That costs little, because the lengths on the device decide how much of a wide team works on a row.
"""

import dataclasses

from pallas_kernels.checks import MAX_K, MAX_WIDTH
from pallas_kernels.fp4.context import BLOCK
from pallas_kernels.gpu.kernel import Launcher
from pallas_kernels.topk import config
from pallas_kernels.topk.config import Config

_WIDE = 2**18
_WIDTHS = 4096, 16384, _WIDE
"""A table is treated as the first of these that covers it, or else as the last."""
_WIDTHS_FOR_FEW_ROWS = 2**17, _WIDE, MAX_WIDTH
"""Finer, where a cluster can hold a wide row whole: a close fit, without maxima, is worth 0.4 us in 6."""
_USUAL_K, _ROOMS = 512, (2048, MAX_K)


def width_class(launcher: Launcher, width: int) -> int:
    """Under JAX every shape compiles anyway."""
    return next((x for x in _WIDTHS if x >= width), _WIDE) if launcher.passes_sizes else width


def _with_room(launcher: Launcher, chosen: Config, k: int) -> Config:
    if not launcher.passes_sizes:
        return chosen
    return dataclasses.replace(chosen, most_k=next(x for x in _ROOMS if x >= k), usual_k=_USUAL_K)


def for_decode(launcher: Launcher, rows: int, width: int, k: int) -> Config:
    def tuned_for(width: int, k: int = _USUAL_K) -> Config:
        return config.choose(launcher.device, rows, width, k, given_group=BLOCK)

    if not launcher.passes_sizes:
        return tuned_for(width, k)
    chosen = tuned_for(width_class(launcher, width))
    if chosen.longest == _WIDE and not chosen.group:
        chosen = tuned_for(next(x for x in _WIDTHS_FOR_FEW_ROWS if x >= width))
    elif chosen.longest == _WIDE:
        chosen = dataclasses.replace(chosen, longest=MAX_WIDTH)
    return _with_room(launcher, chosen, k)


def for_many_rows(launcher: Launcher, k: int) -> Config:
    """One kernel for every width and row count, when the rows alone fill the GPU."""
    return _with_room(launcher, Config(128, 4, 1, MAX_WIDTH, k, BLOCK), k)
