"""How a head's state is divided among threads and blocks. No choice here changes a result's bits."""

import dataclasses

from pallas_kernels.gpu.devices import Device
from pallas_kernels.gpu.kernel import bucket

DIM = 128
MAX_TOKENS = 16
ROW_LANES = 8
"""Lanes that share a row of the state. This fixes the order of every sum along K."""


@dataclasses.dataclass(frozen=True)
class Config:
    threads: int
    rows: int
    """Rows of the state that each thread has a share of."""
    prefetch: bool = False
    """Ask L2 for the state while the previous kernel runs."""
    late: bool = False
    """Leave the state in L2 until the tokens are staged, which needs fewer registers."""

    @property
    def parts(self) -> int:
        """Blocks for each head."""
        return DIM // (self.threads // ROW_LANES * self.rows)


def choose(device: Device, heads: int, tokens: int, *, snapshots: bool, overlaps: bool) -> Config:
    """For `heads` in all, over requests and layers. Few are split along V, to reach every multiprocessor."""
    load = bucket(heads) / device.multiprocessors
    return Config(256, 1 if load < 1 else 4, overlaps and load < 1)


def for_commit(device: Device, heads: int, *, snapshots: bool) -> Config:
    return Config(256, 1 if bucket(heads) < device.multiprocessors else 4)
