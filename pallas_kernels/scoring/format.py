"""What the scorers and the writer need to know of a format of key. `fp4` has one.

A key has 128 elements, which a format stores as a payload and four bytes of scale. A page holds P keys:

    | payload 0 | payload 1 | ... | payload P - 1 | scale 0 | scale 1 | ... | scale P - 1 |

A format is part of its kernels' identity, so it must be hashable and have a stable `repr`, as a frozen dataclass has.
"""

from collections.abc import Sequence
from typing import Protocol

from pallas_kernels.gpu.floats import Floats
from pallas_kernels.gpu.memory import Pointer, Shared
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.scoring.vectors import Halves, Share

SCALE_BYTES = 4


class KeyFormat(Protocol):
    """How keys are read. Four lanes share a key, each with a "quarter": 32 elements, and that part of the payload."""

    @property
    def payload_bytes(self) -> int:
        """A multiple of 64."""

    def read_scale(self, scales: Shared, key: int, quarter: Value) -> Value:
        """What `widen` needs of a key's scale, which is word `key` of `scales`."""

    def widen(self, payloads: Sequence[Sequence[Value]], scales: Sequence[Value]) -> list[list[Value]]:
        """For each of two keys, from the words of this lane's quarter to its sixteen BF16 pairs."""

    def query_pair(self, pairs: Sequence[Value], i: int) -> Value:
        """From four pairs of consecutive elements of a query, the one that matches pair `i` of those `widen` makes."""


class Encoder(Protocol):
    """How keys are written."""

    def after_rope(self, share: Share, x: Floats) -> Floats:
        """Whatever the model does to half of a key once RoPE has turned it."""

    def store(self, share: Share, x: Halves, payload: Pointer, scale: Pointer, where: Value) -> None:
        """Every lane of the share must take part, whatever `where` is."""


def slot_bytes(key_format: KeyFormat) -> int:
    return key_format.payload_bytes + SCALE_BYTES
