"""Which blocks of each row fall to one rank: those whose id is the rank modulo the world.

A rank numbers its own blocks from 0, as "columns". For rank 1 of 4:

    block     0  1  2  3  4  5  6  7  8  9
    column       0           1           2
"""

from pallas_kernels import scalars
from pallas_kernels.gpu import lanes
from pallas_kernels.gpu.memory import Global
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.gpu.pytree import pytree, static

DIM = 128
MAX_BLOCKS, MAX_BLOCK_SIZE = 16384, 1024


@pytree
class Shard[Rank: scalars.Scalar]:
    """A kernel gets one whose rank may still be in memory. Only `opened` gives one with columns."""

    lengths: Global
    capacity: Value
    rank: Rank
    world: int = static()
    block_size: int = static()

    def opened(self) -> "Shard[Value]":
        """A rank outside the world has no blocks."""
        rank = scalars.read(self.rank)
        exists = lanes.below(rank, self.world) if isinstance(self.rank, Global) else True
        rank, capacity = lanes.pick(exists, rank, 0), lanes.pick(exists, self.capacity, 0)
        return Shard(self.lengths, capacity, rank, self.world, self.block_size)

    @property
    def rows(self) -> Value:
        return self.lengths.shape[0]

    def length(self, row: Value) -> Value:
        """Visible keys; 0 for a row past the last."""
        return lanes.clamp(self.lengths.integer(row, where=row < self.rows), 0, self.capacity)

    def blocks(self, length: Value) -> Value:
        """On all ranks."""
        return lanes.divide_up(length, self.block_size)

    def columns(self: "Shard[Value]", length: Value) -> Value:
        """On this rank."""
        return lanes.divide(self.blocks(length) + (self.world - 1 - self.rank), self.world)

    def block(self: "Shard[Value]", column: Value) -> Value:
        return column * self.world + self.rank
