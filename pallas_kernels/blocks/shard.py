"""Which blocks of each row fall to one rank: those whose id is the rank modulo the world."""

import dataclasses
from typing import Any

from pallas_kernels import scalars
from pallas_kernels.gpu import lanes
from pallas_kernels.gpu.memory import Global
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.gpu.pytree import pytree, static

DIM = 128
MAX_BLOCKS = 16384


@pytree
class Shard:
    """Holds `Buffer`s and `Size`s on the host; `opened` gives the form whose methods a kernel calls."""

    lengths: Any
    capacity: Any
    rank: Any
    world: int = static()
    block_size: int = static()

    def opened(self) -> "Shard":
        """A rank outside the world has no blocks."""
        rank = scalars.read(self.rank)
        exists = lanes.below(rank, self.world) if isinstance(self.rank, Global) else True
        return dataclasses.replace(
            self, rank=lanes.pick(exists, rank, 0), capacity=lanes.pick(exists, self.capacity, 0)
        )

    @property
    def rows(self) -> Value:
        return self.lengths.shape[0]

    def length(self, row: Value) -> Value:
        """Visible keys; 0 for a row past the last."""
        return lanes.clamp(self.lengths.integer(row, where=row < self.rows), 0, self.capacity)

    def blocks(self, length: Value) -> Value:
        """On all ranks."""
        return lanes.divide_up(length, self.block_size)

    def columns(self, length: Value) -> Value:
        """On this rank."""
        return lanes.divide(self.blocks(length) + (self.world - 1 - self.rank), self.world)

    def block(self, column: Value) -> Value:
        return column * self.world + self.rank
