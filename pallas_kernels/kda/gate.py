"""KDA's gates."""

import dataclasses
from typing import ClassVar

from pallas_kernels.gpu import floats
from pallas_kernels.gpu.floats import Floats


@dataclasses.dataclass(frozen=True)
class KdaGate:
    """A `delta.gate.Gate`."""

    per_channel: ClassVar[bool] = True
    rounds_output: ClassVar[bool] = False

    lower_bound: float | None

    def rate(self, a_log: Floats) -> Floats:
        return floats.exp(a_log)

    def log_decay(self, logits: Floats, rate: Floats) -> Floats:
        if self.lower_bound is None:
            return floats.softplus(logits) * (rate * -1.0)
        return floats.sigmoid(logits * rate) * self.lower_bound

    def output(self, logits: Floats) -> Floats:
        return floats.sigmoid(logits)
