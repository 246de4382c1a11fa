"""Reduces rows to the best key of each group. Bound by memory: it reads each score once."""

from collections.abc import Callable

import numpy as np

from pallas_kernels.gpu import lanes
from pallas_kernels.gpu.devices import Device
from pallas_kernels.gpu.kernel import Block, Buffer, Launcher, bucket
from pallas_kernels.gpu.memory import Global
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.topk.keys import ABSENT, Octet, Row, key_dtype
from pallas_kernels.topk.team import Loader

THREADS = 256
_OCTETS = 4


def allocate(launcher: Launcher, rows: int, longest: int, group: int, scores_dtype: np.dtype) -> Buffer:
    return launcher.empty((rows, -(-longest // (8 * group)) * 8), key_dtype(scores_dtype))


def parts(device: Device, rows: int, longest: int) -> int:
    """Blocks for each row: several waves in all, so that uneven rows even out."""
    wanted = bucket(16 * device.multiprocessors) // bucket(rows)
    return max(min(wanted, bucket(longest) // (THREADS * _OCTETS * 8)), 1)


def _for_each_group(
    scores: Row, group: int, start: Value, stop: Value, step: Value, visit: Callable[[Value, Value, Value], None]
) -> None:
    """Calls `visit(group, its best key, whether this lane is to act)` for a warp's runs of octets."""
    span, lane = group // 8, lanes.thread_index() & 31

    @lanes.for_each(start, stop, step)
    def _(first: Value) -> None:
        octets = [first + lane + 32 * i for i in range(_OCTETS)]
        for octet, best in zip(octets, scores.best(octets), strict=True):
            for distance in range(span.bit_length() - 1):
                best = lanes.greatest(best, lanes.shuffle_xor(best, 1 << distance))
            visit(lanes.divide(octet, span), best, (lane & (span - 1) == 0) & (octet < stop))


def reduce(block: Block, scores: Row, maxima: Global, group: int, part: Value, parts: int) -> None:
    """Writes this block's share of one row's maxima."""
    size, start = maxima.dtype.itemsize, (part * THREADS + (block.thread & -32)) * _OCTETS

    def write(index: Value, best: Value, where: Value) -> None:
        maxima.at(index).store(size, [best >> 32 - 8 * size], where=where)

    _for_each_group(scores, group, start, lanes.divide_up(scores.end, 8), parts * THREADS * _OCTETS, write)


def reduce_locally(block: Block, threads: int, scores: Row, group: int, first: Value, count: Value) -> Loader:
    """Reduces `count` octets of groups from `first` on into the block's shared memory, and returns their loader."""
    memory = block.shared.maxima

    def write(index: Value, best: Value, where: Value) -> None:
        memory.store(index - 8 * first, best, where=where)

    start = first * group + (block.thread & -32) * _OCTETS
    _for_each_group(scores, group, start, (first + count) * group, threads * _OCTETS, write)
    lanes.sync_block()

    def load(octet: Value, wanted: Value) -> Octet:
        index = lanes.pick(wanted, 8 * octet, 0)
        return [lanes.pick(wanted, key, ABSENT) for i in (0, 4) for key in memory.load(index + i, 4)]

    return lambda octets, wanted: list(map(load, octets, wanted))


def row(maxima: Global, index: Value, scores: Row, group: int) -> Row:
    return Row.window(maxima, index, 0, lanes.divide_up(scores.end, group))
