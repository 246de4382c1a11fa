"""The consecutive rows that one launch covers, when a batch is too large to be scored at once or ranks share it.

the batch, and the inputs       |  rank 0's rows  |  rank 1's rows  |
the outputs                                       | slab | slab | s |
the scratch                                              |      |
"""

import dataclasses

from pallas_kernels import scalars
from pallas_kernels.gpu import lanes
from pallas_kernels.gpu.memory import Global
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.gpu.pytree import pytree


def _rows(array: Global, first: Value, most: Value) -> Global:
    return array.run(first, lanes.greatest(lanes.least(array.shape[0] - first, most), 0))


@dataclasses.dataclass(frozen=True)
class OpenSlab:
    """Cuts a kernel's inputs and outputs to the slab, so that their rows are numbered like those of the scratch."""

    first: Value
    size: Value
    rank: Value
    rank_rows: Value

    @property
    def offset(self) -> Value:
        """Within the batch."""
        return self.rank * self.rank_rows + self.first

    def of_input(self, array: Global) -> Global:
        return _rows(array, self.offset, lanes.least(self.size, self.rank_rows - self.first))

    def of_output(self, array: Global) -> Global:
        return _rows(array, self.first, self.size)


@pytree
class Slab:
    first: scalars.Scalar
    """Within the rank's rows."""
    size: Value
    rank: scalars.Scalar
    rank_rows: Value

    def opened(self) -> OpenSlab:
        return OpenSlab(scalars.read(self.first), self.size, scalars.read(self.rank), self.rank_rows)
