"""The kernel that reduces rows to the best key of each group. Bound by memory: it reads each score once."""

import numpy as np

from pallas_kernels.gpu import lanes
from pallas_kernels.gpu.devices import Device
from pallas_kernels.gpu.kernel import Block, Buffer, Launcher, bucket
from pallas_kernels.gpu.memory import Global
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.topk.keys import Row, key_dtype

THREADS = 256
_OCTETS = 4


def allocate(launcher: Launcher, rows: int, longest: int, group: int, scores_dtype: np.dtype) -> Buffer:
    return launcher.empty((rows, -(-longest // (8 * group)) * 8), key_dtype(scores_dtype))


def parts(device: Device, rows: int, longest: int) -> int:
    """Blocks for each row: several waves in all, so that uneven rows even out."""
    wanted = bucket(16 * device.multiprocessors) // bucket(rows)
    return max(min(wanted, bucket(longest) // (THREADS * _OCTETS * 8)), 1)


def reduce(block: Block, scores: Row, maxima: Global, group: int, part: Value, parts: int) -> None:
    """Writes this block's share of one row's maxima."""
    span, lane = group // 8, block.thread & 31
    warp_start = (part * THREADS + (block.thread & -32)) * _OCTETS

    @lanes.for_each(warp_start, lanes.divide_up(scores.end, 8), parts * THREADS * _OCTETS)
    def _(start: Value) -> None:
        octets = [start + lane + 32 * i for i in range(_OCTETS)]
        for octet, best in zip(octets, scores.best(octets), strict=True):
            for step in range(span.bit_length() - 1):
                best = lanes.greatest(best, lanes.shuffle_xor(best, 1 << step))
            size = maxima.dtype.itemsize
            where = (lane & (span - 1) == 0) & (octet * 8 < scores.end)
            maxima.at(lanes.divide(octet, span)).store(size, [best >> 32 - 8 * size], where=where)


def row(maxima: Global, index: Value, scores: Row, group: int) -> Row:
    return Row.window(maxima, index, 0, lanes.divide_up(scores.end, group))
