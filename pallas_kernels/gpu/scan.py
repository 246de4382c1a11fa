"""Ordered compaction within a CTA."""

from collections.abc import Callable
from typing import NamedTuple

from jax import lax

from pallas_kernels.gpu import lanes
from pallas_kernels.gpu.memory import Shared
from pallas_kernels.gpu.ptx import Value


def cta_scan(thread: Value, threads: int, sums: Shared, x: Value) -> tuple[Value, Value]:
    """The sum of `x` over the lower threads, and over all. Holds a barrier of the CTA; `sums` has a word per warp."""
    lane, warp, warps = thread & 31, thread >> 5, threads // 32
    scan = lanes.warp_scan(x)
    sums.store(warp, scan, where=lane == 31)
    lanes.sync_cta()  # Every warp's sum is there.
    (each,) = sums.load(lane & (warps - 1))
    before, total = (lanes.warp_reduce("add", lanes.pick(lane < limit, each, 0)) for limit in (warp, warps))
    return before + scan - x, total


class _Remaining(NamedTuple):
    mask: Value
    end: Value


def for_each_bit(mask: Value, end: Value, visit: Callable[[Value, Value], None]) -> None:
    """Calls `visit(bit, place)` for each set bit, with places that ascend with the bits and stop before `end`."""

    def take_highest(remaining: _Remaining) -> _Remaining:
        bit, place = lanes.highest_bit(remaining.mask), remaining.end - 1
        visit(bit, place)
        return _Remaining(remaining.mask ^ (1 << bit), place)

    lax.while_loop(lambda remaining: remaining.mask != 0, take_highest, _Remaining(mask, end))
