"""The kernel for any GPU. One warpgroup gathers a tile, and then multiplies it with `mma`, so nothing overlaps.

Shared memory, for the latent cache:
    keys       72 KiB
    queries    18 KiB
    weights    2 KiB
"""

import dataclasses
import functools
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np

from pallas_kernels.attention import lists, roles
from pallas_kernels.attention.gather import Gatherer, Stage
from pallas_kernels.attention.lists import Lists
from pallas_kernels.attention.roles import Adder, Common, Scorer
from pallas_kernels.attention.rows import TILE, Operand
from pallas_kernels.attention.teams import THREADS, Team
from pallas_kernels.attention.work import FEW_HEADS, Job, Work
from pallas_kernels.gpu import lanes, memory, tensor_core
from pallas_kernels.gpu.floats import Floats
from pallas_kernels.gpu.kernel import Cta
from pallas_kernels.gpu.memory import Shared
from pallas_kernels.gpu.ptx import Value

_BF16 = np.dtype(jnp.bfloat16)

type _Fours = Callable[[Value], list[Value]]


def shared_words(of: Lists, heads: int = FEW_HEADS) -> dict[str, int]:
    return dict(
        keys=Operand.words(TILE, lists.pieces(of)),
        queries=Operand.words(heads, of.key_pieces),
        weights=Operand.words(heads, 1),
        notes=TILE + roles.note_words(heads),
    )


def attend(cta: Cta, *, work: Work) -> None:
    shared, of, team = cta.shared, work.lists, Team.of(work.config.heads, cta.thread)
    queries, weights, mailbox = Operand(shared.queries, of.key_pieces), Operand(shared.weights, 1), _Mailbox(team)
    products = _Products(of, Operand(shared.keys, lists.pieces(of)), queries, weights, shared.notes)
    common = Common(work, cta.index, products, queries, weights, shared.notes + TILE, mailbox, mailbox)
    work.play(cta.index, [Scorer(common, team), Adder(common, team, 0, len(of.value_pieces))])


@dataclasses.dataclass(frozen=True)
class _Mailbox:
    """From a team to itself, which has met since it read the last message, in gathering or in closing."""

    team: Team

    def claim(self) -> None:
        pass

    def post(self) -> None:
        self.team.sync()

    collect = release = claim


@dataclasses.dataclass(frozen=True)
class _Products:
    of: Lists
    keys: Operand
    queries: Operand
    weights: Operand
    exist: Shared

    def _multiply(self, team: Team, by_head: Operand, other: _Fours) -> Floats:
        """`other` has 64 rows."""
        heads = functools.partial(_fours, team, by_head, by_head.pieces)
        left, right = (other, heads) if team.keys_are_tall else (heads, other)
        top, bottom = left(team.top), left(team.top + 8)
        octets = [tensor_core.dot(top, bottom, right((team.top & 7) + i), _BF16) for i in range(0, team.heads, 8)]
        return team.from_halves(*([word for octet in octets for word in octet[half]] for half in (0, 1)))

    def logits(self, team: Team, job: Job, tile: Value, turn: Value) -> tuple[Floats, Shared]:
        Gatherer(job, team.afresh().thread, THREADS).fill(tile, None, Stage(self.keys, self.exist, team.sync))
        memory.await_copies(0)
        team.sync()
        keys = functools.partial(_fours, team, self.keys, self.of.key_pieces)
        return self._multiply(team, self.queries, keys), self.exist

    def _column(self, team: Team, piece: int, channel: Value) -> list[Value]:
        """One channel of the keys that `_fours` deals to the lane."""
        selector = lanes.pick(channel & 1 == 0, lanes.LOW_HALVES, lanes.HIGH_HALVES)
        keys = [8 * (team.thread & 3) + (first + i) for first in (0, TILE // 2) for i in range(8)]
        words = [self.keys.chunk(key, piece, channel >> 3).load(channel >> 1 & 3)[0] for key in keys]
        return [lanes.permute_bytes(a, b, selector) for a, b in zip(words[::2], words[1::2], strict=True)]

    def add_values(self, team: Team, turn: Value, first_piece: Value, sums: list[Floats]) -> list[Floats]:
        team = team.afresh()
        return [
            before + self._multiply(team, self.weights, functools.partial(self._column, team, piece))
            for piece, before in zip(self.of.value_pieces, sums, strict=True)
        ]


def _fours(team: Team, operand: Operand, pieces: int, row: Value) -> list[Value]:
    """A quad's row, dealt to its lanes by chunks. A product's terms may come in any order that both sides share."""
    lane = team.afresh().thread & 3
    chunks = [operand.chunk(row, piece, lane + i) for piece in range(pieces) for i in (0, 4)]
    return [word for chunk in chunks for word in chunk.load(0, 4)]
