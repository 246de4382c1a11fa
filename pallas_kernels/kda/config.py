"""How a head's state is divided among threads and blocks. Measured on an H100; only `chunked` changes any bit."""

import dataclasses
from typing import Literal

from pallas_kernels.gpu.devices import Device

type Kind = Literal["snapshots", "ring", "chunked", "decode"]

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
    chunked: bool = False

    @property
    def parts(self) -> int:
        """Blocks for each head."""
        return DIM // (self.threads // ROW_LANES * self.rows)


def for_step(device: Device, heads: int, tokens: int, kind: Kind, overlaps: bool, parts_meet: bool) -> Config:
    """For `heads` in all, over the requests. Few are split along V, to reach every multiprocessor."""
    load = heads / device.multiprocessors
    threads = 128 if tokens <= 8 else 256  # A warpgroup has registers to prepare eight tokens.
    if kind == "chunked":  # A block has a whole head, and each warp one tile of it.
        chosen = Config(256, 4, late=True, chunked=True)
    elif load <= 1 / 4:
        chosen = Config(threads, 1)
    elif kind == "decode":
        chosen = Config(256 if load <= 1 else 128, 4)
    elif kind == "ring":
        chosen = Config(256, 2) if load <= 1 else Config(threads, 4, late=True)
    elif load <= 1 or tokens <= 4:
        chosen = Config(threads, 2)
    else:
        chosen = Config(256, 2) if load <= 8 else Config(256, 4, late=True)
    if parts_meet and chosen.parts > device.widest_cluster:
        chosen = Config(256, 4, late=kind != "decode")
    return dataclasses.replace(chosen, prefetch=overlaps and load <= 4)


def for_commit(device: Device, heads: int, kind: Kind) -> Config:
    """For `heads` in all, over the requests and layers."""
    return Config(256, 1) if kind == "snapshots" else Config(128, 1 if heads <= device.multiprocessors // 2 else 4)
