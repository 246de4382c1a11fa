"""The kernels that quantise: into the cache, into arrays, and queries onto the grid. Bound by latency, then memory."""

from collections.abc import Callable
from typing import Any

from pallas_kernels.fp4 import repeats, stream
from pallas_kernels.fp4.context import PAYLOAD_BYTES
from pallas_kernels.fp4.vectors import Halves, Share, vector_at
from pallas_kernels.gpu import floats, lanes, packed
from pallas_kernels.gpu.kernel import Block, Launcher, Size
from pallas_kernels.gpu.memory import Global
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.records import RmsNorm, Rope

THREADS = 256
_MOST_BLOCKS = 512


def launch(launcher: Launcher, body: Any, first: int, stop: int, operands: dict[str, Any], **options: Any) -> None:
    """For a run of the vectors. Many lanes share each, for latency, when there are few."""
    if count := stop - first:
        width = 32 if count <= 1024 else 8
        at_once = THREADS // width
        each = min(-(-count // (_MOST_BLOCKS * at_once)) * at_once, repeats.MOST_KEYS)
        operands = operands | dict(batch=(Size(first), Size(stop), Size(each)), width=width)
        launcher.launch(body, operands, grid=-(-count // each), threads=THREADS, **options)


def searchable(count: int) -> list[tuple[int, int]]:
    """Runs of keys, for a launch each. Every block looks for repeats among all later keys, so blocks must be few."""
    most = _MOST_BLOCKS * repeats.MOST_KEYS
    return [(i * most, min((i + 1) * most, count)) for i in range(-(-count // most))]


class _Part:
    """A block's vectors."""

    def __init__(self, block: Block, batch: tuple[Value, ...], width: int) -> None:
        start, self.total, each = batch
        self.first = start + block.index * each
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
            row.at((32 if len(row.shape) == 1 else 16) * lane).prefetch(where=lane < 2)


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
    batch: tuple[Value, ...],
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
            exists &= repeats.is_last(block, lanes.pick(exists, index - part.first, 0))
        page, within = pool.locate(slot)
        scales = page.advance(page_size * PAYLOAD_BYTES + 4 * within)
        share.store_codes(page.advance(within, PAYLOAD_BYTES), scales, x, ties, exists & (slot >= 0))

    if not distinct:
        repeats.find(block, THREADS, part.first, part.count, part.total, slots, slot_of)
    part.for_each(store)


def quantize(
    block: Block, *, x: Global, payload: Global, scales: Global, ties: str, batch: tuple[Value, ...], width: int
) -> None:
    part = _Part(block, batch, width)
    lanes.await_previous_kernel()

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
    batch: tuple[Value, ...],
    width: int,
) -> None:
    part = _Part(block, batch, width)
    share, token = part.share, lambda index: lanes.divide(index, q.shape[1])
    part.prefetch(q, rope, token)
    lanes.await_previous_kernel()

    def prepare(index: Value, exists: Value) -> None:
        x: Halves = share.load(vector_at(q, index), exists)
        (weight,) = vector_at(weights, index, 0).base.load(weights.dtype.itemsize, where=exists, other=0)
        x = share.rotate(x, share.load_angles(share.angles(rope, token(index), exists)))
        target = vector_at(out[0], index).at(share.lane * share.run)
        for half, values in enumerate(x):
            target.store(2 * share.run, share.fake_quantise(values).pack(), offset=128 * half, where=exists)
        (scaled,) = (floats.widen([weight], weights.dtype)[0] * weight_scale).words
        vector_at(out[1], index, 0).base.store(2, [packed.round_to_pair(scaled, 0)], where=exists & (share.lane == 0))

    part.for_each(prepare)
