"""What the scorers and the writer need to know of a format of key. `fp4` has one.

A key has 128 elements, which a format stores as a payload and four bytes of scale. A page holds P keys:

    | payload 0 | payload 1 | ... | payload P - 1 | scale 0 | scale 1 | ... | scale P - 1 |

A format is part of its kernels' identity, so it must be hashable and have a stable `repr`, as a frozen dataclass has.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, runtime_checkable

from pallas_kernels.gpu.floats import Floats
from pallas_kernels.gpu.memory import Pointer, Shared
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.scoring.vectors import Halves, Share

SCALE_BYTES = 4


class Quarter(NamedTuple):
    """What one of the four lanes that share a key has of it: 32 elements, as they are stored."""

    payload: Sequence[Value]
    scale: Value


class KeyFormat(Protocol):
    """How keys are read."""

    @property
    def payload_bytes(self) -> int:
        """A multiple of 64."""

    @property
    def order(self) -> Sequence[int]:
        """In which `widen` gives every eight consecutive elements."""

    def read_scale(self, scales: Shared, key: int, quarter: Value) -> Value:
        """What a quarter needs of its key's scale, which is word `key` of `scales`."""

    def widen(self, keys: Sequence[Quarter]) -> list[list[Value]]:
        """The sixteen BF16 pairs of each."""


class Unit(NamedTuple):
    """The power of two of which a key's elements are multiples."""

    exponent: Value
    fits: Value
    """Whether this lane's multiples lie between -127 and 127."""


@runtime_checkable
class IntegerFormat(KeyFormat, Protocol):
    """A format whose usual key is small integers times one power of two; see `integers`."""

    def unit(self, scale: Value) -> Unit:
        """From a quarter's scale. All lanes of a warp call it together."""

    def to_integers(self, key: Quarter, exponent: Value) -> list[Value]:
        """The multiples of a unit that fits, as eight words of INT8 in the elements' own order."""


class Encoder(Protocol):
    """How keys are written."""

    def after_rope(self, share: Share, x: Floats) -> Floats:
        """Whatever the model does to half of a key once RoPE has turned it."""

    def store(self, share: Share, x: Halves, payload: Pointer, scale: Pointer, where: Value) -> None:
        """Every lane of the share must take part, whatever `where` is."""


def slot_bytes(key_format: KeyFormat) -> int:
    return key_format.payload_bytes + SCALE_BYTES
