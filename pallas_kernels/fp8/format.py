"""Keys that are stored as floats, and so need no unpacking."""

import dataclasses

import jax.numpy as jnp
import numpy as np

from pallas_kernels.gpu.buffer import Buffer
from pallas_kernels.gpu.devices import Device
from pallas_kernels.gpu.memory import Shared
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.gpu.tensor_core import E4M3
from pallas_kernels.records import Fp8Cache, Keys
from pallas_kernels.scoring.plain_queries import RUN
from pallas_kernels.scoring.vectors import HEAD_DIM

_BF16, _F16 = np.dtype(jnp.bfloat16), np.dtype(np.float16)


@dataclasses.dataclass(frozen=True)
class Plain:
    """A `scoring.format.PlainFormat`."""

    dtype: np.dtype
    operand: np.dtype = _BF16

    @property
    def payload_bytes(self) -> int:
        return HEAD_DIM * self.dtype.itemsize

    @property
    def run_bytes(self) -> int:
        return RUN * self.dtype.itemsize

    def read_scale(self, scales: Shared, key: int, quarter: Value) -> Value:
        return scales.load(key)[0]


FP8 = Plain(E4M3)
"""For checks and for the writer, which multiply nothing."""


def for_scoring(cache: Fp8Cache[Buffer] | Keys[Buffer], q: Buffer, device: Device) -> Plain:
    """Only Hopper multiplies FP8 as it is. Elsewhere it becomes float16, which is quicker to reach than BF16."""
    dtype = cache.values.dtype if isinstance(cache, Keys) else E4M3
    if not dtype == q.dtype == E4M3:
        return Plain(dtype)
    return Plain(dtype, E4M3 if device.capability == (9, 0) else _F16)
