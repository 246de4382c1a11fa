"""Reduces rows to the best ordinal of each segment. Bound by memory: it reads each score once.

A lane reduces an octet, and the lanes of a segment then meet by shuffles.
"""

import itertools
from collections.abc import Callable

import numpy as np

from pallas_kernels.gpu import lanes
from pallas_kernels.gpu.buffer import Buffer
from pallas_kernels.gpu.devices import Device
from pallas_kernels.gpu.kernel import Cta
from pallas_kernels.gpu.launcher import Launcher
from pallas_kernels.gpu.memory import Global
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.topk.ordinals import ABSENT, Octet, Row, ordinal_dtype
from pallas_kernels.topk.team import Loader

THREADS = 256
_OCTETS = 4
"""That a thread has in flight."""
CHUNK = THREADS * _OCTETS * 8
"""Scores that a CTA of `segment_maxima` takes at once."""
_CTAS_PER_MULTIPROCESSOR = 3
"""As many as its registers hold."""

type _Visit = Callable[[Value, Value, Value], None]
"""`visit(segment, its best ordinal, whether this lane is to act)`."""


def allocate(launcher: Launcher, rows: int, longest: int, segment: int, scores_dtype: np.dtype) -> Buffer:
    return launcher.empty((rows, -(-longest // (8 * segment)) * 8), ordinal_dtype(scores_dtype))


def ctas(device: Device) -> int:
    return _CTAS_PER_MULTIPROCESSOR * device.multiprocessors


def _for_each_segment(scores: Row, segment: int, start: Value, stop: Value, step: Value, visit: _Visit) -> None:
    """Over a warp's runs of octets."""
    together, lane = segment // 8, lanes.thread_index() & 31
    each = -(-together // 32)  # Of a segment's octets, for a lane.

    @lanes.for_each(start, stop, step)
    def _(first: Value) -> None:
        octets = [first + lane + 32 * i for i in range(_OCTETS)]
        for octet, bests in zip(octets[::each], itertools.batched(scores.best(octets), each), strict=True):
            best = lanes.across(lanes.among(together // each), lanes.greatest, lanes.largest(bests))
            visit(lanes.divide(octet, together), best, (lane & (together - 1) == 0) & (octet < stop))


def reduce(cta: Cta, scores: Row, maxima: Global, segment: int, first: Value, stop: Value) -> None:
    """Writes the maxima of some chunks of one row. A 16-bit one is the high half of its ordinal."""
    size, start = maxima.dtype.itemsize, (first * THREADS + (cta.thread & -32)) * _OCTETS
    end = lanes.least(stop * (CHUNK // 8), lanes.divide_up(scores.end, 8))

    def write(index: Value, best: Value, where: Value) -> None:
        maxima.at(index).store(size, [best >> 32 - 8 * size], where=where)

    _for_each_segment(scores, segment, start, end, THREADS * _OCTETS, write)


def reduce_locally(cta: Cta, threads: int, scores: Row, segment: int, first: Value, count: Value) -> Loader:
    """Reduces `count` octets of segments from `first` on into the CTA's shared memory, and returns their loader."""
    memory = cta.shared.maxima

    def write(index: Value, best: Value, where: Value) -> None:
        memory.store(index - 8 * first, best, where=where)

    start = first * segment + (cta.thread & -32) * _OCTETS
    _for_each_segment(scores, segment, start, (first + count) * segment, threads * _OCTETS, write)
    lanes.sync_cta()  # The maxima are complete.

    def load(octet: Value, wanted: Value) -> Octet:
        index = lanes.pick(wanted, 8 * octet, 0)
        return [lanes.pick(wanted, x, ABSENT) for i in (0, 4) for x in memory.load(index + i, 4)]

    return lambda octets, wanted: list(map(load, octets, wanted))


def row(maxima: Global, index: Value, scores: Row, segment: int) -> Row:
    return Row.of(maxima, index, 0, lanes.divide_up(scores.end, segment))
