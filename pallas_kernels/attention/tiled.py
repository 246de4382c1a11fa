"""Hopper's kernel. Producers gather tiles into a ring of stages, which a scorer and its adders multiply with `wgmma`.

The products and barriers are stock Pallas. What lies between them is per thread, and shared with `plain`, which the
interpreter runs in this kernel's place.

Shared memory, for the latent cache:
    keys       72 KiB for each of two stages
    queries    18 KiB for every 16 heads, and 2 KiB of weights
    tray       32 KiB of FP8, with up to 32 heads

A large decode step of few heads is bound by memory, and a small one by how fast a multiprocessor fills a stage. With 64
heads a stage is gathered, scored and added in turn, and there is room for only two.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.attention import lists, roles
from pallas_kernels.attention.gather import EarlyGatherer, Gatherer, Stage
from pallas_kernels.attention.lists import Lists
from pallas_kernels.attention.roles import Adder, Common, Scorer
from pallas_kernels.attention.rows import PIECE, TILE, Operand
from pallas_kernels.attention.teams import THREADS, Team
from pallas_kernels.attention.work import FEW_HEADS, Config, Job, Work
from pallas_kernels.gpu import accumulators, lanes, memory, tensor_core, tiles
from pallas_kernels.gpu.accumulators import Accumulator
from pallas_kernels.gpu.floats import Floats
from pallas_kernels.gpu.memory import Shared
from pallas_kernels.gpu.ptx import Value, address_of

_BF16 = np.dtype(jnp.bfloat16)
_NARROW = 4
"""So many pieces leave room for more stages."""
_REGISTERS = 512
"""For one thread of each warpgroup, together."""
_WIDEST = 2
"""Pieces in one product. The assembler refuses an instruction that needs more registers than a thread starts with."""
_TILE_MICROSECONDS, _PHASES = 2, 16
"""About what a tile of 64 heads takes, and at how many points of a segment CTAs start."""
_WORTH_A_PAUSE = 6
"""So many jobs for each CTA."""


class Crew(NamedTuple):
    """The warpgroups beside the scorer."""

    stages: int
    producers: int
    """One, or one for each stage: a barrier's phase says too little for any to skip a turn of it."""
    adders: int
    registers: tuple[int, int, int] | None = None
    """Of a producer's thread, the scorer's, and an adder's."""
    has_trays: bool = False
    """See `EarlyGatherer`."""
    gang: int = 1
    """The warpgroups of a producer."""

    @property
    def warpgroups(self) -> int:
        return self.adders + 1 + self.producers * self.gang


def is_narrow(of: Lists) -> bool:
    return lists.pieces(of) <= _NARROW


def crew(config: Config, of: Lists) -> Crew:
    if config.is_paired:
        return Crew(stages=2, producers=1, adders=1)
    if is_narrow(of) and of.is_fp8 and config.is_split:
        return Crew(stages=2, producers=2, adders=1, has_trays=True, gang=2)
    if is_narrow(of):
        return Crew(stages=3, producers=3, adders=1, has_trays=of.is_fp8)
    has_trays = of.is_fp8 and config.heads < TILE
    if has_trays and (config.is_split or config.heads == FEW_HEADS):  # The sums leave room for one more warpgroup.
        return Crew(stages=2, producers=1, adders=2, registers=(72, 80, 128), has_trays=True, gang=2)
    return Crew(stages=2, producers=1, adders=2, registers=(96, 80, 168), has_trays=has_trays)


def shelves_totals(config: Config) -> bool:
    """They would fill half of the multiprocessor's registers, as the running sums do."""
    return config.heads == TILE and not config.is_split


def shared(config: Config, of: Lists) -> dict[str, object]:
    (stages, producers, adders, _, has_trays, gang), heads = crew(config, of), config.heads
    trays = dict(trays=plgpu.SMEM((producers * EarlyGatherer.tray_words(of),), jnp.int32)) if has_trays else {}
    return dict(
        keys=tiles.Gathered((stages, TILE, lists.pieces(of) * PIECE), _BF16),
        queries=tiles.Gathered((1, heads, of.key_pieces * PIECE), _BF16),
        weights=tiles.Gathered((1, heads, TILE), _BF16),
        **trays,
        notes=plgpu.SMEM((stages * TILE + roles.note_words(heads),), jnp.int32),
        filled=plgpu.Barrier(num_arrivals=gang * (1 if of.is_fp8 else 2), num_barriers=stages),
        read=plgpu.Barrier(num_arrivals=adders, num_barriers=stages),
        posted=plgpu.Barrier(num_barriers=2),
        released=plgpu.Barrier(num_arrivals=adders, num_barriers=2),
    )


