"""What the kernels need to know of a model's gates. `kda` and `gdn` have one each.

A gate is part of its kernels' identity, so it must be hashable and have a stable `repr`, as a frozen dataclass has.
"""

from typing import ClassVar, Protocol

from pallas_kernels.gpu.floats import Floats


class Gate(Protocol):
    per_channel: ClassVar[bool]
    """A token has a logit, and so a decay, for each of a head's 128 channels. Otherwise it has one for the head."""
    rounds_output: ClassVar[bool]
    """The output is rounded to 16 bits before its norm."""

    def rate(self, a_log: Floats) -> Floats:
        """What `log_decay` needs of the head's parameter. It is computed once for all tokens."""

    def log_decay(self, logits: Floats, rate: Floats) -> Floats:
        """At most 0. The logits have their bias."""

    def output(self, logits: Floats) -> Floats:
        """The factor by which the normalised output is multiplied."""
