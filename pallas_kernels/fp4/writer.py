"""The kernels that quantise: into the cache, into arrays, and queries onto the grid. Bound by latency, then memory."""

import dataclasses
from collections.abc import Callable
from typing import Any

from pallas_kernels.fp4 import repeats, stream
from pallas_kernels.fp4.context import PAYLOAD_BYTES
from pallas_kernels.fp4.vectors import Halves, Share, vector_at
from pallas_kernels.gpu import lanes
from pallas_kernels.gpu.floats import Floats
from pallas_kernels.gpu.kernel import Block, Launcher, Size
from pallas_kernels.gpu.memory import Global
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.records import RmsNorm, Rope

THREADS = 256


@dataclasses.dataclass(frozen=True)
class Split:
    """How a launch divides its vectors."""

    lanes: int
    """For each vector: many, for latency, when there are few vectors."""
    each: int
    """Vectors for each block."""
    grid: int

    @classmethod
    def of(cls, launcher: Launcher, count: int) -> "Split":
        lanes = 32 if count <= 1024 else 8
        at_once = THREADS // lanes
        each = min(-(-count // (512 * at_once)) * at_once, repeats.MOST_KEYS)
        return cls(lanes, each, launcher.blocks(-(-count // each)))

    def operands(self, count: int) -> dict[str, Any]:
        return dict(batch=(Size(count), Size(self.each)), width=self.lanes)


class _Part:
    """A block's vectors."""

    def __init__(self, block: Block, batch: tuple[Value, Value], width: int) -> None:
        self.total, each = batch
        self.first = block.index * each
        self.count = lanes.clamp(self.total - self.first, 0, each)
        self.share, self.place = Share(width, block.thread & (width - 1)), lanes.divide(block.thread, width)

    def for_each(self, visit: Callable[[Value, Value], None]) -> None:
        """Calls `visit(vector, whether it exists)` in whole warps."""

        @lanes.for_each(0, self.count, THREADS // self.share.lanes)
        def _(start: Value) -> None:
            visit(self.first + start + self.place, start + self.place < self.count)

    def prefetch(self, array: Global, rope: Rope | None, token: Callable[[Value], Value]) -> None:
        """The position may be stale, so nothing comes of it but a hint to L2."""
        index, lane, exists = self.first + self.place, self.share.lane, self.place < self.count
        vector_at(array, index).at(64 * lane).prefetch(where=exists & (lane < 2))
        if rope:
            row = self.share.angles(rope, token(index), exists)
            row.at(32 * lane).prefetch(where=lane < 2)


def store_keys(
    block: Block,
    *,
    cache: Global,
    layer: Any,
    page_size: int,
    keys: Global,
    slots: Global,
    skip_slot: Value,
    rope: Rope | None,
    norm: RmsNorm | None,
    ties: str,
    distinct: bool,
    batch: tuple[Value, Value],
    width: int,
) -> None:
    part = _Part(block, batch, width)
    share = part.share
    slots.at(part.first + block.thread).prefetch(where=block.thread < part.count)
    if norm:
        norm.weight.at(block.thread).prefetch(where=block.thread < 128)
    part.prefetch(keys, rope, lambda index: index)
    if not distinct:
        repeats.prepare(block, THREADS)
    lanes.await_previous_kernel()
    lanes.admit_next_kernel()
    pool, weight = stream.Pool.of(cache, layer, page_size), share.load(norm.weight) if norm else []

    def slot_of(index: Value) -> Value:
        slot = slots.integer(index, where=index < part.total)
        wanted = lanes.below(slot, pool.slots)
        return lanes.pick(wanted if skip_slot is None else wanted & (slot != skip_slot), slot, -1)

    def store(index: Value, exists: Value) -> None:
        x, slot = share.load(keys[index], exists), slot_of(index)
        angles = rope and share.load_angles(share.angles(rope, index, exists))
        if norm:
            x = share.normalise(x, weight, norm)
        if angles:
            x = list(map(share.fake_quantise, share.rotate(x, angles)))
        if not distinct:
            exists &= block.shared.overwritten.load(lanes.pick(exists, index - part.first, 0))[0] == 0
        page, within = pool.pages.at(lanes.divide(slot, page_size)), slot & (page_size - 1)
        scales = page.advance(page_size * PAYLOAD_BYTES + 4 * within)
        share.store_codes(page.advance(within, PAYLOAD_BYTES), scales, x, ties, exists & (slot >= 0))

    if not distinct:
        repeats.find(block, THREADS, part.first, part.count, part.total, slot_of)
    part.for_each(store)


def quantize(
    block: Block, *, x: Global, payload: Global, scales: Global, ties: str, batch: tuple[Value, Value], width: int
) -> None:
    part = _Part(block, batch, width)
    lanes.await_previous_kernel()
    lanes.admit_next_kernel()

    def pack(index: Value, exists: Value) -> None:
        places = payload.base.advance(index, PAYLOAD_BYTES), scales.base.advance(index, 4)
        part.share.store_codes(*places, part.share.load(vector_at(x, index), exists), ties, exists)

    part.for_each(pack)


def prepare_queries(
    block: Block,
    *,
    q: Global,
    weights: Global,
    rope: Rope,
    weight_scale: float,
    out: tuple[Global, Global],
    batch: tuple[Value, Value],
    width: int,
) -> None:
    part = _Part(block, batch, width)
    share, token = part.share, lambda index: lanes.divide(index, q.shape[1])
    part.prefetch(q, rope, token)
    lanes.await_previous_kernel()
    lanes.admit_next_kernel()

    def prepare(index: Value, exists: Value) -> None:
        x: Halves = share.load(vector_at(q, index), exists)
        (weight,) = vector_at(weights, index, 0).base.load(weights.dtype.itemsize, where=exists, other=0)
        x = share.rotate(x, share.load_angles(share.angles(rope, token(index), exists)))
        target = vector_at(out[0], index).at(share.lane * share.run)
        for half, values in enumerate(x):
            target.store(2 * share.run, share.fake_quantise(values).pack(), offset=128 * half, where=exists)
        (scaled,) = (Floats([weight << 32 - 8 * weights.dtype.itemsize]) * weight_scale).words
        vector_at(out[1], index, 0).base.store(2, [lanes.round_to_pair(scaled, 0)], where=exists & (share.lane == 0))

    part.for_each(prepare)
