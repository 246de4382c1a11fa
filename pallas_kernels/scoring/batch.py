"""How a kernel that works on vectors one by one divides them: each CTA has a consecutive part of the batch."""

from collections.abc import Callable

from pallas_kernels.axes import vector_at
from pallas_kernels.gpu import lanes
from pallas_kernels.gpu.buffer import Size
from pallas_kernels.gpu.kernel import Cta
from pallas_kernels.gpu.memory import Global
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.gpu.pytree import pytree, static
from pallas_kernels.scoring.vectors import HALF, AnyRope, Share, angles_of

THREADS = 256
MOST_CTAS, MOST_EACH = 512, 1024
"""CTAs take more vectors each rather than exceed the first, but never more than the second."""
_FEW_VECTORS = 1024
"""Up to here latency matters most, so as many lanes as may share each."""


@pytree
class Batch:
    first: Value
    stop: Value
    each: Value
    """For a CTA."""
    lanes: int = static()
    """For a vector."""


def divide(first: int, stop: int, most_lanes: int = 32) -> tuple[Batch, int]:
    """The vectors from `first` to `stop`, of which there must be some, and the grid for them."""
    count = stop - first
    together = most_lanes if count <= _FEW_VECTORS else 8
    at_once = THREADS // together
    each = min(-(-count // (MOST_CTAS * at_once)) * at_once, MOST_EACH)
    return Batch(Size(first), Size(stop), Size(each), together), -(-count // each)


class Part:
    """A CTA's vectors."""

    def __init__(self, cta: Cta, batch: Batch) -> None:
        self.first = batch.first + cta.index * batch.each
        self.count = lanes.clamp(batch.stop - self.first, 0, batch.each)
        self.share = Share(batch.lanes, cta.thread & (batch.lanes - 1))
        self.place = lanes.divide(cta.thread, batch.lanes)

    def for_each(self, visit: Callable[[Value, Value], None]) -> None:
        """A decorator, which calls `visit(vector, whether it exists)` in whole warps."""

        @lanes.for_each(0, self.count, THREADS // self.share.lanes)
        def _(start: Value) -> None:
            visit(self.first + start + self.place, start + self.place < self.count)

    def prefetch(self, array: Global, rope: AnyRope[Global] | None, token: Callable[[Value], Value]) -> None:
        """Both halves of the first vectors, and of their angles. A position may be stale, so these are only hints."""
        index, lane, exists = self.first + self.place, self.share.lane, self.place < self.count
        vector_at(array, index).at(HALF * lane).prefetch(where=exists & (lane < 2))
        if rope:
            row = angles_of(rope, token(index), exists)
            row.at((32 if len(row.shape) == 1 else 16) * lane).prefetch(where=lane < 2)
