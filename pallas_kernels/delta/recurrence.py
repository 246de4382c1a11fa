"""The delta rule on a state held in registers. Verify, commit and decode all run this, and so agree bit for bit.

Eight lanes share a row of the state, each with four of every 32 elements. What a token contributes is staged in
shared memory beforehand, so the loop over tokens has no barrier.

    element of K    0 .. 3   4 .. 7   ..   28 .. 31 | 32 .. 35   ..
    lane              0        1              7     |    0

    a staged token, in words    | q: 128 | k: 128 | v: 128 | beta, a head's decay, padding: 4 | each channel's decay |
"""

import dataclasses

import numpy as np

from pallas_kernels.delta.config import DIM, ROW_LANES, Config
from pallas_kernels.gpu import floats, lanes
from pallas_kernels.gpu.floats import Floats
from pallas_kernels.gpu.memory import Global, Pointer, Shared
from pallas_kernels.gpu.ptx import Value

Q, K, V, BETA = (i * DIM for i in range(4))
HEAD_DECAY, DECAY = BETA + 1, BETA + 4
"""Where a staged token keeps each of its parts."""

_RUNS = range(0, DIM, 4 * ROW_LANES)
_LINE_BYTES = 128

type Rows = list[Floats]


def token_words(per_channel: bool) -> int:
    return DECAY + DIM * per_channel


@dataclasses.dataclass(frozen=True)
class Staged:
    """A CTA's staged tokens."""

    memory: Shared
    per_channel: bool

    def __getitem__(self, token: Value) -> Shared:
        return self.memory + token * token_words(self.per_channel)


@dataclasses.dataclass(frozen=True)
class Share:
    """The elements of a head's state that one thread holds."""

    config: Config
    dtype: np.dtype
    first_row: Value
    lane: Value
    """Among those that share the rows."""

    @classmethod
    def of(cls, config: Config, dtype: np.dtype, part: Value, thread: Value) -> "Share":
        first_row = lanes.divide(part * config.threads + thread, ROW_LANES) * config.rows
        return cls(config, dtype, first_row, thread & (ROW_LANES - 1))

    def within(self, matrix: Global) -> Pointer:
        return matrix.base.advance(self.first_row * DIM + 4 * self.lane, self.dtype.itemsize)

    def _offsets(self, row: int) -> list[int]:
        return [(row * DIM + run) * self.dtype.itemsize for run in _RUNS]

    def prefetch(self, matrix: Global, where: Value) -> None:
        line = _LINE_BYTES // self.dtype.itemsize
        for start in range(0, self.config.rows * DIM, line * ROW_LANES):
            element = start + self.lane * line
            pointer = matrix.base.advance(self.first_row * DIM + element, self.dtype.itemsize)
            pointer.prefetch(where=where & (element < self.config.rows * DIM))

    def fetch(self, pointer: Pointer, where: Value) -> list[list[Value]]:
        """Apart from `widen`, so that other work can go between."""
        size = 4 * self.dtype.itemsize
        return [
            [word for offset in self._offsets(row) for word in pointer.load(size, offset=offset, where=where)]
            for row in range(self.config.rows)
        ]

    def widen(self, fetched: list[list[Value]]) -> Rows:
        return [floats.widen(words, self.dtype) for words in fetched]

    def store(self, pointer: Pointer, rows: Rows, where: Value) -> None:
        for row, values in enumerate(rows):
            for i, offset in enumerate(self._offsets(row)):
                words = floats.narrow(values[4 * i : 4 * i + 4], self.dtype)
                pointer.store(4 * self.dtype.itemsize, words, offset=offset, where=where)

    def _along_k(self, vector: Shared) -> Floats:
        return Floats([word for run in _RUNS for word in (vector + 4 * self.lane).load(run, 4)])

    def _partial_products(self, rows: Rows, vector: Floats) -> Floats:
        return floats.dots(rows, [vector] * len(rows), chains=2)

    def advance(self, rows: Rows, staged: Staged, index: Value) -> Rows:
        """`S = S * decay`, and then `S += beta * (v - S k) k^T`."""
        token = staged[index]
        decay = self._along_k(token + DECAY) if staged.per_channel else Floats(token.load(HEAD_DECAY))
        k, v = self._along_k(token + K), Floats(token.load(V + self.first_row, len(rows)))
        rows = [row * decay for row in rows]
        update = (v - floats.sum_lanes(self._partial_products(rows, k), ROW_LANES)) * Floats(token.load(BETA))
        return [floats.fma(k, update[i], row) for i, row in enumerate(rows)]

    def query(self, rows: Rows, token: Shared) -> Floats:
        """This lane's terms of the rows' outputs, for `write_outputs`."""
        return self._partial_products(rows, self._along_k(token + Q))

    def write_outputs(self, terms: Floats, outputs: Shared, where: Value) -> None:
        """Adds in the order of `sum_lanes`, but each exchange leaves a lane with only half of its rows.

        With four rows:

            lanes                    0 1      2 3      4 5      6 7
            after the first          rows 0 and 1      rows 2 and 3
            after the second         row 0    row 1    row 2    row 3
        """
        spare = ROW_LANES
        while (half := len(terms) // 2) > 0:
            spare //= 2
            upper, low, high = self.lane & spare != 0, terms[:half], terms[half:]
            terms = floats.pick(upper, high, low) + floats.pick(upper, low, high).shuffle_xor(spare)
        row, mine = self.first_row + lanes.divide(self.lane, spare), self.lane & (spare - 1) == 0
        outputs.store(row, *floats.sum_lanes(terms, spare).words, where=where & mine)
