"""A plain format's score, in float32: `scale * sum over heads of relu(q . key) * weight`.

All three scorers sum in the order of `weigh`. On Hopper, FP8 queries and keys are multiplied as they are, 32 elements
at a time, and such a product keeps about 14 bits. So the gathering scorers deal a key to its quad in runs of eight,
which gives each step the same 32 elements as in `tile_scorer`, and a score the same bits.
"""

import dataclasses
import operator
from collections.abc import Sequence

import numpy as np

from pallas_kernels.gpu import eight_bit, floats, lanes, tensor_core
from pallas_kernels.gpu.floats import Floats
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.scoring import plain_queries
from pallas_kernels.scoring.format import PlainFormat, Quarter
from pallas_kernels.scoring.products import Products, Scores
from pallas_kernels.scoring.stream import Chunk


def weigh(products: Sequence[Sequence[Value]], weights: Sequence[Sequence[Value]], lacking: int = 0) -> Floats:
    """A lane's sums, for each row and then for each of its two keys. The quad's are added at distance 1, and then 2.

    Args:
        products: For each key, as the tensor cores leave them: two of every eight heads, one row after another.
        weights: For each row, those of the same heads.
        lacking: So many of the last heads add nothing.
    """
    each, sums = len(weights[0]), None
    chains = [(row, key, odd) for row in range(len(weights)) for key in products for odd in (0, 1)]
    for first in range(0, each, 2):
        terms = floats.rectify(Floats([key[row * each + first + odd] for row, key, odd in chains]))
        if lacking and first == each - 2:  # Their zeros would make NaN of an infinite key.
            real = 8 - lacking - 2 * (lanes.thread_index() & 3)
            terms = Floats([lanes.pick(real > i % 2, x, 0) for i, x in enumerate(terms.words)])
        factors = Floats([weights[row][first + odd] for row, _, odd in chains])
        sums = terms * factors if sums is None else floats.fma(terms, factors, sums)
    assert sums
    return sums[::2] + sums[1::2]


@dataclasses.dataclass(frozen=True)
class PlainProducts(Products):
    dtype = np.dtype(np.float32)

    format: PlainFormat

    def score(self, chunk: Chunk, misses: Value) -> tuple[list[list[Scores]], Value]:
        return [self._multiply(chunk.keys(tile)) for tile in range(self.config.tiles)], misses

    def _multiply(self, keys: Sequence[Quarter]) -> list[Scores]:
        heads, operand = self.config.heads, self.format.operand
        top, bottom = (eight_bit.widen_to_pairs(list(key.payload), self.format.dtype, operand) for key in keys)
        queries = plain_queries.Operand(self.cta, heads, operand)

        def product(first: Value, count: int) -> Scores:
            products = tensor_core.dot_shared(top, bottom, queries.of_row(first), count * heads, operand)
            sums = weigh(products, [queries.read_weights(first + i) for i in range(count)], self.config.lacking)
            sums = sums.across(lanes.WITHIN_QUADS, operator.add)
            mine = self._of_my_row(first, [sums.words[i : i + 2] for i in range(0, len(sums), 2)])
            return (Floats(mine) * Floats([key.scale for key in keys])).words

        return self._all_rows(product)
