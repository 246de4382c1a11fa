"""A packed format's score: `sum over heads of bf16(relu(bf16(q . key)) * weight)`. Both gathering scorers call this.

A tile of keys is the tensor cores' left operand, in registers, and the staged `queries` are the right one. One product
serves a few rows. A lane ends up with its quad's two keys' products with two of every eight heads, and a second
product, with ones, sums them.

If the queries and all of a tile's keys allow it, the first product is in INT8 (`integers`). The bits are the same.
"""

import abc
import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.gpu import lanes, packed, tensor_core
from pallas_kernels.gpu.kernel import Cta
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.scoring import integers, stream
from pallas_kernels.scoring.config import Config
from pallas_kernels.scoring.format import IntegerFormat, PackedFormat, Quarter
from pallas_kernels.scoring.queries import Operand
from pallas_kernels.scoring.stream import Chunk

NO_MISSES = lanes.ZERO
_PATIENCE, _RETRY = 3, 16
"""After so many misses, only one chunk in so many is checked. Keys that seldom fit then cost next to nothing extra."""

type _Rectify = Callable[[list[list[Value]]], list[list[Value]]]
"""From the two keys' products to their BF16 pairs, with zeros for the negative ones."""


type Scores = list[Value]
"""The words that hold the scores of a quad's two keys."""


@dataclasses.dataclass(frozen=True)
class Products(abc.ABC):
    """Of one group's rows."""

    dtype: ClassVar[np.dtype]
    """Of the scores."""

    cta: Cta
    config: Config
    rows: Value

    @abc.abstractmethod
    def score(self, chunk: Chunk, misses: Value) -> tuple[list[list[Scores]], Value]:
        """For each tile, the scores for every four rows, of which lane `i` has row `i`.

        Every lane has a row that is alone. `misses` counts the chunks since the last one in INT8. Pass it on from call
        to call.
        """

    def _of_my_row(self, first: Value, by_row: Sequence[list[Value]]) -> list[Value]:
        mine, *others = by_row
        for i, other in enumerate(others, 1):
            mine = [lanes.pick(self.cta.thread & 3 == (first + i) & 3, *two) for two in zip(other, mine, strict=True)]
        return mine

    def _all_rows(self, product: Callable[[Value, int], Scores]) -> list[Scores]:
        """`product(first, count)` is of so many rows, and gives each lane the scores of the row that is its own."""
        config, lane, at_once = self.config, self.cta.thread & 3, self.config.rows_at_once
        fours = -(-config.rows // 4)

        def add_product(first: Value, known: list[Scores]) -> list[Scores]:
            """Later rows get it too, until their own products overwrite it."""
            new = product(first, at_once)
            return [
                jax.tree.map(functools.partial(lanes.pick, 4 * i + lane >= first), new, x) for i, x in enumerate(known)
            ]

        def several() -> list[Scores]:
            if config.rows == at_once:
                return [product(0, at_once)]
            return lanes.repeat(0, self.rows, at_once, add_product, [[lanes.ZERO] * (self.dtype.itemsize // 2)] * fours)

        return lax.cond(self.rows > 1, several, lambda: [product(0, 1)] * fours) if config.lone_rows else several()


@dataclasses.dataclass(frozen=True)
class PackedProducts(Products):
    dtype = np.dtype(jnp.bfloat16)

    format: PackedFormat
    queries_are_exact: Value
    barrier: Value
    """The warpgroup's own."""

    def score(self, chunk: Chunk, misses: Value) -> tuple[list[list[Scores]], Value]:
        key_format, tiles = self.format, range(self.config.tiles)

        def in_bf16() -> list[list[Scores]]:
            return [self._in_bf16(chunk.keys(tile)) for tile in tiles]

        if not (self.config.integers and isinstance(key_format, IntegerFormat)):
            return in_bf16(), misses

        def check() -> tuple[Value, list[list[Value]]]:
            units = [list(map(key_format.unit, chunk.scales(tile))) for tile in tiles]
            mine = functools.reduce(operator.and_, map(integers.key_is_exact, itertools.chain(*units)))
            all_exact = lanes.all_of(stream.THREADS, self.barrier, mine)  # The warps can multiply only together.
            return lanes.pick(all_exact, 0, misses + 1), [[x.exponent for x in two] for two in units]

        def in_int8() -> list[list[Scores]]:
            return [self._in_int8(key_format, chunk.keys(tile), exponents[tile]) for tile in tiles]

        is_hopeful = self.queries_are_exact & ((misses < _PATIENCE) | (misses & _RETRY - 1 == 0))
        missed, exponents = lax.cond(is_hopeful, check, lambda: (misses + 1, [[lanes.ZERO] * 2 for _ in tiles]))
        return lax.cond(missed == 0, in_int8, in_bf16), missed

    def _in_bf16(self, keys: Sequence[Quarter]) -> list[Scores]:
        def rectify(halves: list[list[Value]]) -> list[list[Value]]:
            return [[packed.round_to_pair(*two, relu=True) for two in itertools.batched(x, 2)] for x in halves]

        return self._multiply(Operand.in_bf16(self.cta, self.config.heads), self.format.widen(keys), rectify)

    def _in_int8(self, key_format: IntegerFormat, keys: Sequence[Quarter], units: list[Value]) -> list[Scores]:
        left, queries = list(map(key_format.to_integers, keys, units)), Operand.in_int8(self.cta, self.config.heads)
        return self._multiply(queries, left, lambda halves: list(map(integers.rectify, halves, units)))

    def _multiply(self, queries: Operand, keys: list[list[Value]], rectify: _Rectify) -> list[Scores]:
        config = self.config

        def product(first: Value, count: int) -> Scores:
            right, columns = queries.of_row(first), count * config.heads
            rectified = rectify(tensor_core.dot_shared(keys[0], keys[1], right, columns, queries.dtype))
            weights = [queries.read_weights(first + i, self.cta.thread) for i in range(count)]
            terms = [_weigh(rectified, pairs, config.lacking, i) for i, pairs in enumerate(weights)]
            sums = tensor_core.sum_rows(terms, self.cta.shared.ones if config.warpgroups > 1 else None)
            return [packed.round_to_pair(*self._of_my_row(first, sums))]

        return self._all_rows(product)


def _weigh(products: list[list[Value]], weights: Sequence[Value], lacking: int, row: int) -> list[list[Value]]:
    """The terms of one row's scores of the two keys. The last `lacking` heads add nothing."""
    mine = (half[row * len(weights) : (row + 1) * len(weights)] for half in products)
    terms = [list(map(packed.multiply_pairs, half, weights)) for half in mine]
    if lacking:  # Their zeros would make NaN of an infinite key.
        real = 8 - lacking - 2 * (lanes.thread_index() & 3)
        for half in terms:
            half[-1] &= lanes.pick(real > 1, -1, lanes.pick(real > 0, packed.LOW_HALF, 0))
    return terms
