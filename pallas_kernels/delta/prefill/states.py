"""Moves 64 rows of a state between a pool and an accumulator's registers.

This part of `scan` is per thread, because a pool's slots may have any pitch, which a ref cannot.
"""

import dataclasses
import itertools
from typing import cast

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.delta.config import DIM
from pallas_kernels.gpu import floats, lanes, tiles
from pallas_kernels.gpu.floats import Floats
from pallas_kernels.gpu.memory import Global, Pointer
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.gpu.tile_interpreter import StandIn

ROWS = 64
SHAPE = ROWS, DIM


@dataclasses.dataclass(frozen=True)
class Part:
    """A warpgroup's rows of one head."""

    is_interpreted: bool
    layer: Value | None
    head: Value
    first_row: Value

    def _of(self, pool: Global, slot: Value) -> Global:
        return (pool if self.layer is None else pool[self.layer])[slot][self.head].run(self.first_row, ROWS)

    def load(self, pool: Global, slot: Value, where: Value) -> jax.Array:
        """Zeros unless `where`."""
        matrix = self._of(pool, slot)
        if self.is_interpreted:
            return lax.cond(where, lambda: _flat(matrix)[...].reshape(SHAPE), lambda: jnp.zeros(SHAPE))
        size, halves = _piece(pool), []
        for row in _rows(matrix):
            halves.append([x for at in _offsets(pool) for x in row.load(size, offset=at, where=where, other=0)])
        return tiles.from_registers([floats.widen(words, pool.dtype).words for words in halves])

    def store(self, pool: Global, slot: Value, state: jax.Array) -> None:
        matrix = self._of(pool, slot)
        if self.is_interpreted:
            _flat(matrix)[...] = state.ravel()
            return
        for row, values in zip(_rows(matrix), tiles.registers(state), strict=True):
            pieces = itertools.batched(floats.narrow(Floats(values), pool.dtype), _piece(pool) // 4)
            for offset, words in zip(_offsets(pool), pieces, strict=True):
                row.store(_piece(pool), words, offset=offset)


def _flat(matrix: Global) -> jax.Ref:
    return cast(StandIn, matrix).part(0, ROWS * DIM)


def _rows(matrix: Global) -> list[Pointer]:
    """To a thread's first element in its top row and in its bottom one; see `tensor_core`."""
    thread = lanes.thread_index()
    return [matrix.at((thread >> 5 & 3) * 16 + (thread >> 2 & 7) + half, 2 * (thread & 3)) for half in (0, 8)]


def _piece(pool: Global) -> int:
    """Bytes that a thread moves at once: a pair of elements, unless they are float32 and may lie apart."""
    return pool.dtype.itemsize * (2 if pool.aligned else 1)


def _offsets(pool: Global) -> list[int]:
    """Of its pieces of a row."""
    columns = [octet + i for octet in range(0, DIM, 8) for i in ((0,) if pool.aligned else (0, 1))]
    return [column * cast(int, pool.strides[-1]) for column in columns]
