"""A layer's scratch, and how many rows it takes at a time, a "slab", so that the scratch stays within a budget."""

import dataclasses

from pallas_kernels import checks
from pallas_kernels.gpu.buffer import bucket
from pallas_kernels.scoring.context import BLOCK

DEFAULT_BUDGET = 2**31
PREFILL_BUDGET = 2**29
"""From torch. Its slabs are large enough to fill the GPU, and a long prompt soon stops asking for more."""
MOST_ROWS = 4096
"""In a slab. Every CTA of a scorer looks at all of a slab's lengths."""

_ROUNDING = 3 * 256
"""Each part of the scratch starts on a multiple of 256 bytes."""
_LARGE_SLAB = 512


def _whole_chunks(scores: int) -> int:
    return -(-scores // 64) * 64


@dataclasses.dataclass(frozen=True)
class Scratch:
    """For each row: ordinals, the best of every block, and a consumer's list once sorted."""

    capacity: int
    listed: int | None
    score_bytes: int
    gain: float = 1
    """A consumer scores rows whole if they are at most this many times as long as its lists' room."""

    @property
    def width(self) -> int:
        """Of what is selected from."""
        return _whole_chunks(self.capacity if self.listed is None else BLOCK * self.listed)

    @property
    def scored(self) -> int:
        """The most scores that a row can have."""
        return (
            self.width if self.gain == 1 else _whole_chunks(min(self.width * int(2 * self.gain) // 2, checks.MAX_WIDTH))
        )

    def bytes(self, rows: int) -> int:
        return rows * (self.score_bytes * (self.scored + self.scored // BLOCK) + 4 * (self.listed or 0)) + _ROUNDING

    def with_gain(self, gain: float, rows: int, memory_budget: int) -> "Scratch":
        """Unless that would leave the slabs small."""
        wider = dataclasses.replace(self, gain=gain)
        return wider if wider.fitting(memory_budget) >= min(rows, _LARGE_SLAB) else self

    def check(self, memory_budget: object) -> None:
        if memory_budget is not None:
            checks.integer("memory_budget", memory_budget, self.bytes(1), 2**62)

    def fitting(self, memory_budget: int) -> int:
        return (memory_budget - _ROUNDING) // (self.bytes(1) - _ROUNDING)

    def slab_rows(self, rows: int, memory_budget: int) -> int:
        """For slabs of about equal size, in multiples of 8 rows if that many fit."""
        most = min(self.fitting(memory_budget), MOST_ROWS)
        step = 8 if most >= 8 else 1
        slabs = -(-rows // (most // step * step))
        return min(-(-rows // (slabs * step)) * step, rows)

    def reserved(self, rows: int, memory_budget: int | None) -> int:
        """With a budget this does not depend on the capacity, so a growing context reuses one allocation."""
        if memory_budget is None:
            return bucket(self.bytes(min(rows, self.fitting(DEFAULT_BUDGET))))
        return min(memory_budget, dataclasses.replace(self, capacity=checks.MAX_WIDTH).bytes(rows))
