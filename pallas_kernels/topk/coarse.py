"""The shape for which a selection kernel is built: the call's own, or a coarser one that many calls share.

Prefill's shapes cannot be foreseen, so a server cannot compile a kernel for each. Coarse row counts are one of three,
and coarse widths are powers of four. The results are the same either way.
"""

from typing import NamedTuple

from pallas_kernels.gpu.buffer import bucket
from pallas_kernels.gpu.launcher import Launcher

COARSE_ROWS = 8, 64, 4096
COARSE_WIDTHS = tuple(4**n for n in range(5, 12))
_LEAST_ROOM = 128


class Shape(NamedTuple):
    rows: int
    longest: int


def widths_up_to(most: int) -> list[int]:
    """A width for each coarse kernel that rows of up to `most` scores can need, whether they are aligned or not."""
    return [*(width // 2 for width in COARSE_WIDTHS if width // 2 < most), most]


def shape(launcher: Launcher, rows: int, longest: int, *, coarse: bool) -> Shape:
    """Under JAX every shape compiles anyway, so none is made coarser."""
    if not (coarse and launcher.passes_sizes):
        return Shape(rows, longest)
    rows = next((x for x in COARSE_ROWS if x >= rows), COARSE_ROWS[-1])
    return Shape(rows, next((x for x in COARSE_WIDTHS if x >= longest), longest))


def most_k(launcher: Launcher, k: int) -> int:
    """The largest `k` that the kernel is to have room for. A direct launch passes `k` itself as an argument."""
    return bucket(max(k, _LEAST_ROOM)) if launcher.passes_sizes else k
