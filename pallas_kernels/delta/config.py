"""How a head's state is divided among threads and CTAs. Measured on an H100; only `chunked` changes any bit.

The "load" is the number of heads, over all requests, for each multiprocessor. Under a light one a head is split along V
into several parts, so as to reach them all.
"""

import dataclasses
from typing import Literal

from pallas_kernels.gpu.devices import Device

type Kind = Literal["snapshots", "ring", "chunked", "decode"]

DIM = 128
MAX_TOKENS = 16
ROW_LANES = 8
"""Lanes that share a row of the state. This fixes the order of every sum along K."""

_TOKENS_PER_WARPGROUP = 8
"""As many as it has registers to prepare."""
_LIGHT, _FULL, _MOST_PREFETCHED, _HEAVY = 1 / 4, 1, 4, 8
"""Loads."""
_FEW_SNAPSHOTS = 4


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
        """CTAs for each head."""
        return DIM // (self.threads // ROW_LANES * self.rows)


def _for_load(load: float, tokens: int, kind: Kind) -> Config:
    fewest = 128 if tokens <= _TOKENS_PER_WARPGROUP else 256
    if kind == "chunked":  # A CTA has a whole head, and each warp one tile of it.
        return Config(threads=256, rows=4, late=True, chunked=True)
    if load <= _LIGHT:
        return Config(threads=fewest, rows=1)
    if kind == "decode":
        return Config(threads=256 if load <= _FULL else 128, rows=4)
    if kind == "ring":
        return Config(threads=256, rows=2) if load <= _FULL else Config(threads=fewest, rows=4, late=True)
    if load <= _FULL or tokens <= _FEW_SNAPSHOTS:
        return Config(threads=fewest, rows=2)
    return Config(threads=256, rows=2) if load <= _HEAVY else Config(threads=256, rows=4, late=True)


def for_step(device: Device, heads: int, tokens: int, kind: Kind, overlaps: bool, parts_meet: bool) -> Config:
    """For `heads` in all, over the requests."""
    load = heads / device.multiprocessors
    chosen = _for_load(load, tokens, kind)
    if parts_meet and chosen.parts > device.widest_cluster:  # Then one CTA must have the whole head.
        chosen = Config(threads=256, rows=4, late=kind != "decode")
    return dataclasses.replace(chosen, prefetch=overlaps and load <= _MOST_PREFETCHED)


def for_commit(device: Device, heads: int, kind: Kind) -> Config:
    """For `heads` in all, over the requests and layers."""
    if kind == "snapshots":
        return Config(threads=256, rows=1)
    return Config(threads=128, rows=1 if heads <= device.multiprocessors // 2 else 4)
