"""Ordered compaction within a block."""

from collections.abc import Callable

from jax import lax

from pallas_kernels.gpu import lanes
from pallas_kernels.gpu.memory import Shared
from pallas_kernels.gpu.ptx import Value


def block_scan(thread: Value, threads: int, sums: Shared, x: Value) -> tuple[Value, Value]:
    """The sum of `x` over the lower threads, and over all. Holds a block barrier; `sums` has a word per warp."""
    lane, warp, warps = thread & 31, thread >> 5, threads // 32
    scan = lanes.warp_scan(x)
    sums.store(warp, scan, where=lane == 31)
    lanes.sync_block()
    (each,) = sums.load(lane & (warps - 1))
    before, total = (lanes.warp_reduce("add", lanes.pick(lane < limit, each, 0)) for limit in (warp, warps))
    return before + scan - x, total


def for_each_bit(mask: Value, end: Value, visit: Callable[[Value, Value], None]) -> None:
    """Calls `visit(bit, place)` for each set bit, with places that ascend with the bits and stop before `end`."""

    def step(state: tuple[Value, Value]) -> tuple[Value, Value]:
        bit, place = lanes.highest_bit(state[0]), state[1] - 1
        visit(bit, place)
        return state[0] ^ (1 << bit), place

    lax.while_loop(lambda state: state[0] != 0, step, (mask, end))
