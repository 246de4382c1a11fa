"""What the scorers write: float32 scores, or for selection int16 ordinals and optionally the best of each block."""

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from pallas_kernels.gpu import lanes, packed
from pallas_kernels.gpu.kernel import Cta
from pallas_kernels.gpu.memory import Global
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.scoring.config import Config
from pallas_kernels.scoring.context import BLOCK, Context
from pallas_kernels.topk.ordinals import ABSENT, to_ordinals

_FILL_COLUMNS = 4096
"""That a CTA fills at a time."""
_UNSEEN = packed.NEGATIVE_INFINITY["float32"]


@dataclasses.dataclass(frozen=True)
class RowWriter:
    """One lane's view of one row."""

    scores: Global
    maxima: Global | None
    columns: Value
    """0 if the lane is to write nothing."""
    partners: Sequence[int]
    """The lanes at these distances hold the rest of a block."""

    def write(self, column: Value, pairs: Sequence[Value], visible: Value) -> None:
        """Takes BF16 pairs of consecutive columns, and a bit for each visible one."""
        write = self._floats if self.scores.dtype == np.float32 else self._ordinals
        write(column, pairs, [visible & (1 << i) != 0 for i in range(2 * len(pairs))])

    def _floats(self, column: Value, pairs: Sequence[Value], visible: Sequence[Value]) -> None:
        halves = [half for pair in pairs for half in packed.halves(pair)]
        values = [lanes.pick(seen, x, _UNSEEN) for seen, x in zip(visible, halves, strict=True)]
        pointer, room = self.scores.at(column), self.columns - column
        if self.scores.aligned:  # One store, unless the row ends among these columns.
            pointer.store(4 * len(values), values, where=room >= len(values))
            room, values = lanes.pick(room >= len(values), 0, room), values[:-1]
        for i, value in enumerate(values):
            pointer.store(4, [value], offset=4 * i, where=room > i)

    def _ordinals(self, column: Value, pairs: Sequence[Value], visible: Sequence[Value]) -> None:
        ordinals = [x for pair in pairs for x in to_ordinals(pair, np.dtype(jnp.bfloat16))]
        ordinals = [lanes.pick(seen, x, ABSENT) for seen, x in zip(visible, ordinals, strict=True)]
        words = [
            lanes.permute_bytes(ordinals[i], ordinals[i + 1], lanes.HIGH_HALVES) for i in range(0, len(ordinals), 2)
        ]
        wanted = column & -BLOCK < self.columns  # Whole blocks.
        self.scores.at(column).store(4 * len(words), words, where=wanted)
        if self.maxima is not None:
            best = lanes.largest(ordinals)
            for distance in self.partners:
                best = lanes.greatest(best, lanes.shuffle_xor(best, distance))
            target = self.maxima.at(lanes.divide(column, BLOCK))
            target.store(2, [best >> 16], where=wanted & (column & (BLOCK - 1) == 0))


def fill_unseen(cta: Cta, config: Config, context: Context, scores: Global) -> None:
    """Writes -inf past each row's length."""
    width = scores.shape[1]
    parts = lanes.divide_up(width, _FILL_COLUMNS)

    @lanes.for_each(cta.index, context.rows * parts, config.ctas)
    def _(index: Value) -> None:
        row = lanes.divide(index, parts)
        start = (index - row * parts) * _FILL_COLUMNS
        first = lanes.greatest(start, context.length(row)) + cta.thread

        @lanes.for_each(first, lanes.least(start + _FILL_COLUMNS, width), config.threads)
        def _(column: Value) -> None:
            scores.at(row, column).store(4, [_UNSEEN])
