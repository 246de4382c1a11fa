"""What the scorers and the writer need to know of a format of key. `fp4` and `fp8` have one each.

A key has 128 elements, which a format stores as a payload and four bytes of scale. A page holds P keys:

    | payload 0 | payload 1 | ... | payload P - 1 | scale 0 | scale 1 | ... | scale P - 1 |

A `PackedFormat` is scored with a rounding to BF16 after each step (`products`), and a `PlainFormat` in float32
(`plain_products`). A format is part of its kernels' identity, so it must be hashable and have a stable `repr`, as a
frozen dataclass has.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np

from pallas_kernels.gpu.floats import Floats
from pallas_kernels.gpu.memory import Pointer, Shared
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.scoring.vectors import Halves, Norm, Share, Turn

SCALE_BYTES = 4


class Quarter(NamedTuple):
    """What one of the four lanes that share a key has of it: 32 elements, as they are stored."""

    payload: Sequence[Value]
    scale: Value


class _Stored(Protocol):
    @property
    def payload_bytes(self) -> int:
        """A multiple of 64."""

    @property
    def run_bytes(self) -> int:
        """The payload is dealt to the four lanes in runs of 8 or 16 bytes."""

    def read_scale(self, scales: Shared, key: int, quarter: Value) -> Value:
        """What a quarter needs of its key's scale, which is word `key` of `scales`."""


class PackedFormat(_Stored, Protocol):
    """Codes that stand for BF16 values. A run is a whole quarter."""

    @property
    def order(self) -> Sequence[int]:
        """In which `widen` gives every eight consecutive elements."""

    def widen(self, keys: Sequence[Quarter]) -> list[list[Value]]:
        """The sixteen BF16 pairs of each."""


@runtime_checkable
class PlainFormat(_Stored, Protocol):
    """Floats, with a float32 scale. A run is eight elements."""

    @property
    def dtype(self) -> np.dtype: ...

    @property
    def operand(self) -> np.dtype:
        """The type in which the tensor cores take keys and queries."""


type KeyFormat = PackedFormat | PlainFormat


class Unit(NamedTuple):
    """The power of two of which a key's elements are multiples."""

    exponent: Value
    fits: Value
    """Whether this lane's multiples lie between -127 and 127."""


@runtime_checkable
class IntegerFormat(PackedFormat, Protocol):
    """A format whose usual key is small integers times one power of two; see `integers`."""

    def unit(self, scale: Value) -> Unit:
        """From a quarter's scale. All lanes of a warp call it together."""

    def to_integers(self, key: Quarter, exponent: Value) -> list[Value]:
        """The multiples of a unit that fits, as eight words of INT8 in the elements' own order."""


class Encoder(Protocol):
    """How keys and queries are written."""

    @property
    def most_lanes(self) -> int:
        """That may share a key."""

    def prepare(self, share: Share, x: Halves, norm: Norm | None, turn: Turn | None) -> Halves:
        """All that the model does to a key before it is quantised."""

    def store(self, share: Share, x: Halves, payload: Pointer, scale: Pointer, where: Value) -> None:
        """Every lane of the share must take part, whatever `where` is."""

    def store_query(self, share: Share, x: Halves, turn: Turn | None, target: Pointer, where: Value) -> Floats | None:
        """From its projection. Returns a scale for its weight to take up in float32, or None if that is to be BF16."""


def slot_bytes(key_format: KeyFormat) -> int:
    return key_format.payload_bytes + SCALE_BYTES