def attend_in_tiles(warpgroup: tiles.Warpgroup, *, work: Work) -> None:
    ring = _Ring(warpgroup, work, crew(work.config, work.lists))
    index, adders = warpgroup.index, ring.crew.adders
    lax.cond(index < adders, ring.add, lambda: lax.cond(index == adders, ring.score, ring.produce))


def _words(ref: Any) -> Shared:
    return Shared(address_of(ref, writes=True)[0])


def _operand(views: tiles.Views, index: Value = 0) -> Operand:
    _, count, width = views.for_wgmma.shape
    return Operand(_words(views.for_copies) + index * Operand.words(count, width // PIECE), width // PIECE)


def _afresh(only: tiles.Views, turn: Value) -> Any:
    """By an index that the assembler cannot see is 0, or it would hold every descriptor in a register throughout."""
    return only.for_wgmma.at[lanes.shuffle(turn, 0) >> 31]


class _Product(NamedTuple):
    left: Any
    right: Any
    start: list[Floats]
    """What it is added to, if anything."""


@dataclasses.dataclass(frozen=True)
class _Mailbox:
    posted: Any
    released: Any

    def claim(self) -> None:
        plgpu.barrier_wait(self.released)

    def post(self) -> None:
        plgpu.barrier_arrive(self.posted)

    def collect(self) -> None:
        plgpu.barrier_wait(self.posted)

    def release(self) -> None:
        plgpu.barrier_arrive(self.released)


@dataclasses.dataclass(frozen=True)
class _Ring:
    """Also a `roles.Products`."""

    warpgroup: tiles.Warpgroup
    work: Work
    crew: Crew

    def _stage(self, turn: Value) -> Value:
        return tiles.place_in_ring(turn, self.crew.stages)

    def _exist(self, stage: Value) -> Shared:
        return _words(self.warpgroup.shared.notes) + stage * TILE

    def _enter(self, role: int) -> Team:
        if self.crew.registers:
            count, at_first = self.crew.registers[role], _REGISTERS // self.crew.warpgroups
            plgpu.set_max_registers(count, action="increase" if count > at_first else "decrease")
        return Team.of(self.work.config.heads, lanes.thread_index() & THREADS - 1)

    def _common(self) -> Common:
        shared = self.warpgroup.shared
        of_tile, of_segment = (_Mailbox(shared.posted.at[i], shared.released.at[i]) for i in range(2))
        places = _operand(shared.queries), _operand(shared.weights), self._exist(self.crew.stages)
        return Common(self.work, self.warpgroup.cta, self, *places, of_tile, of_segment)

    def produce(self) -> None:
        shared, (stages, producers, adders, _, has_trays, gang) = self.warpgroup.shared, self.crew
        place = self.warpgroup.index - (adders + 1)
        index, threads = lanes.divide(place, gang), gang * THREADS
        thread = (place - index * gang) * THREADS + self._enter(0).thread

        def send(gatherer: Gatherer, tile: Value, state: tuple[Value, Any]) -> tuple[Value, Any]:
            def claim() -> None:
                pl.when(turn >= stages)(lambda: plgpu.barrier_wait(shared.read.at[stage]))

            turn, begun = state
            keys, exist = _operand(shared.keys, stage := self._stage(turn)), self._exist(stage)
            begun = gatherer.fill(tile, begun, Stage(keys, exist, claim))
            (plgpu.barrier_arrive if self.work.lists.is_fp8 else tiles.arrive_twice)(shared.filled.at[stage])
            return turn + producers, begun

        def take(job: Job, turns: tuple[Value, Value]) -> tuple[Value, Value]:
            """The turn of the job's first tile, and this producer's next."""
            (first, mine), gatherer = turns, Gatherer(job, thread, threads)
            if has_trays:
                tray = _words(shared.trays) + index * EarlyGatherer.tray_words(self.work.lists)
                gatherer = EarlyGatherer(job, thread, threads, tray, producers)
            tile = job.first + mine - first
            state = mine, gatherer.begin(tile)
            mine, _ = lanes.repeat(tile, job.stop, producers, functools.partial(send, gatherer), state)
            return first + job.stop - job.first, mine

        if shelves_totals(self.work.config) and not is_narrow(self.work.lists):
            self._fall_out_of_step()
        turns: tuple[Value, Value] = lanes.ZERO, index
        self.work.for_each_job(self.warpgroup.cta, take, turns, hinting=thread)
        memory.await_copies(0)

    def _fall_out_of_step(self) -> None:
        """Or all CTAs would end their segments together, and queue for L2 with their shelves."""
        work = self.work

        @pl.when(work.wholes >= _WORTH_A_PAUSE * work.ctas)
        def pause() -> None:
            lanes.await_previous_kernel()
            phase = self.warpgroup.cta & _PHASES - 1
            microseconds = lanes.divide(phase * work.tiles_each * _TILE_MICROSECONDS, _PHASES)
            lanes.for_each(0, microseconds)(lambda _: pl.delay(1000))

    def score(self) -> None:
        team = self._enter(1)
        self.work.play(self.warpgroup.cta, [Scorer(self._common(), team)])

    def add(self) -> None:
        team, common, pieces = self._enter(2), self._common(), len(self.work.lists.value_pieces) // self.crew.adders
        common.of_tile.release()
        common.of_segment.release()
        index = lanes.shuffle(self.warpgroup.index, 0) if self.crew.adders > 1 else 0
        self.work.play(self.warpgroup.cta, [Adder(common, team, index * pieces, pieces)])

    def _keys(self, turn: Value, first: Value, pieces: int) -> Any:
        return self.warpgroup.shared.keys.for_wgmma.at[self._stage(turn), :, pl.ds(first * PIECE, pieces * PIECE)]

    def _multiply(self, team: Team, products: list[_Product]) -> list[Floats]:
        """For each 64 keys or channels."""

        def multiply(*sums: Accumulator) -> list[jax.Array]:
            for x, (left, _, start) in zip(sums, products, strict=True):
                if start:
                    halves = [[word for piece in start for word in team.halves(piece)[half]] for half in (0, 1)]
                    x.write(tiles.from_registers(halves, left.shape[0]))
            for x, (left, right, _) in zip(sums, products, strict=True):
                x.add(left, right)
            return [x.read() for x in sums]

        shapes, each = [(x.left.shape[0], x.right.shape[1]) for x in products], team.words // 2
        return [
            team.from_halves(top[i : i + each], bottom[i : i + each])
            for top, bottom in map(tiles.registers, accumulators.scoped(self.warpgroup, multiply, shapes))
            for i in range(0, len(top), each)
        ]

    def logits(self, team: Team, job: Job, tile: Value, turn: Value) -> tuple[Floats, Shared]:
        shared = self.warpgroup.shared
        plgpu.barrier_wait(shared.filled.at[self._stage(turn)])
        tensor_core.publish_operand()  # For the producer, whose copies may have landed after it went on.
        keys, queries = self._keys(turn, 0, self.work.lists.key_pieces), _afresh(shared.queries, turn)
        left, right = (keys, queries.T) if team.keys_are_tall else (queries, keys.T)
        (logits,) = self._multiply(team, [_Product(left, right, [])])
        return logits, self._exist(self._stage(turn))

    def add_values(self, team: Team, turn: Value, first_piece: Value, sums: list[Floats]) -> list[Floats]:
        first, weights = self.work.lists.value_pieces.start + first_piece, _afresh(self.warpgroup.shared.weights, turn)
        if team.keys_are_tall:
            products = [_Product(self._keys(turn, first, len(sums)).T, weights.T, sums)]
        else:
            starts = range(0, len(sums), _WIDEST)
            products = [_Product(weights, self._keys(turn, first + i, _WIDEST), sums[i : i + _WIDEST]) for i in starts]
        sums = self._multiply(team, products)
        plgpu.barrier_arrive(self.warpgroup.shared.read.at[self._stage(turn)])
        return sums
