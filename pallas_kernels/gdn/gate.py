"""A gated delta net's gates."""

import dataclasses
from typing import ClassVar

from pallas_kernels.gpu import floats
from pallas_kernels.gpu.floats import Floats


@dataclasses.dataclass(frozen=True)
class GdnGate:
    """A `delta.gate.Gate`."""

    per_channel: ClassVar[bool] = False
    rounds_output: ClassVar[bool] = True

    def rate(self, a_log: Floats) -> Floats:
        return floats.exp(a_log)

    def log_decay(self, logits: Floats, rate: Floats) -> Floats:
        return floats.softplus(logits) * (rate * -1.0)

    def output(self, logits: Floats) -> Floats:
        return logits * floats.sigmoid(logits)
