"""What the scorers write: float32 scores, or int16 keys (see `topk.keys`) and optionally the best of each block."""

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from pallas_kernels.fp4.config import Config
from pallas_kernels.fp4.context import BLOCK, Context
from pallas_kernels.gpu import lanes, packed
from pallas_kernels.gpu.kernel import Block
from pallas_kernels.gpu.memory import Global
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.topk import keys as order

_FILL_SEGMENT = 4096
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
        write = self._floats if self.scores.dtype == np.float32 else self._keys
        write(column, pairs, [visible & (1 << i) != 0 for i in range(2 * len(pairs))])

    def _floats(self, column: Value, pairs: Sequence[Value], visible: list[Value]) -> None:
        halves = [half for pair in pairs for half in (pair << 16, pair & -65536)]
        values = [lanes.pick(seen, x, _UNSEEN) for seen, x in zip(visible, halves, strict=True)]
        pointer, room = self.scores.at(column), self.columns - column
        if self.scores.aligned:
            pointer.store(4 * len(values), values, where=room >= len(values))
            room, values = lanes.pick(room >= len(values), 0, room), values[:-1]
        for i, value in enumerate(values):
            pointer.store(4, [value], offset=4 * i, where=room > i)

    def _keys(self, column: Value, pairs: Sequence[Value], visible: list[Value]) -> None:
        keys = [key for pair in pairs for key in order.to_keys(pair, np.dtype(jnp.bfloat16))]
        keys = [lanes.pick(seen, key, order.ABSENT) for seen, key in zip(visible, keys, strict=True)]
        words = [lanes.permute_bytes(keys[i], keys[i + 1], 0x7632) for i in range(0, len(keys), 2)]
        wanted = column < self.columns
        self.scores.at(column).store(4 * len(words), words, where=wanted)
        if self.maxima is not None:
            best = lanes.largest(keys)
            for distance in self.partners:
                best = lanes.greatest(best, lanes.shuffle_xor(best, distance))
            self.maxima.at(column >> 3).store(2, [best >> 16], where=wanted & (column & (BLOCK - 1) == 0))


def fill_unseen(block: Block, config: Config, context: Context, scores: Global) -> None:
    width = scores.shape[1]
    segments = lanes.divide_up(width, _FILL_SEGMENT)

    @lanes.for_each(block.index, context.rows * segments, config.blocks)
    def _(index: Value) -> None:
        row = lanes.divide(index, segments)
        start = (index - row * segments) * _FILL_SEGMENT
        first = lanes.greatest(start, context.length(row)) + block.thread

        @lanes.for_each(first, lanes.least(start + _FILL_SEGMENT, width), config.threads)
        def _(column: Value) -> None:
            scores.at(row, column).store(4, [_UNSEEN])
