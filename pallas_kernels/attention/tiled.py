"""Hopper's kernel. Producers gather tiles into a ring of stages, and one or two teams multiply them with `wgmma`.

The products and barriers are stock Pallas. What lies between them is per thread, and shared with `plain`, which the
interpreter runs in this kernel's place.

Shared memory, for the latent cache:
    keys       72 KiB for each of two stages
    queries    18 KiB for every 16 heads, and 2 KiB of weights
    shelf      36 KiB, for 16 heads

A decode step of few heads is bound by memory. All else is bound by shared memory, from which each team reads every key
twice.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.attention import lists, work
from pallas_kernels.attention.lists import Lists
from pallas_kernels.attention.rows import PIECE, TILE, Operand
from pallas_kernels.attention.softmax import THREADS, Shelf, Team
from pallas_kernels.attention.work import FEW_HEADS, Config, Consumer, Job, Work
from pallas_kernels.gpu import accumulators, lanes, tiles
from pallas_kernels.gpu.accumulators import Accumulator
from pallas_kernels.gpu.floats import Floats
from pallas_kernels.gpu.memory import Shared
from pallas_kernels.gpu.ptx import Value, address_of

_BF16 = np.dtype(jnp.bfloat16)
_NARROW = 4
"""So many pieces leave room for more stages."""
_IN_FLIGHT = 4
"""See `rows.gather`."""


class Roles(NamedTuple):
    stages: int
    producers: int
    """One, or one for each stage."""
    registers: tuple[int, int] | None
    """Of a producer's thread and of a team's."""


def is_narrow(of: Lists) -> bool:
    return lists.pieces(of) <= _NARROW


def roles(config: Config, of: Lists) -> Roles:
    if config.is_paired:
        return Roles(stages=2, producers=1, registers=None)
    if config.teams > 1:
        return Roles(stages=2, producers=1, registers=(56, 224))
    if is_narrow(of):
        return Roles(stages=3, producers=3, registers=None)
    if config.heads > FEW_HEADS:  # Its team needs all the registers that a thread can have.
        return Roles(stages=2, producers=1, registers=None)
    return Roles(stages=2, producers=2, registers=(152, 200))


def has_own_shelf(config: Config, of: Lists) -> bool:
    return not config.is_split and (config.heads * config.teams <= FEW_HEADS or is_narrow(of))


def shared(config: Config, of: Lists) -> dict[str, object]:
    stages, (heads, teams) = roles(config, of).stages, (config.heads, config.teams)
    shelf = plgpu.SMEM((teams * Shelf.words(heads, len(of.value_pieces)),), jnp.int32)
    return dict(
        keys=tiles.Gathered((stages, TILE, lists.pieces(of) * PIECE), _BF16),
        queries=tiles.Gathered((teams, heads, of.key_pieces * PIECE), _BF16),
        weights=tiles.Gathered((teams, heads, TILE), _BF16),
        notes=plgpu.SMEM((stages * TILE + teams * Team.exchange_words(heads),), jnp.int32),
        filled=plgpu.Barrier(num_barriers=stages),
        read=plgpu.Barrier(num_arrivals=teams, num_barriers=stages),
    ) | (dict(shelf=shelf) if has_own_shelf(config, of) else {})


def attend_in_tiles(warpgroup: tiles.Warpgroup, *, work: Work) -> None:
    ring = _Ring(warpgroup, work, roles(work.config, work.lists))
    warpgroup.await_previous_kernel()
    lax.cond(warpgroup.index < work.config.teams, ring.consume, ring.produce)


def _words(ref: Any) -> Shared:
    return Shared(address_of(ref, writes=True)[0])


def _operand(views: tiles.Views, index: Value) -> Operand:
    _, count, width = views.for_wgmma.shape
    return Operand(_words(views.for_copies) + index * Operand.words(count, width // PIECE), width // PIECE)


@dataclasses.dataclass(frozen=True)
class _Ring:
    """Also a `work.Products`."""

    warpgroup: tiles.Warpgroup
    work: Work
    roles: Roles

    def _stage(self, turn: Value) -> Value:
        return turn - lanes.divide(turn, self.roles.stages) * self.roles.stages

    def _exist(self, stage: Value) -> Shared:
        return _words(self.warpgroup.shared.notes) + stage * TILE

    def produce(self) -> None:
        shared, (stages, producers, registers) = self.warpgroup.shared, self.roles
        if registers:
            plgpu.set_max_registers(registers[0], action="decrease")
        thread = lanes.thread_index() & THREADS - 1

        def send(job: Job, tile: Value, turn: Value) -> Value:
            def claim() -> None:
                pl.when(turn >= stages)(lambda: plgpu.barrier_wait(shared.read.at[stage]))

            stage = self._stage(turn)
            keys, ahead = _operand(shared.keys, stage), producers * self.work.prefetches
            work.gather_tile(job, tile, thread, keys, self._exist(stage), _IN_FLIGHT, claim, ahead)
            plgpu.barrier_arrive(shared.filled.at[stage])
            return turn + producers

        def take(job: Job, turns: tuple[Value, Value]) -> tuple[Value, Value]:
            """The turn of the job's first tile, and this producer's next."""
            first, mine = turns
            mine = lanes.repeat(job.first + mine - first, job.stop, producers, lambda *x: send(job, *x), mine)
            return first + job.stop - job.first, mine

        turns: tuple[Value, Value] = lanes.ZERO, self.warpgroup.index - self.work.config.teams
        self.work.for_each_job(self.warpgroup.cta, take, turns)

    def consume(self) -> None:
        shared, index, heads = self.warpgroup.shared, self.warpgroup.index, self.work.config.heads
        if self.roles.registers:
            plgpu.set_max_registers(self.roles.registers[1], action="increase")
        exchange = self._exist(self.roles.stages) + index * Team.exchange_words(heads)
        team, shelf = Team(heads, index, lanes.thread_index() & THREADS - 1, exchange), None
        if has_own_shelf(self.work.config, self.work.lists):
            shelf = _words(shared.shelf) + index * Shelf.words(heads, len(self.work.lists.value_pieces))
        queries, weights = _operand(shared.queries, index), _operand(shared.weights, index)
        Consumer(self.work, team, self, queries, weights, shelf, self.warpgroup.cta).run()

    def _keys(self, turn: Value, pieces: range) -> Any:
        channels = pl.ds(pieces.start * PIECE, len(pieces) * PIECE)
        return self.warpgroup.shared.keys.for_wgmma.at[self._stage(turn), :, channels]

    def _product(self, left: Any, right: tiles.Views, start: jax.Array | None = None) -> list[list[Value]]:
        def multiply(sums: Accumulator) -> jax.Array:
            if start is not None:
                sums.write(start)
            index = lanes.shuffle(self.warpgroup.index, 0)  # See `Team.afresh`.
            sums.add(left, right.for_wgmma.at[index], transposed=True)
            return sums.read()

        return tiles.registers(accumulators.scoped(self.warpgroup, multiply, [(left.shape[0], self.work.config.heads)]))

    def logits(self, job: Job, tile: Value, turn: Value) -> tuple[Floats, Shared]:
        shared = self.warpgroup.shared
        plgpu.barrier_wait(shared.filled.at[self._stage(turn)])
        top, bottom = self._product(self._keys(turn, range(self.work.lists.key_pieces)), shared.queries)
        return Floats(top + bottom), self._exist(self._stage(turn))

    def add_values(self, turn: Value, sums: list[Floats]) -> list[Floats]:
        shared, each = self.warpgroup.shared, len(sums[0]) // 2
        halves = [[word for x in sums for word in x.words[first : first + each]] for first in (0, each)]
        start = tiles.from_registers(halves, len(sums) * PIECE)
        top, bottom = self._product(self._keys(turn, self.work.lists.value_pieces).T, shared.weights, start)
        plgpu.barrier_arrive(shared.read.at[self._stage(turn)])
        return [Floats(top[i : i + each] + bottom[i : i + each]) for i in range(0, len(top), each)]
