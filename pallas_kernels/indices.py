"""A vector of int32 or int64 indices, in a form that needs no kernel of its own for each of the two types."""

import dataclasses

import numpy as np

from pallas_kernels.gpu import lanes, memory
from pallas_kernels.gpu.buffer import Buffer, elementwise
from pallas_kernels.gpu.memory import Global
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.gpu.pytree import pytree


@pytree
class Indices:
    words: Global
    """int32 `[n, 1 or 2]`. A direct launch passes shapes and row strides as arguments, and so the type too."""

    @classmethod
    def of(cls, x: Buffer) -> "Indices":
        each = x.dtype.itemsize // 4
        words = dataclasses.replace(
            x, shape=(*x.shape, each), dtype=np.dtype(np.int32), strides=(x.strides[0] * each, 1)
        )
        return cls(elementwise(words))

    @property
    def shape(self) -> tuple[Value, ...]:
        return tuple(self.words.shape[:1])

    def integer(self, index: Value) -> Value:
        """As `Global.integer`."""
        is_wide = self.words.shape[1] > 1
        low, high = self.words.integer(index), self.words.integer(index, 1, where=is_wide)
        return memory.saturate(low, lanes.pick(is_wide, high, low >> 31))
