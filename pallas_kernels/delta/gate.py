"""What the kernels need to know of a model's gates. `kda` has one.

A token has a logit for each of a head's 128 channels, from which the gate makes that channel's decay. A gate is part of
its kernels' identity, so it must be hashable and have a stable `repr`, as a frozen dataclass has.
"""

from typing import Protocol

from pallas_kernels.gpu.floats import Floats


class Gate(Protocol):
    def rate(self, a_log: Floats) -> Floats:
        """What `log_decay` needs of the head's parameter. It is computed once for all tokens."""

    def log_decay(self, logits: Floats, rate: Floats) -> Floats:
        """At most 0. The logits have their bias."""

    def output(self, logits: Floats) -> Floats:
        """The factor by which the normalised output is multiplied."""
