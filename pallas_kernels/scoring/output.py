"""What the scorers write: float32 scores, or for selection their ordinals and optionally the best of each block."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pallas_kernels.gpu import floats, lanes, packed
from pallas_kernels.gpu.kernel import Cta
from pallas_kernels.gpu.memory import Global
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.scoring.context import BLOCK, Context, Kept
from pallas_kernels.topk.ordinals import ABSENT, HIGHEST, to_ordinals

FILL_THREADS = 512
_FILL_COLUMNS = 4096
"""That a CTA fills at a time."""
_UNSEEN = packed.NEGATIVE_INFINITY["float32"]


class Targets(NamedTuple):
    scores: Global
    maxima: Global | None
    dtype: np.dtype
    """Of the scores as a scorer has them."""


@dataclasses.dataclass(frozen=True)
class RowWriter:
    """One lane's view of one row."""

    scores: Global
    maxima: Global | None
    columns: Value
    """0 if the lane is to write nothing."""
    partners: Sequence[int]
    """The lanes at these distances hold the rest of a block."""
    dtype: np.dtype
    kept: Kept | None

    @classmethod
    def of(cls, out: Targets, context: Context, row: Value, columns: Value, partners: Sequence[int]) -> "RowWriter":
        scores = out.scores[row]
        if context.starts is not None:
            scores = Global(scores.at(context.start(row)), scores.dtype, scores.shape, scores.strides, aligned=False)
        return cls(scores, out.maxima and out.maxima[row], columns, partners, out.dtype, context.kept)

    def write(self, column: Value, words: Sequence[Value], visible: Value) -> None:
        """Takes the scores of consecutive columns, and a bit for each visible one."""
        write = self._floats if self.scores.dtype == np.float32 else self._ordinals
        write(column, words, [visible & (1 << i) != 0 for i in range(4 * len(words) // self.dtype.itemsize)])

    def _floats(self, column: Value, words: Sequence[Value], visible: Sequence[Value]) -> None:
        scores = floats.widen(list(words), self.dtype).words
        values = [lanes.pick(seen, x, _UNSEEN) for seen, x in zip(visible, scores, strict=True)]
        pointer, room = self.scores.at(column), self.columns - column
        if self.scores.aligned:  # One store, unless the row ends among these columns.
            pointer.store(4 * len(values), values, where=room >= len(values))
            room, values = lanes.pick(room >= len(values), 0, room), values[:-1]
        for i, value in enumerate(values):
            pointer.store(4, [value], offset=4 * i, where=room > i)

    def _ordinals(self, column: Value, words: Sequence[Value], visible: Sequence[Value]) -> None:
        ordinals, size = [x for word in words for x in to_ordinals(word, self.dtype)], self.dtype.itemsize
        if kept := self.kept:
            ordinals = [lanes.pick(kept.has(column + i, self.columns), HIGHEST, x) for i, x in enumerate(ordinals)]
        words = ordinals = [lanes.pick(seen, x, ABSENT) for seen, x in zip(visible, ordinals, strict=True)]
        if size == 2:
            words = [lanes.permute_bytes(a, b, lanes.HIGH_HALVES) for a, b in itertools.batched(ordinals, 2)]
        wanted = column & -BLOCK < self.columns  # Whole blocks.
        self.scores.at(column).store(4 * len(words), words, where=wanted)
        if self.maxima is not None:
            best = lanes.across(self.partners, lanes.greatest, lanes.largest(ordinals))
            target = self.maxima.at(lanes.divide(column, BLOCK))
            target.store(size, [best >> 32 - 8 * size], where=wanted & (column & (BLOCK - 1) == 0))


def fill_unseen(cta: Cta, ctas: int, threads: int, context: Context, scores: Global) -> None:
    """Writes -inf round each row's scores."""
    width = scores.shape[1]
    parts = lanes.divide_up(width, _FILL_COLUMNS)

    @lanes.for_each(cta.index, context.rows * parts, ctas)
    def _(index: Value) -> None:
        row = lanes.divide(index, parts)
        start = (index - row * parts) * _FILL_COLUMNS
        stop = lanes.least(start + _FILL_COLUMNS, width)

        def fill(first: Value, stop: Value) -> None:
            lanes.for_each(first + cta.thread, stop, threads)(lambda i: scores.at(row, i).store(4, [_UNSEEN]))

        fill(lanes.greatest(start, context.start(row) + context.length(row)), stop)
        if context.starts is not None:
            fill(start, lanes.least(stop, context.start(row)))


def fill_scores(cta: Cta, *, context: Context, scores: Global, ctas: int) -> None:
    """`fill_unseen` as a kernel of its own."""
    lanes.await_previous_kernel()
    fill_unseen(cta, ctas, FILL_THREADS, context, scores)
