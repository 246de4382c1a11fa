"""The kernel that prepares queries, for any format. A vector is one head of one row.

A CTA has a consecutive part of the vectors, and 8 to 32 lanes share each (`scoring.batch`). It uses no shared memory.
A few vectors are bound by the latency of dependent reads, and many by memory.
"""

from pallas_kernels.axes import vector_at
from pallas_kernels.gpu import floats, lanes, packed
from pallas_kernels.gpu.kernel import Cta
from pallas_kernels.gpu.memory import Global
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.scoring.batch import Batch, Part
from pallas_kernels.scoring.format import Encoder
from pallas_kernels.scoring.vectors import AnyRope, Turn


def prepare_queries(
    cta: Cta,
    *,
    q: Global,
    weights: Global,
    rope: AnyRope[Global] | None,
    weight_scale: float,
    encoder: Encoder,
    out: tuple[Global, Global],
    batch: Batch,
) -> None:
    part, (out_q, out_weights) = Part(cta, batch), out
    share = part.share

    def token(index: Value) -> Value:
        return lanes.divide(index, q.shape[1])

    part.prefetch(q, rope, token)
    lanes.await_previous_kernel()

    @part.for_each
    def _(index: Value, exists: Value) -> None:
        x = share.load(vector_at(q, index), exists)
        weight = vector_at(weights, index, 0).base.load(weights.dtype.itemsize, where=exists, other=0)
        turn = Turn.load(share, rope, token(index), exists) if rope else None
        scale = encoder.store_query(share, x, turn, vector_at(out_q, index).base, exists)
        scaled = floats.widen(weight, weights.dtype)[0] * weight_scale
        words = (scaled * scale).words if scale else [packed.round_to_pair(scaled.words[0], 0)]
        target = vector_at(out_weights, index, 0).base
        target.store(out_weights.dtype.itemsize, words, where=exists & (share.lane == 0))
