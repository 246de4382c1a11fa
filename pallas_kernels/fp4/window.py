"""The part of a batch that one launch covers: a tile of one rank's share of the rows."""

import dataclasses
from typing import Any

from pallas_kernels import scalars
from pallas_kernels.gpu import lanes
from pallas_kernels.gpu.memory import Global
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.gpu.pytree import pytree


def _rows(array: Global, first: Value, most: Value) -> Global:
    rows = lanes.greatest(lanes.least(array.shape[0] - first, most), 0)
    return dataclasses.replace(array, base=array.at(first), shape=(rows, *array.shape[1:]))


@pytree
class Window:
    """Inputs hold all ranks' rows, outputs one rank's, and scratch one tile's. A kernel cuts them all to the tile."""

    first: Any
    """Within the share."""
    size: Any
    rank: Any
    share: Any

    def opened(self) -> "Window":
        return dataclasses.replace(self, first=scalars.read(self.first), rank=scalars.read(self.rank))

    @property
    def offset(self) -> Value:
        return self.rank * self.share + self.first

    def of_input(self, array: Global) -> Global:
        return _rows(array, self.offset, lanes.least(self.size, self.share - self.first))

    def of_output(self, array: Global) -> Global:
        return _rows(array, self.first, self.size)
