"""How the block scorers fill the GPU. Measured on an H100; no choice changes a score's bits."""

import dataclasses

from pallas_kernels.blocks import stream
from pallas_kernels.blocks.shard import DIM
from pallas_kernels.gpu.devices import Device
from pallas_kernels.gpu.launcher import Launcher

THREADS, WARPS = 128, 4
MAX_QUERIES = 64
"""Heads times rows that share one read of the keys: they fill a warp's registers, and past 40 a few may spill."""
MAX_DRAFTS = 32
"""With more rows a request, the scorer for prefill takes over."""
_SMALL_BATCH = 32
_CTAS, _MOST_TEAMS = 2, 3
"""On a multiprocessor."""


@dataclasses.dataclass(frozen=True)
class Config:
    octets: int
    """Of queries."""
    drafts: bool
    """A group has several rows."""
    stages: int
    """Chunks that a warp has in flight."""
    ctas: int
    prefetch: int = 0
    """Chunks that a warp asks L2 for while the previous kernel runs."""
    team: int = 1
    """Warps that share each block."""

    def shared_words(self, launcher: Launcher, itemsize: int) -> dict[str, int]:
        """A few plain rows wait only for memory, and gain more from an early start than from even placement."""
        words = {"keys": WARPS * self.stages * stream.stage_words(itemsize), "sums": WARPS}
        words |= {"maxima": 2 * self.team * MAX_QUERIES} if self.team > 1 else {}
        return words if self.prefetch and not self.drafts else launcher.spreading(self.ctas, words)


def choose(
    launcher: Launcher, heads: int, group_rows: int, groups: int, world: int, itemsize: int, may_share: bool
) -> Config:
    """`may_share` says that a block's chunks divide among a team, and that their order cannot change its score."""
    device, octets, is_small = launcher.device, -(-heads * group_rows // 8), groups <= _SMALL_BATCH
    drafts, stage_words = group_rows > 1, stream.stage_words(itemsize)
    if may_share and is_small and (octets, world, itemsize) == (1, 1, 2):  # Teams have been measured only there.
        # In a model the previous kernel seldom lets this one start early, and prefetching then only delays it.
        teams = min(device.resident_ctas(WARPS * (stage_words + 2 * MAX_QUERIES)), _MOST_TEAMS)
        return Config(octets, drafts, stages=1, ctas=teams * device.multiprocessors, team=WARPS)
    has_room = device.resident_ctas(WARPS * 2 * stage_words) >= _CTAS
    # A rank's blocks are few, and end more evenly with less in flight.
    stages, prefetch = (2, 1) if world == 1 and has_room else (1, 2)
    starts_early = launcher.overlaps and is_small
    return Config(octets, drafts, stages, ctas=_CTAS * device.multiprocessors, prefetch=prefetch * starts_early)


def prefill_words(octets: int, stages: int, itemsize: int) -> dict[str, int]:
    return {"queries": 8 * octets * DIM // 2, "lengths": THREADS, "keys": WARPS * stages * stream.stage_words(itemsize)}


def for_prefill(device: Device, score: str, itemsize: int) -> Config:
    """Two CTAs take turns on a multiprocessor's tensor cores. Only `wgmma` and maxima leave room for 16 octets."""
    octets = 16 if device.capability == (9, 0) and score == "max" else 8
    stages = 2 if device.resident_ctas(sum(prefill_words(octets, 2, itemsize).values())) >= _CTAS else 1
    return Config(octets, drafts=True, stages=stages, ctas=_CTAS * device.multiprocessors)
