"""The shape for which a selection kernel is built: the call's own, or a coarser one that many calls share.

Prefill's shapes cannot be foreseen, so a server cannot compile a kernel for each. Coarse row counts are one of three,
and more rows take several launches. Coarse widths are powers of four. The results are the same either way.
"""

import dataclasses
from collections.abc import Callable

from jax.experimental import pallas as pl

from pallas_kernels.gpu.kernel import Launcher, Size
from pallas_kernels.gpu.ptx import Value

COARSE_ROWS = 8, 64, 4096
COARSE_WIDTHS = tuple(4**n for n in range(5, 12))

type Tile = tuple[Value, Value] | None
"""A launch's first row, and the end of all rows. None if there is just one launch."""


def widths_up_to(most: int) -> list[int]:
    """A width for each coarse kernel that rows of up to `most` scores can need, whether they are aligned or not."""
    return [*(width // 2 for width in COARSE_WIDTHS if width // 2 < most), most]


@dataclasses.dataclass(frozen=True)
class Tiling:
    rows: int
    longest: int
    """These two choose the kernel."""
    grid: int
    """Rows in a launch."""
    tiles: tuple[Tile, ...]

    @classmethod
    def of(cls, launcher: Launcher, rows: int, output_rows: int, longest: int, *, coarse: bool = False) -> "Tiling":
        """Under JAX every shape compiles anyway, so none is made coarser."""
        if not (coarse and launcher.passes_sizes):
            return cls(rows, longest, launcher.blocks(output_rows), (None,))
        grid = next((x for x in COARSE_ROWS if x >= output_rows), COARSE_ROWS[-1])
        tiles = tuple((Size(first), Size(output_rows)) for first in range(0, output_rows, grid))
        return cls(grid, next(x for x in COARSE_WIDTHS if x >= longest), grid, tiles)


def for_row(tile: Tile, index: Value, work: Callable[[Value], None]) -> None:
    """In a kernel: calls `work(row)` for a launch's row `index`, unless that lies past the end of its tile."""
    if tile is None:
        work(index)
    else:
        pl.when(tile[0] + index < tile[1])(lambda: work(tile[0] + index))
