"""Gathers rows from anywhere in global memory into a BF16 operand in shared memory. TMA cannot, on Hopper.

Eight lanes have a row, and each a chunk of eight channels in every piece of 64. A warpgroup has 16 rows at once.
"""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

from pallas_kernels.gpu import floats, lanes, memory, tensor_core
from pallas_kernels.gpu.floats import Floats
from pallas_kernels.gpu.memory import Pointer, Shared
from pallas_kernels.gpu.ptx import Value

TILE, PIECE = 64, 64
"""Keys that are multiplied at once, and channels that lie together."""
AT_ONCE = 16
_CHUNK, _LINE = 8, 128
_BF16, _F16, _E4M3 = map(np.dtype, (jnp.bfloat16, jnp.float16, jnp.float8_e4m3fn))
_ROW_WORDS = PIECE // 2

type Step = Callable[[], None]


@dataclasses.dataclass(frozen=True)
class Operand:
    """In the layout of `tiles.operand`: eight rows of a piece lie together, with their chunks XORed by the row."""

    start: Shared
    pieces: int

    @staticmethod
    def words(rows: int, pieces: int) -> int:
        return rows * pieces * _ROW_WORDS

    def chunk(self, row: Value, piece: int, chunk: Value) -> Shared:
        within = (row & 7) * _ROW_WORDS + 4 * (chunk ^ row & 7)
        return self.start + ((row >> 3) * self.words(8, self.pieces) + within) + self.words(8, piece)


class Run(NamedTuple):
    """Consecutive pieces of a row in global memory."""

    start: Pointer
    pieces: int
    is_fp8: bool = False


class Scales(NamedTuple):
    """Of a row's FP8 pieces."""

    start: Pointer
    size: int
    """In bytes."""
    by_piece: Callable[[list[Value]], Floats]


class Row(NamedTuple):
    exists: Value
    """If not, nothing is read, and the operand gets zeros."""
    runs: list[Run]
    scales: Scales | None = None

    def pieces(self, lane: Value, is_fp8: bool) -> list[tuple[int, Pointer, int]]:
        """Of one kind: each one's number, and the lane's chunk as a pointer and an offset."""
        found: list[tuple[int, Pointer, int]] = []
        size, firsts = 1 if is_fp8 else 2, itertools.accumulate((run.pieces for run in self.runs), initial=0)
        for run, first in zip(self.runs, firsts, strict=False):
            if run.is_fp8 == is_fp8:
                mine = run.start.advance(lane, _CHUNK * size)
                found += [(first + i, mine, i * PIECE * size) for i in range(run.pieces)]
        return found


def numbers(thread: Value, count: int) -> list[Value]:
    """Which of so many rows a warpgroup's thread has a share of."""
    return [first + (thread >> 3) for first in range(0, count, AT_ONCE)]


class _Fetched(NamedTuple):
    words: dict[int, list[Value]]
    """By piece."""
    scales: list[Value]


def _fetch(row: Row, lane: Value) -> _Fetched:
    words = {i: x.load(_CHUNK, offset=at, where=row.exists, other=0) for i, x, at in row.pieces(lane, is_fp8=True)}
    return _Fetched(words, row.scales.start.load(row.scales.size, where=row.exists, other=0) if row.scales else [])


def _widen(target: Operand, number: Value, lane: Value, row: Row, fetched: _Fetched) -> None:
    scales = row.scales.by_piece(fetched.scales) if row.scales else None
    for piece, words in fetched.words.items():
        if scales:
            pairs = (floats.widen(floats.widen_to_pairs(words, _E4M3, _F16), _F16) * scales[piece]).pack()
        else:
            pairs = floats.widen_to_pairs(words, _E4M3, _BF16)
        target.chunk(number, piece, lane).store(0, *pairs)


def _start_copies(target: Operand, number: Value, lane: Value, row: Row) -> None:
    if not (pieces := row.pieces(lane, is_fp8=False)):
        return
    places = [target.chunk(number, piece, lane) for piece, _, _ in pieces]
    for place, (_, source, offset) in zip(places, pieces, strict=True):
        place.copy_from(0, source, 2 * _CHUNK, offset=offset, where=row.exists)

    @pl.when(lanes.pick(row.exists, 0, 1) == 1)
    def clear() -> None:
        for place in places:
            place.store(0, 0, 0, 0, 0)


def prefetch(row: Row, half: Value) -> None:
    """Into L2. Two threads have a half of each run."""
    for run in row.runs:
        size = run.pieces * PIECE // (2 if run.is_fp8 else 1)
        for offset in range(0, size, _LINE):
            run.start.advance(half, size).prefetch(offset=offset, where=row.exists)
    if row.scales:
        row.scales.start.prefetch(where=row.exists)


def _nothing() -> None:
    pass


def gather(
    target: Operand,
    thread: Value,
    rows: Sequence[Row],
    in_flight: int,
    claim: Step = _nothing,
    meanwhile: Step = _nothing,
) -> None:
    """`rows` are those of `numbers`. Once the warpgroup has met, the tensor cores may read them.

    FP8 passes through registers, `in_flight` rows at a time. The first are on their way before `claim` waits until the
    target is free. `meanwhile` runs before anything is awaited.
    """
    lane, numbered = thread & 7, list(zip(numbers(thread, AT_ONCE * len(rows)), rows, strict=True))
    for turn, batch in enumerate(itertools.batched(numbered, in_flight)):
        fetched = [_fetch(row, lane) for _, row in batch]
        if not turn:
            claim()
            for number, row in numbered:
                _start_copies(target, number, lane, row)
            memory.commit_copies()
            meanwhile()
        for (number, row), x in zip(batch, fetched, strict=True):
            _widen(target, number, lane, row, x)
    memory.await_copies(0)
    tensor_core.publish_operand()
