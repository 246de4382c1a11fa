"""The kernel for any GPU. One warpgroup gathers a tile, and then multiplies it with `mma`, so nothing overlaps.

Shared memory, for the latent cache:
    keys       72 KiB
    queries    18 KiB
    weights    2 KiB
"""

import dataclasses

import jax.numpy as jnp
import numpy as np

from pallas_kernels.attention import lists, work
from pallas_kernels.attention.lists import Lists
from pallas_kernels.attention.rows import TILE, Operand
from pallas_kernels.attention.softmax import Team
from pallas_kernels.attention.work import FEW_HEADS, Consumer, Job, Work
from pallas_kernels.gpu import lanes, tensor_core
from pallas_kernels.gpu.floats import Floats
from pallas_kernels.gpu.kernel import Cta
from pallas_kernels.gpu.memory import Shared
from pallas_kernels.gpu.ptx import Value

_BF16 = np.dtype(jnp.bfloat16)
_IN_FLIGHT = 2


def shared_words(of: Lists) -> dict[str, int]:
    return dict(
        keys=Operand.words(TILE, lists.pieces(of)),
        queries=Operand.words(FEW_HEADS, of.key_pieces),
        weights=Operand.words(FEW_HEADS, 1),
        notes=TILE + Team.exchange_words(FEW_HEADS),
    )


def attend(cta: Cta, *, work: Work) -> None:
    shared, of = cta.shared, work.lists
    team = Team(FEW_HEADS, 0, cta.thread, shared.notes + TILE)
    queries, weights = Operand(shared.queries, of.key_pieces), Operand(shared.weights, 1)
    products = _Products(team, of, Operand(shared.keys, lists.pieces(of)), queries, weights, shared.notes)
    lanes.await_previous_kernel()
    Consumer(work, team, products, queries, weights, None, cta.index).run()


@dataclasses.dataclass(frozen=True)
class _Products:
    team: Team
    of: Lists
    keys: Operand
    queries: Operand
    weights: Operand
    exist: Shared

    def _fours(self, operand: Operand, row: Value, pieces: int) -> list[Value]:
        """A quad's row, dealt to its lanes by chunks. A product's terms may come in any order that both sides share."""
        lane = self.team.afresh().thread & 3
        chunks = [operand.chunk(row, piece, lane + i) for piece in range(pieces) for i in (0, 4)]
        return [word for chunk in chunks for word in chunk.load(0, 4)]

    def _by_head(self, operand: Operand) -> list[list[Value]]:
        return [self._fours(operand, (self.team.top & 7) + octet, operand.pieces) for octet in range(0, FEW_HEADS, 8)]

    def _multiply(self, halves: list[list[Value]], by_head: list[list[Value]]) -> Floats:
        octets = [tensor_core.dot(halves[0], halves[1], right, _BF16) for right in by_head]
        return Floats([word for half in (0, 1) for octet in octets for word in octet[half]])

    def logits(self, job: Job, tile: Value, turn: Value) -> tuple[Floats, Shared]:
        work.gather_tile(job, tile, self.team.afresh().thread, self.keys, self.exist, _IN_FLIGHT, self.team.sync)
        self.team.sync()
        keys = [self._fours(self.keys, self.team.top + half, self.of.key_pieces) for half in (0, 8)]
        return self._multiply(keys, self._by_head(self.queries)), self.exist

    def _column(self, piece: int, channel: Value) -> list[Value]:
        """One channel of the keys that `_fours` deals to the lane."""
        selector = lanes.pick(channel & 1 == 0, lanes.LOW_HALVES, lanes.HIGH_HALVES)
        keys = [8 * (self.team.thread & 3) + (first + i) for first in (0, TILE // 2) for i in range(8)]
        words = [self.keys.chunk(key, piece, channel >> 3).load(channel >> 1 & 3)[0] for key in keys]
        return [lanes.permute_bytes(a, b, selector) for a, b in zip(words[::2], words[1::2], strict=True)]

    def add_values(self, turn: Value, sums: list[Floats]) -> list[Floats]:
        weights, top = self._by_head(self.weights), self.team.afresh().top
        return [
            before + self._multiply([self._column(piece, channel) for channel in (top, top + 8)], weights)
            for piece, before in zip(self.of.value_pieces, sums, strict=True)
        ]
