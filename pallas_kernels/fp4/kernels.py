"""The kernel that quantises vectors into codes outside the cache.

A CTA has a consecutive part of the vectors, and 8 or 32 lanes share each (`scoring.batch`). It uses no shared memory.
A few vectors are bound by the latency of dependent reads, and many by memory.
"""

from pallas_kernels.axes import vector_at
from pallas_kernels.fp4.format import PAYLOAD_BYTES
from pallas_kernels.fp4.quantiser import Quantiser
from pallas_kernels.gpu import lanes
from pallas_kernels.gpu.kernel import Cta
from pallas_kernels.gpu.memory import Global
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.scoring.batch import Batch, Part
from pallas_kernels.scoring.format import SCALE_BYTES


def quantize(cta: Cta, *, x: Global, payload: Global, scales: Global, quantiser: Quantiser, batch: Batch) -> None:
    part = Part(cta, batch)
    lanes.await_previous_kernel()

    @part.for_each
    def _(index: Value, exists: Value) -> None:
        places = payload.base.advance(index, PAYLOAD_BYTES), scales.base.advance(index, SCALE_BYTES)
        quantiser.store(part.share, part.share.load(vector_at(x, index), exists), *places, exists)
