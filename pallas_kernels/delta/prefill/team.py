"""The warps that prepare a chunk together. A CTA has two such teams, which go their own ways.

With CTAs of one team, the assembler would take so many registers that a multiprocessor held only one.
"""

import types
from collections.abc import Mapping
from typing import NamedTuple

from pallas_kernels.gpu import lanes
from pallas_kernels.gpu.kernel import Cta
from pallas_kernels.gpu.launcher import Resources
from pallas_kernels.gpu.ptx import Value

WARPS = 8
_THREADS = 32 * WARPS
TEAMS = 2


def resources(words: Mapping[str, int]) -> Resources:
    """From a team's shared memory."""
    return Resources(TEAMS * _THREADS, shared={name: TEAMS * count for name, count in words.items()})


class Team(NamedTuple):
    place: Value
    """In its CTA."""
    warp: Value
    thread: Value
    shared: types.SimpleNamespace

    @classmethod
    def of(cls, cta: Cta, words: Mapping[str, int]) -> "Team":
        warp = lanes.warp_index(cta.thread)
        place = lanes.divide(warp, WARPS)
        shared = {name: getattr(cta.shared, name) + place * count for name, count in words.items()}
        return cls(place, warp & WARPS - 1, cta.thread & _THREADS - 1, types.SimpleNamespace(**shared))

    def afresh(self) -> "Team":
        """The same, in a way that the assembler cannot see, so that it keeps no address from an earlier phase."""
        thread = lanes.shuffle(self.thread, self.thread)
        return self._replace(thread=thread, warp=lanes.warp_index(thread))

    def sync(self) -> None:
        lanes.all_of(_THREADS, 1 + self.place, True)
