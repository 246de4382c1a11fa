"""The queries of a group of rows, numbered by row and then by head, as the tensor cores' right operand."""

from collections.abc import Iterable

import numpy as np

from pallas_kernels.blocks.shard import DIM
from pallas_kernels.gpu import lanes
from pallas_kernels.gpu.memory import Global
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.gpu.pytree import pytree, static
from pallas_kernels.groups import Group


def of_head(array: Global, head: Value, local_heads: int) -> Global:
    """Indexes `[heads, rows, n]`, or `[sources, local heads, rows, n]`."""
    if len(array.shape) == 3:
        return array[head]
    source = lanes.divide(head, local_heads)
    return array[source][head - source * local_heads]


@pytree
class Queries:
    array: Global
    """`[rows, heads, 128]`, or `[sources, rows, local heads, 128]`, of which every `replicas`-th source is read."""
    heads: int = static()
    local_heads: int = static()
    replicas: int = static()

    @property
    def operand_dtype(self) -> np.dtype:
        return self.array.dtype if self.array.dtype.itemsize == 2 else np.dtype(np.float16)

    def split(self, query: Value) -> tuple[Value, Value]:
        """The row and the head."""
        row = lanes.divide(query, self.heads)
        return row, query - row * self.heads

    def of_head(self, array: Global, head: Value) -> Global:
        return of_head(array, head, self.local_heads)

    def fetch(self, group: Group, lane: Value, octets: Iterable[Value], key_dtype: np.dtype) -> list[list[Value]]:
        """For each octet of queries, the words of this quad's one that match those of `KeyStream.read`."""
        array = self.array if len(self.array.shape) == 4 else self.array.with_axis(0)
        run, size = 16 // key_dtype.itemsize, array.dtype.itemsize
        offsets = [first * size + i for first in range(0, DIM, 4 * run) for i in range(0, run * size, 16)]
        fetched = []
        for octet in octets:
            row, head = self.split(8 * octet + (lane >> 2))
            source = lanes.divide(head, self.local_heads)
            place = source * self.replicas, group.first + row, head - source * self.local_heads, (lane & 3) * run
            pointer, exists = array.at(*place), row < group.count
            fetched.append([word for i in offsets for word in pointer.load(16, offset=i, where=exists, other=0)])
        return fetched
