"""`queries`, for a plain format. A lane has every fourth run of eight elements, as it has of a key.

Shared memory, for each row:
    query      128 or 256 bytes a head
    weights    a run of float32 for each lane of a quad, with the heads that match its products
"""

import dataclasses

import numpy as np

from pallas_kernels.gpu import eight_bit, floats, lanes
from pallas_kernels.gpu.kernel import Cta
from pallas_kernels.gpu.memory import Global, Shared
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.scoring.format import PlainFormat
from pallas_kernels.scoring.queries import Fetched, Queries, Staging, store_columns
from pallas_kernels.scoring.vectors import HEAD_DIM

RUN = 8
"""Elements."""


def _weight_run(heads: int) -> int:
    """In words: an odd number of fours, so that a quad's lanes read different banks."""
    return 4 * (-(-heads // 16) | 1)


def shared_words(rows: int, heads: int, operand: np.dtype) -> dict[str, int]:
    return {"query": rows * heads * HEAD_DIM * operand.itemsize // 4, "weights": rows * 4 * _weight_run(heads)}


@dataclasses.dataclass(frozen=True)
class Operand:
    """The staged queries."""

    cta: Cta
    heads: int
    dtype: np.dtype

    def of_row(self, row: Value) -> Shared:
        return self.cta.shared.query + row * (self.heads * HEAD_DIM * self.dtype.itemsize // 4)

    def weights_of(self, row: Value, lane: Value) -> Shared:
        return self.cta.shared.weights + (4 * row + lane) * _weight_run(self.heads)

    def read_weights(self, row: Value) -> list[Value]:
        mine, count = self.weights_of(row, self.cta.thread & 3), self.heads // 4
        return [x for i in range(0, count, 4) for x in mine.load(i, min(count - i, 4))]


@dataclasses.dataclass(frozen=True)
class PlainStaging(Staging):
    format: PlainFormat

    def _load(self, queries: Queries[Global], first_column: Value, row: Value, head: Value, exists: Value) -> Fetched:
        vector, first = queries.q[row][head], RUN * (self.cta.thread & 3)
        words = [x for at in range(0, HEAD_DIM, 4 * RUN) for x in vector.words(first + at, RUN, where=exists)]
        if vector.dtype.itemsize > 1:
            words = floats.convert(words, vector.dtype, self.format.operand)
        (weight,) = queries.weights.at(row, head).load(queries.weights.dtype.itemsize, where=exists, other=0)
        return Fetched(first_column, words, None, weight)

    def _store(self, queries: Queries[Global], x: Fetched) -> Value:
        lane, dtype, operand = self.cta.thread & 31, queries.q.dtype, self.format.operand
        words = eight_bit.widen_to_pairs(x.words, dtype, operand) if dtype.itemsize == 1 else x.words
        store_columns(self.cta.shared.query, x.first_column, lane, words)
        row, quad = lanes.divide(x.first_column, self.heads), lane >> 2
        index = lanes.divide(x.first_column - row * self.heads, 4) + (quad & 1)
        weight = floats.widen([x.weight], queries.weights.dtype).words[0]
        Operand(self.cta, self.heads, operand).weights_of(row, quad >> 1).store(index, weight, where=lane & 3 == 0)
        return False
