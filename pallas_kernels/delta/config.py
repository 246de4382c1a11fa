"""How a head's state is divided among threads and CTAs. Measured on an H100; only `chunked` changes any bit.

The "load" is the number of heads, over all requests, for each multiprocessor. Under a light one a head is split along V
into several parts, so as to reach them all.
"""

import dataclasses
from typing import Literal

from pallas_kernels.gpu.devices import Device

type Kind = Literal["snapshots", "ring", "chunked", "decode"]

DIM = 128
MAX_TOKENS = 64
MOST_AT_ONCE = 16
"""Tokens that a CTA has registers to prepare. Longer chains take the kernel for trees."""
ROW_LANES = 8
"""Lanes that share a row of the state. This fixes the order of every sum along K."""

_TOKENS_PER_WARPGROUP = 8
"""As many as it has registers to prepare."""
_LIGHT, _FULL, _MOST_PREFETCHED, _HEAVY = 1 / 4, 1, 4, 8
"""Loads."""
_FEW_SNAPSHOTS = 4
_PORTABLE_CLUSTER = 8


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
    cluster: int = 1
    """1, a head's parts, or those of a group of heads."""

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
    if _FULL / 2 < load <= _FULL or tokens <= _FEW_SNAPSHOTS:
        return Config(threads=fewest, rows=2)
    return Config(threads=256, rows=2) if load <= _HEAVY else Config(threads=256, rows=4, late=True)


def _for_tree(load: float, kind: Kind) -> Config:
    """A thread also keeps the root's state."""
    if kind == "chunked":
        return Config(threads=256, rows=4, chunked=True)
    return Config(threads=256, rows=1 if load <= _FULL / 2 else 2)


def for_step(device: Device, heads: int, tokens: int, kind: Kind, *, is_tree: bool, overlaps: bool) -> Config:
    """For `heads` in all, over the requests."""
    load = heads / device.multiprocessors
    chosen = _for_tree(load, kind) if is_tree else _for_load(load, tokens, kind)
    return dataclasses.replace(chosen, prefetch=overlaps and load <= _MOST_PREFETCHED)


def clustered(device: Device, chosen: Config, heads: int, kind: Kind, *, is_tree: bool) -> Config | None:
    """`chosen` or the nearest to it whose CTAs of so many heads fit one cluster, if there is one."""
    whole = Config(threads=512, rows=2) if is_tree else Config(threads=256, rows=4, late=kind != "decode")
    widest = device.widest_cluster if heads == 1 else min(device.widest_cluster, _PORTABLE_CLUSTER)
    for option in (chosen, Config(threads=256, rows=1), Config(threads=256, rows=2), whole):
        if option.parts * heads <= widest:
            return dataclasses.replace(option, prefetch=chosen.prefetch, cluster=option.parts * heads)
    return None


def for_commit(device: Device, heads: int, kind: Kind) -> Config:
    """For `heads` in all, over the requests and layers."""
    if kind == "snapshots":
        return Config(threads=256, rows=1)
    return Config(threads=128, rows=1 if heads <= device.multiprocessors // 2 else 4)
