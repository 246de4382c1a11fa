"""The selection kernel of a layer. Measured on Hopper; no choice changes a result.

A server meets every row count, width and `k`, so a direct launch has only a few kernels, each good for a range of
them. That costs little, because the lengths on the device decide how much of a wide team works on a row.
"""

import dataclasses
import os

from pallas_kernels.checks import MAX_WIDTH
from pallas_kernels.fp4.context import BLOCK
from pallas_kernels.gpu.kernel import Launcher
from pallas_kernels.topk import config
from pallas_kernels.topk.config import Config

_WIDTHS = eval(os.environ.get("W", "4096, 16384, 2**18"))
"""A table is treated as the first of these that covers it, or else as the last."""
_USUAL_K, _ROOMS = 512, eval(os.environ.get("R", "(2048, 4096)"))


def width_class(launcher: Launcher, width: int) -> int:
    """Under JAX every shape compiles anyway."""
    return next((x for x in _WIDTHS if x >= width), _WIDTHS[-1]) if launcher.passes_sizes else width


def _with_room(launcher: Launcher, chosen: Config, k: int) -> Config:
    if not launcher.passes_sizes:
        return chosen
    return dataclasses.replace(chosen, most_k=next(x for x in _ROOMS if x >= k), usual_k=_USUAL_K)


def for_decode(launcher: Launcher, rows: int, width: int, k: int) -> Config:
    treated_as = width_class(launcher, width)
    chosen = config.choose(
        launcher.device, rows, treated_as, _USUAL_K if launcher.passes_sizes else k, given_group=BLOCK
    )
    if launcher.passes_sizes and treated_as == _WIDTHS[-1]:
        chosen = dataclasses.replace(chosen, longest=MAX_WIDTH, group=BLOCK)
    return _with_room(launcher, chosen, k)


def for_many_rows(launcher: Launcher, k: int) -> Config:
    """One kernel for every width and row count, when the rows alone fill the GPU."""
    return _with_room(launcher, Config(128, 4, 1, MAX_WIDTH, k, BLOCK), k)
