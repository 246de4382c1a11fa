"""The kernel that stores keys in the cache: the format's encoder applies the norm and RoPE, and quantises.

A CTA has a consecutive part of the keys (`batch`), and 8 to 32 lanes share each (`vectors`). Its only shared memory is
the 24 KiB of `repeats`, unless the slots are promised to be distinct.

A few keys are bound by the latency of dependent reads, and many by memory or by the search for repeats.
"""

from pallas_kernels.gpu import lanes
from pallas_kernels.gpu.kernel import Cta
from pallas_kernels.gpu.memory import Global
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.scalars import Scalar
from pallas_kernels.scoring import repeats
from pallas_kernels.scoring.batch import Batch, Part
from pallas_kernels.scoring.format import SCALE_BYTES, Encoder
from pallas_kernels.scoring.pages import Cache
from pallas_kernels.scoring.vectors import HEAD_DIM, AnyNorm, AnyRope, Norm, Turn


def store_keys(
    cta: Cta,
    *,
    cache: Cache[Global],
    layer: Scalar | None,
    keys: Global,
    slots: Global,
    skip_slot: Value | None,
    rope: AnyRope[Global] | None,
    norm: AnyNorm[Global] | None,
    encoder: Encoder,
    distinct: bool,
    batch: Batch,
) -> None:
    part = Part(cta, batch)
    share = part.share
    slots.at(part.first + cta.thread).prefetch(where=cta.thread < part.count)
    if norm:
        norm.weight.at(cta.thread).prefetch(where=cta.thread < HEAD_DIM)
    part.prefetch(keys, rope, lambda index: index)
    if not distinct:
        repeats.prepare(cta)
    lanes.await_previous_kernel()
    pool, my_norm = cache.pool(layer), Norm.load(share, norm) if norm else None

    def slot_of(index: Value) -> Value:
        slot = slots.integer(index, where=index < batch.stop)
        wanted = lanes.below(slot, pool.slots)
        return lanes.pick(wanted if skip_slot is None else wanted & (slot != skip_slot), slot, -1)

    if not distinct:
        repeats.find(cta, part, batch.stop, slots, slot_of)

    @part.for_each
    def _(index: Value, exists: Value) -> None:
        x, slot = share.load(keys[index], exists), slot_of(index)
        x = encoder.prepare(share, x, my_norm, Turn.load(share, rope, index, exists) if rope else None)
        if not distinct:
            exists &= repeats.is_last(cta, lanes.pick(exists, index - part.first, 0))
        page, within = pool.locate(slot)
        scale = pool.scales_base(slot, page).advance(pool.scales_offset + SCALE_BYTES * within)
        encoder.store(share, x, page.advance(within, cache.format.payload_bytes), scale, exists & (slot >= 0))
