"""Gathers rows from anywhere in global memory into a BF16 operand in shared memory. TMA cannot, on Hopper.

Eight lanes have a row, and each copies 16 bytes of every 128.
"""

import dataclasses
import itertools
from typing import NamedTuple

from jax.experimental import pallas as pl

from pallas_kernels.gpu import lanes, memory
from pallas_kernels.gpu.memory import Pointer, Shared
from pallas_kernels.gpu.ptx import Value

TILE, PIECE = 64, 64
"""Keys that are multiplied at once, and channels that lie together."""
LANES, PART_BYTES = 8, 16
LINE_BYTES = LANES * PART_BYTES
_ROW_WORDS = PIECE // 2


@dataclasses.dataclass(frozen=True)
class Operand:
    """In the layout of `tiles.operand`: eight rows of a piece lie together, with their chunks XORed by the row."""

    start: Shared
    pieces: int

    @staticmethod
    def words(rows: int, pieces: int) -> int:
        return rows * pieces * _ROW_WORDS

    def chunk(self, row: Value, piece: Value, chunk: Value) -> Shared:
        within = (row & 7) * _ROW_WORDS + 4 * (chunk ^ row & 7)
        return self.start + ((row >> 3) * self.words(8, self.pieces) + within) + self.words(8, 1) * piece


class Run(NamedTuple):
    """Consecutive pieces of a row in global memory."""

    start: Pointer
    pieces: int
    is_fp8: bool = False


class Scales(NamedTuple):
    """Of a row's FP8: a float32 for every two pieces, or a byte of exponent for each."""

    start: Pointer
    are_exponents: bool


class Part(NamedTuple):
    """A lane's 16 bytes of 128: of one piece of BF16, or of two of FP8."""

    piece: int
    start: Pointer
    offset: int
    is_wanted: Value
    """Not if it lies past an odd number of pieces."""


class Row(NamedTuple):
    exists: Value
    """If not, nothing is read, and the operand gets zeros."""
    runs: list[Run]
    scales: Scales | None = None

    def parts(self, lane: Value, is_fp8: bool) -> list[Part]:
        """Of one kind."""
        found: list[Part] = []
        each, firsts = 1 + is_fp8, itertools.accumulate((run.pieces for run in self.runs), initial=0)
        for run, first in zip(self.runs, firsts, strict=False):
            for i in range(0, run.pieces, each) if run.is_fp8 == is_fp8 else ():
                is_wanted = i + each <= run.pieces or lane < LANES // 2
                found.append(Part(first + i, run.start.advance(lane, PART_BYTES), i // each * LINE_BYTES, is_wanted))
        return found

    def prefetch(self, lane: Value) -> None:
        """A run may begin anywhere in a line."""
        for start, pieces, is_fp8 in self.runs:
            size = pieces * PIECE * (1 if is_fp8 else 2)
            start.advance(lanes.least(lane * LINE_BYTES, size - 1)).prefetch(where=self.exists)


def numbers(thread: Value, threads: int, count: int) -> list[Value]:
    """Which of so many rows the thread has a share of."""
    return [first + (thread >> 3) for first in range(0, count, threads // LANES)]


def start_parts(places: list[Shared], parts: list[Part], exists: Value) -> None:
    for place, part in zip(places, parts, strict=True):
        place.copy_from(0, part.start, PART_BYTES, offset=part.offset, where=exists & part.is_wanted)

    @pl.when(bool(parts) and lanes.pick(exists, 0, 1) == 1)
    def clear() -> None:
        for place, part in zip(places, parts, strict=True):
            place.store(0, 0, 0, 0, 0, where=part.is_wanted)


def start_copies(target: Operand, thread: Value, numbers: list[Value], rows: list[Row]) -> None:
    """Of their BF16, as one set."""
    for number, row in zip(numbers, rows, strict=True):
        parts = row.parts(thread & 7, is_fp8=False)
        start_parts([target.chunk(number, part.piece, thread & 7) for part in parts], parts, row.exists)
    memory.commit_copies()
