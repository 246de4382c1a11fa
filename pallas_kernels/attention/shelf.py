"""Where a segment's results wait to be joined, in global memory."""

import dataclasses
import itertools

from pallas_kernels.attention.softmax import Softmax
from pallas_kernels.attention.teams import THREADS, Team
from pallas_kernels.gpu import lanes, tensor_core
from pallas_kernels.gpu.floats import Floats
from pallas_kernels.gpu.memory import EVICT_FIRST, EVICT_LAST, Global, Pointer
from pallas_kernels.gpu.ptx import Value


@dataclasses.dataclass(frozen=True)
class Shelf:
    """Has a `Softmax` as `[2, heads]`, and then the sums as `[pieces, heads / 8, 128 threads, 4]`.

    The four are two columns of the top row and of the bottom, which the tensor cores leave in consecutive registers.
    L2 is asked to keep the sums until they are read, or the keys that stream by would push them out.
    """

    memory: Global
    team: Team
    first_piece: Value
    """From which this view counts them."""
    heads: Value | None = None
    """How many exist, if the others' sums are to be skipped."""

    @staticmethod
    def words(heads: int, pieces: int) -> int:
        return 2 * heads + pieces * (heads // 2 * THREADS)

    def store_softmax(self, softmax: Softmax) -> None:
        for i, by_head in enumerate(softmax):
            self.team.store_by_head(self.memory, i * self.team.heads, by_head)

    def load_softmax(self) -> Softmax:
        return Softmax(*(self.team.load_by_head(self.memory, i * self.team.heads) for i in range(2)))

    def _places(self, piece: int) -> list[tuple[Pointer, int, Value]]:
        """Of the thread's fours: a pointer, an offset, and whether it is kept."""
        words, firsts = self.team.words, itertools.cycle(self.team.own_heads[::2])
        start = self.words(self.team.heads, 0) + self.first_piece * (words * THREADS) + 4 * self.team.thread
        return [
            (self.memory.at(start), 4 * (piece * words + i) * THREADS, self.heads is None or head < self.heads)
            for i, head in zip(range(0, words, 4), firsts, strict=False)
        ]

    def store(self, piece: int, sums: Floats) -> None:
        halves = self.team.halves(sums)
        for i, (start, offset, is_kept) in enumerate(self._places(piece)):
            four = [half[2 * i + column] for half in halves for column in (0, 1)]
            start.store(16, four, offset=offset, where=is_kept, policy=EVICT_LAST)

    def load(self, piece: int, where: Value = True, *, in_halves: bool = False) -> Floats:
        """Zeros unless `where`."""
        words: list[Value] = []
        for start, offset, is_kept in self._places(piece):
            if in_halves and len(words) == self.team.words // 2:
                lanes.sync_warp()
            words += start.load(16, offset=offset, where=where & is_kept, other=0, policy=EVICT_FIRST)
        return self.team.from_halves(*tensor_core.by_half(words))
