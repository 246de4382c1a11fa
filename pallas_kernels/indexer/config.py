"""The selection kernel of a layer. Measured on Hopper; no choice changes a result.

A server meets every row count, width and `k`, so a direct launch has only a few kernels, each good for a range of
them. That costs little, because the lengths on the device decide how much of a wide team works on a row.
"""

import dataclasses

from pallas_kernels.checks import MAX_K, MAX_WIDTH
from pallas_kernels.gpu.buffer import Size
from pallas_kernels.gpu.launcher import Launcher
from pallas_kernels.indexer.scratch import Scratch
from pallas_kernels.scoring.context import BLOCK
from pallas_kernels.topk import config
from pallas_kernels.topk.config import Config

_WIDE = 2**18
_WIDTHS = {"keys": (4096, _WIDE), "candidates": (4096, 16384, _WIDE)}
"""A row of scores is treated as the first of these that covers it, or else as the last."""
_WIDTHS_FOR_FEW_ROWS = 2**17, _WIDE, MAX_WIDTH
"""Finer, where a cluster can hold a wide row whole: a close fit, without maxima, is worth 0.4 us in 6."""
_USUAL_K, _USUAL_ROOM = 512, 2048
"""The `k` of the models."""
FLOAT_WIDTHS = 2**14, 2**16, MAX_WIDTH
_FLOAT_TEAMS = {
    False: dict(zip(FLOAT_WIDTHS, [(128, 2), (128, 2), (256, 2)], strict=True)),
    True: dict(zip(FLOAT_WIDTHS, [(128, 2), (256, 2), (512, 4)], strict=True)),
}
"""For many rows of float32 scores: threads and octets, by whether `k` is large, and by the most width."""

type Choice = tuple[Config, int | Size]
"""With `k` as the kernel takes it."""


def width_class(launcher: Launcher, scratch: Scratch) -> int:
    """Under JAX every shape compiles anyway."""
    widths = _WIDTHS["keys" if scratch.listed is None else "candidates"]
    return next((x for x in widths if x >= scratch.width), _WIDE) if launcher.passes_sizes else scratch.width


def _for_any_k(chosen: Config, k: int) -> Choice:
    return dataclasses.replace(chosen, most_k=_USUAL_ROOM if k <= _USUAL_ROOM else MAX_K, usual_k=_USUAL_K), Size(k)


def for_decode(launcher: Launcher, rows: int, scratch: Scratch, k: int) -> Choice:
    def tuned_for(width: int, k: int = _USUAL_K) -> Config:
        chosen = config.choose(launcher.device, rows, width, k, given_segment=BLOCK)
        chosen = config.for_any_length(launcher.device, rows, chosen, cached=True)
        return chosen if scratch.score_bytes == 2 else config.for_float_scores(launcher.device, rows, chosen)

    if not launcher.passes_sizes:
        return tuned_for(scratch.width, k), k
    chosen = tuned_for(width_class(launcher, scratch))
    if chosen.longest == _WIDE and not chosen.segment:
        chosen = tuned_for(next(x for x in _WIDTHS_FOR_FEW_ROWS if x >= scratch.width))
    elif chosen.longest == _WIDE:
        chosen = dataclasses.replace(chosen, longest=MAX_WIDTH)
    return _for_any_k(chosen, k)


def for_many_rows(launcher: Launcher, scratch: Scratch, k: int) -> Choice:
    """For every row count, when the rows alone fill the GPU. A fixed `k` saves 6% of a layer."""
    chosen = Config(threads=128, octets=2, cluster=1, longest=MAX_WIDTH, most_k=k, segment=BLOCK)
    if scratch.score_bytes == 4:  # Their passes are more, and read twice the bytes, so registers should hold more.
        threads, octets = next(team for width, team in _FLOAT_TEAMS[k > _USUAL_K].items() if scratch.width <= width)
        chosen = dataclasses.replace(chosen, threads=threads, octets=octets)
    return (chosen, k) if k in (_USUAL_K, _USUAL_ROOM) or not launcher.passes_sizes else _for_any_k(chosen, k)
