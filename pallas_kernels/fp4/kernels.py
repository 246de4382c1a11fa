"""The kernels that quantise outside the cache: vectors into codes, and queries onto the grid.

A CTA has a consecutive part of the vectors, and 8 or 32 lanes share each (`scoring.batch`). They use no shared memory.
A few vectors are bound by the latency of dependent reads, and many by memory.
"""

from pallas_kernels.axes import vector_at
from pallas_kernels.fp4.format import PAYLOAD_BYTES
from pallas_kernels.fp4.quantiser import Quantiser, turn_onto_grid
from pallas_kernels.gpu import floats, lanes, packed
from pallas_kernels.gpu.kernel import Cta
from pallas_kernels.gpu.memory import Global
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.records import Rope
from pallas_kernels.scoring.batch import Batch, Part
from pallas_kernels.scoring.format import SCALE_BYTES
from pallas_kernels.scoring.vectors import HALF, Turn

_BF16_BYTES = 2


def quantize(cta: Cta, *, x: Global, payload: Global, scales: Global, quantiser: Quantiser, batch: Batch) -> None:
    part = Part(cta, batch)
    lanes.await_previous_kernel()

    @part.for_each
    def _(index: Value, exists: Value) -> None:
        places = payload.base.advance(index, PAYLOAD_BYTES), scales.base.advance(index, SCALE_BYTES)
        quantiser.store(part.share, part.share.load(vector_at(x, index), exists), *places, exists)


def prepare_queries(
    cta: Cta,
    *,
    q: Global,
    weights: Global,
    rope: Rope[Global],
    weight_scale: float,
    out: tuple[Global, Global],
    batch: Batch,
) -> None:
    """A vector is one head of one row."""
    part, (out_q, out_weights) = Part(cta, batch), out
    share = part.share

    def token(index: Value) -> Value:
        return lanes.divide(index, q.shape[1])

    part.prefetch(q, rope, token)
    lanes.await_previous_kernel()

    @part.for_each
    def _(index: Value, exists: Value) -> None:
        x = share.load(vector_at(q, index), exists)
        (weight,) = vector_at(weights, index, 0).base.load(weights.dtype.itemsize, where=exists, other=0)
        x = turn_onto_grid(share, x, Turn.load(share, rope, token(index), exists))
        target = vector_at(out_q, index).at(share.lane * share.run)
        for half, values in enumerate(x):
            target.store(_BF16_BYTES * share.run, values.pack(), offset=_BF16_BYTES * HALF * half, where=exists)
        (scaled,) = (floats.widen([weight], weights.dtype)[0] * weight_scale).words
        target = vector_at(out_weights, index, 0).base
        target.store(_BF16_BYTES, [packed.round_to_pair(scaled, 0)], where=exists & (share.lane == 0))
