"""What the host knows of a kernel's operands: arrays, and the numbers that it passes at run time."""

import dataclasses
import functools
import math
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax.typing import DTypeLike

# A kernel receives a `Global` for each `Buffer` that it is launched with, and a number for each `Size`. Telling the
# type checker that they are such lets it check a launch against the kernel's signature, inside records too.
if TYPE_CHECKING:
    from builtins import int as _ArrivesAsNumber

    from pallas_kernels.gpu.memory import Global as _ArrivesAsGlobal
else:
    _ArrivesAsGlobal = _ArrivesAsNumber = object


@dataclasses.dataclass(eq=False)
class Buffer(_ArrivesAsGlobal):
    """An array in device memory, whoever owns it. Strides count elements."""

    shape: tuple[int, ...]
    dtype: np.dtype
    strides: tuple[int, ...]
    misalignment: int = 0
    """The address modulo 16."""
    handle: Any = None
    """The launcher's own reference to the memory."""
    any_stride: bool = False
    """For a vector of indices: the stride is passed even if it is 1, which costs a little and saves a second kernel."""

    @classmethod
    def dense(cls, shape: Sequence[int], dtype: DTypeLike, handle: object = None) -> "Buffer":
        strides = tuple(math.prod(shape[i + 1 :]) for i in range(len(shape)))
        return cls(tuple(shape), np.dtype(dtype), strides, handle=handle)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def alignment(self) -> int:
        """Every run of the last axis starts on a multiple of this many bytes: a power of two, up to 16."""
        return next(size for size in (16, 8, 4, 2, 1) if self._offset_bits % size == 0)

    @property
    def aligned(self) -> bool:
        return self.unit_stride and self._offset_bits % 16 == 0

    @property
    def _offset_bits(self) -> int:
        """Has a low bit set if the address of any run has."""
        steps = [stride for size, stride in zip(self.shape[:-1], self.strides, strict=False) if size > 1]
        return functools.reduce(operator.or_, (step * self.dtype.itemsize for step in steps), self.misalignment)

    @property
    def unit_stride(self) -> bool:
        return not self.shape or self.shape[-1] == 1 or 0 in self.shape or self.strides[-1] == 1

    @property
    def span(self) -> int:
        """Bytes from the first element to the end of the last."""
        return span(self.shape, self.strides) * self.dtype.itemsize if all(self.shape) else 0


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """Elements from an array's first to its last, both included."""
    return sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)) + 1


@dataclasses.dataclass(frozen=True)
class Size(_ArrivesAsNumber):
    """A non-negative int32 that a kernel need not be recompiled for."""

    value: int


def bucket(n: int) -> int:
    """The next power of two: what a count is rounded to before it may shape a kernel."""
    return 1 << max(n - 1, 0).bit_length()


def elementwise[T](arrays: T) -> T:
    """For arrays that a kernel reads an element at a time, whose alignment must not call for another kernel."""
    return jax.tree.map(lambda x: dataclasses.replace(x, misalignment=4) if isinstance(x, Buffer) else x, arrays)
