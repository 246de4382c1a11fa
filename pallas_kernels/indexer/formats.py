"""Which format a cache has."""

from pallas_kernels.fp4.format import FP4
from pallas_kernels.fp8 import format as fp8
from pallas_kernels.gpu.buffer import Buffer
from pallas_kernels.gpu.devices import Device
from pallas_kernels.records import Fp8Cache, Keys
from pallas_kernels.scoring.format import KeyFormat
from pallas_kernels.scoring.op import Scoring


def of(cache: object) -> KeyFormat:
    """As far as checks and scratch need to know it."""
    return fp8.FP8 if isinstance(cache, Fp8Cache | Keys) else FP4


def for_scoring(call: Scoring[Buffer], device: Device) -> KeyFormat:
    return fp8.for_scoring(call.cache, call.q, device) if isinstance(call.cache, Fp8Cache | Keys) else FP4
