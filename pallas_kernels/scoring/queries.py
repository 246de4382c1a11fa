"""Brings the queries of a group of rows into shared memory, as the tensor cores' right operand.

The rows' heads, one after another, are the operand's "columns". A quad of lanes takes a column at a time, with a
quarter each, like a key. A sum of products allows any order if both sides share it, so the elements are put in the
order in which the format's keys come out cheapest.

Shared memory, for each row of a packed format (`plain_queries` has that of the others):
    query              256 bytes a head, as BF16
    weights            64 or 128 bytes: a run for each lane of a quad, with the pairs that match its products
    integer_query      128 bytes a head, if there are `integers`
    integer_weights    like `weights`
"""

import abc
import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.gpu import floats, lanes, packed, tensor_core
from pallas_kernels.gpu.kernel import Cta
from pallas_kernels.gpu.memory import Global, Shared
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.gpu.pytree import pytree
from pallas_kernels.groups import Group
from pallas_kernels.scoring import integers
from pallas_kernels.scoring.format import PackedFormat, Quarter
from pallas_kernels.scoring.vectors import HEAD_DIM

_BF16 = np.dtype(jnp.bfloat16)
_QUARTER = HEAD_DIM // 4


def padded(heads: int) -> int:
    """The tensor cores take heads in eights."""
    return -(-heads // 8) * 8


@pytree
class Queries[A: Global]:
    q: A
    weights: A
    scales: A | None
    """If given, `q` holds payloads in the keys' format."""


def _weight_run(heads: int) -> int:
    """In words."""
    return 4 if heads <= 32 else 8


def shared_words(rows: int, heads: int, with_integers: bool) -> dict[str, int]:
    weights, elements = rows * 4 * _weight_run(heads), rows * heads * HEAD_DIM
    words = {"query": elements // 2, "weights": weights}
    return words | ({"integer_query": elements // 4, "integer_weights": weights} if with_integers else {})


def store_columns(elements: Shared, first_column: Value, lane: Value, words: Sequence[Value]) -> None:
    """A warp stores eight, and each lane has a quarter of one."""
    depth = 8 * len(words)
    mine = elements + tensor_core.operand_index(first_column + (lane >> 2), 0, lane & 3, depth)
    for octet, word in enumerate(words):
        mine.store(tensor_core.operand_index(0, octet, 0, depth), word)


@dataclasses.dataclass(frozen=True)
class Operand:
    """The staged queries, in one of their two types."""

    elements: Shared
    weights: Shared
    heads: int
    dtype: np.dtype

    @classmethod
    def in_bf16(cls, cta: Cta, heads: int) -> "Operand":
        return cls(cta.shared.query, cta.shared.weights, heads, _BF16)

    @classmethod
    def in_int8(cls, cta: Cta, heads: int) -> "Operand":
        return cls(cta.shared.integer_query, cta.shared.integer_weights, heads, tensor_core.INT8)

    def of_row(self, row: Value) -> Shared:
        return self.elements + row * (self.heads * HEAD_DIM * self.dtype.itemsize // 4)

    def read_weights(self, row: Value, thread: Value) -> list[Value]:
        """A pair for every eight heads."""
        run = _weight_run(self.heads)
        mine = self.weights + (thread & 3) * run
        return [pair for i in range(0, run, 4) for pair in (mine + 4 * row * run).load(i, 4)][: self.heads // 8]

    def store(self, first_column: Value, lane: Value, words: Sequence[Value], weight: Value) -> None:
        """A warp stores eight columns: each lane its quarter, and each quad a weight."""
        store_columns(self.elements, first_column, lane, words)
        quad = lane >> 2
        row = lanes.divide(first_column, self.heads)
        index = (4 * row + (quad >> 1)) * _weight_run(self.heads) + lanes.divide(first_column - row * self.heads, 8)
        pair = lanes.permute_bytes(weight, lanes.shuffle_xor(weight, 4), lanes.LOW_HALVES)
        self.weights.store(index, pair, where=lane & 7 == 0)


class Fetched(NamedTuple):
    first_column: Value
    """The warp's."""
    words: list[Value]
    scale: Value | None
    weight: Value


@dataclasses.dataclass(frozen=True)
class Staging(abc.ABC):
    """Call `fetch` and then `finish`, with other start-up work between them."""

    cta: Cta
    threads: int
    rows: int
    """The most in a group."""
    real_heads: int
    with_integers: bool

    @property
    def heads(self) -> int:
        return padded(self.real_heads)

    def fetch(self, queries: Queries[Global], group: Group) -> list[Fetched]:
        # As the result of a shuffle, it is not worked out ahead of the kernel's loops and kept in registers.
        mine = 8 * lanes.warp_index(self.cta.thread)
        return [self._fetch(queries, group, x + mine) for x in range(0, self.rows * self.heads, self.threads // 4)]

    def finish(self, queries: Queries[Global], group: Group, fetched: list[Fetched]) -> Value:
        """Ends with a barrier of the CTA. Says whether the integers stand for the queries exactly."""
        is_exact: Value = True
        for x in fetched:
            store = functools.partial(self._store, queries, x)
            if self.rows == 1 and self.heads % (self.threads // 4) == 0:  # Every warp has columns.
                is_exact &= store()
            else:
                is_exact &= lax.cond(x.first_column < group.count * self.heads, store, lambda: True)
        tensor_core.publish_operand()
        if self.with_integers:
            return lanes.all_of(self.threads, 0, is_exact)
        lanes.sync_cta()
        return False

    def _fetch(self, queries: Queries[Global], group: Group, first_column: Value) -> Fetched:
        """Heads that the query lacks are zeros."""
        nth = lanes.divide(first_column, self.heads)
        row, head = group.first + nth, first_column - nth * self.heads + (self.cta.thread >> 2 & 7)
        exists = (nth < group.count) & (head < self.real_heads)
        return self._load(queries, first_column, row, head, exists)

    @abc.abstractmethod
    def _load(self, queries: Queries[Global], first_column: Value, row: Value, head: Value, exists: Value) -> Fetched:
        """The lane's quarter of a head, and its weight."""

    @abc.abstractmethod
    def _store(self, queries: Queries[Global], x: Fetched) -> Value:
        """Says whether the integers stand for it exactly."""


@dataclasses.dataclass(frozen=True)
class PackedStaging(Staging):
    format: PackedFormat

    def _load(self, queries: Queries[Global], first_column: Value, row: Value, head: Value, exists: Value) -> Fetched:
        quarter, count = self.cta.thread & 3, self.format.payload_bytes // 4 if queries.scales else _QUARTER
        words = queries.q[row][head].words(quarter * count, count, where=exists)
        (weight,) = queries.weights.at(row, head).load(queries.weights.dtype.itemsize, where=exists, other=0)
        if queries.scales is None:
            return Fetched(first_column, floats.convert(words, queries.q.dtype, _BF16), None, weight)
        (scale,) = queries.scales.at(row, head, quarter).load(1, where=exists, other=0)
        return Fetched(first_column, words, scale, weight)

    def _store(self, queries: Queries[Global], x: Fetched) -> Value:
        lane, order = self.cta.thread & 31, self.format.order
        pairs = _reorder(x.words, order) if x.scale is None else self.format.widen([Quarter(x.words, x.scale)])[0]
        weight = floats.convert([x.weight] * 2, queries.weights.dtype, _BF16)[0]
        Operand.in_bf16(self.cta, self.heads).store(x.first_column, lane, pairs, weight)
        if not self.with_integers:
            return False
        head = integers.convert_head(pairs, order, weight)
        Operand.in_int8(self.cta, self.heads).store(x.first_column, lane, head.words, head.weight)
        return head.is_exact


def _reorder(pairs: Sequence[Value], order: Sequence[int]) -> list[Value]:
    """Puts every eight consecutive elements in this order."""
    return [packed.pair_from(four, *two) for four in itertools.batched(pairs, 4) for two in itertools.batched(order, 2)]
