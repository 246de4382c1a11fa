"""The scoring kernel for FP8 pages on Hopper, in Pallas's tiles. A score has the same bits as in the gathering scorers.

A CTA has its own stretches of the groups' tiles (`schedule`), and its warpgroups have two roles:

    the producer    finds each stretch, and has TMA copy its group's queries, and then its keys a chunk at a time
    a consumer      multiplies tiles with its part of the group's rows, and sums and writes the products (`tile_output`)

So the keys of the next stretch arrive while this one is scored, and one copy of a tile serves all of a group's rows.

Shared memory, with the figures for prefill:
    keys, scales    a ring of chunks                                       132 KiB
    present         for each of them, a bit for each tile that exists
    queries         a ring of groups                                        96 KiB
    notes           for each of them, its `_Note`
    sums            for `Crew`
Each place in a ring has two barriers: for its contents having arrived, and for every consumer having read them.

Decode is bound by memory, and prefill by instruction issue, with the tensor cores close behind.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import scalars, tables
from pallas_kernels.gpu import lanes, tiles
from pallas_kernels.gpu.memory import Global, Shared
from pallas_kernels.gpu.ptx import Value, address_of
from pallas_kernels.gpu.pytree import pytree, static
from pallas_kernels.gpu.tiles import Warpgroup
from pallas_kernels.groups import Group, Groups
from pallas_kernels.schedule import Crew, Fold, Job, Schedule, Stretch
from pallas_kernels.scoring import tile_output
from pallas_kernels.scoring.context import Context
from pallas_kernels.scoring.slab import Slab
from pallas_kernels.scoring.stream import THREADS, TILE
from pallas_kernels.scoring.tile_config import NOTE_WORDS, SCALE_ROWS, TileConfig


@pytree
class TiledCache:
    pages: jax.Ref
    """`[(layers,) pages, rows, 128]`: a row for each key, and then the scales."""
    page_size: int = static()
    layers: Value = 1
    slots: Value = 0
    """In a layer."""


class _Pages(NamedTuple):
    """The layer of the cache that is used."""

    ref: jax.Ref
    page_size: int
    slots: Value

    def has(self, slot: Value) -> Value:
        return lanes.below(slot, self.slots)

    def tile(self, slot: Value) -> tuple[Any, Any]:
        """Refs to the keys and the scales, from a tile's first slot."""
        page, size = lanes.divide(slot, self.page_size), self.page_size
        nth = lanes.divide(slot - page * size, TILE) if size > TILE else 0
        return self.ref.at[page, pl.ds(nth * TILE, TILE)], self.ref.at[page, pl.ds(size + nth * SCALE_ROWS, SCALE_ROWS)]


class _Note(NamedTuple):
    """What the consumers are told of a stretch."""

    first_row: Value
    rows: Value
    first_tile: Value
    stop: Value
    """0 if there are no more stretches."""


class _Turns(NamedTuple):
    """How many places of each ring have been filled."""

    queries: Value
    keys: Value


def score_tiles(
    warpgroup: Warpgroup,
    *,
    q: jax.Ref,
    weights: Global,
    cache: TiledCache,
    layer: scalars.Scalar | None,
    context: Context,
    within: Slab | None,
    groups: Groups,
    scores: Global,
    maxima: Global | None,
    config: TileConfig,
) -> None:
    if not warpgroup.is_interpreted:
        _prefetch_lines(context)
        if config.prefetch and not within:
            early = _Producer(warpgroup, config, context, groups, q, 0, weights, cache, layer)
            pl.when(warpgroup.index == 0)(early.prefetch)
    warpgroup.await_previous_kernel()
    offset: Value = 0
    if within:
        slab = within.opened()
        offset, weights, context = slab.offset, slab.of_input(weights), context.within(slab)

    def produce() -> None:
        if config.registers:
            plgpu.set_max_registers(config.registers[0], action="decrease")
        mine = groups.within(offset, context.rows) if within else groups
        _Producer(warpgroup, config, context, mine, q, offset, weights, cache, layer).run()

    def consume() -> None:
        if config.registers:
            plgpu.set_max_registers(config.registers[1], action="increase")
        _consume(warpgroup, config, tile_output.Outputs(context, weights, scores, maxima))

    lax.cond(warpgroup.index == config.consumers, produce, consume)


def _prefetch_lines(context: Context) -> None:
    thread = lanes.thread_index()
    tables.prefetch_lines(context.table, thread)
    context.lengths.at(thread).prefetch(where=thread < context.rows)


def _claim(read: Any, turn: Value, places: int) -> Value:
    """The next place of a ring, once it is free."""
    place = tiles.place_in_ring(turn, places)
    pl.when(turn >= places)(lambda: plgpu.barrier_wait(read.at[place]))
    return place


@dataclasses.dataclass(frozen=True)
class _Producer:
    """Each of its warps writes the same notes, and then arrives at the barrier that publishes them."""

    warpgroup: Warpgroup
    config: TileConfig
    context: Context
    groups: Groups
    q: jax.Ref
    offset: Value
    """Of the slab, in `q`."""
    weights: Global
    cache: TiledCache
    layer: scalars.Scalar | None

    def run(self) -> None:
        pages, schedule, cta, ctas = self._pages(), self._schedule(), self.warpgroup.cta, self.config.ctas
        if self.warpgroup.is_interpreted:
            fold: Fold[_Turns] = schedule.fold_row_by_row(cta, ctas)
        else:
            thread, sums = lanes.thread_index() & THREADS - 1, address_of(self.warpgroup.shared.sums, writes=True)[0]
            crew = Crew(THREADS // 32, lanes.warp_index(thread), Shared(sums), lambda: lanes.all_of(THREADS, 1, True))
            fold = schedule.fold(thread, cta, ctas, crew)
        turns = fold(functools.partial(self._send_stretch, pages), _Turns(lanes.ZERO, lanes.ZERO))
        self._send_queries(_Note(0, 0, 0, 0), turns.queries)
        if self.warpgroup.is_interpreted:
            self._drain(turns)

    def _drain(self, turns: _Turns) -> None:
        """Pallas's interpreter insists that every barrier is awaited to its end. The last note is never answered."""
        shared, config = self.warpgroup.shared, self.config

        def await_all(read: Any, first: Value, stop: Value, places: int) -> None:
            @lanes.for_each(first, stop)
            def _(turn: Value) -> None:
                _claim(read, turn, places)

        await_all(shared.keys_read, turns.keys, turns.keys + config.stages, config.stages)
        await_all(shared.queries_read, turns.queries + 1, turns.queries + config.query_stages, config.query_stages)

    def prefetch(self) -> None:
        """Asks L2 for the CTA's first tiles while the previous kernel runs, as the gathering scorers do."""
        pages, thread, cta = self._pages(), lanes.thread_index(), self.warpgroup.cta

        def ask(stretch: Stretch, room: Value) -> Value:
            group = self.groups.get(stretch.row, self.context.rows)
            count = lanes.least(stretch.stop - stretch.first, room)
            line, position = tables.Line.of(self.context.table, group.first), (stretch.first + (thread & 31)) * TILE
            slots = line.slot(position, line.fetch(position, thread & 31 < count))

            @lanes.for_each(0, count)
            def _(i: Value) -> None:
                slot = lanes.shuffle(slots, i)

                @pl.when(pages.has(slot))
                def _() -> None:
                    for part in pages.tile(slot):
                        plgpu.async_prefetch(part)

            lanes.for_each(group.first, group.first + group.count)(lambda row: plgpu.async_prefetch(self.q.at[row]))
            return room - count

        fold: Fold[Value] = self._schedule().fold(thread, cta, self.config.ctas)
        fold(ask, lanes.i32(self.config.prefetch))

    def _pages(self) -> _Pages:
        if self.layer is None:
            return _Pages(self.cache.pages, self.cache.page_size, self.cache.slots)
        exists = lanes.below(layer := scalars.read(self.layer), self.cache.layers)
        return _Pages(self.cache.pages.at[layer], self.cache.page_size, lanes.pick(exists, self.cache.slots, 0))

    def _schedule(self) -> Schedule:
        context, groups = self.context, self.groups

        def job(index: Value) -> Job:
            return Job(groups.longest(groups.get(index, context.rows), context.length))

        return Schedule(groups.count(context.rows), job, lambda n: lanes.divide_up(n, TILE), self.config.gap)

    def _send_stretch(self, pages: _Pages, stretch: Stretch, turns: _Turns) -> _Turns:
        group, count = self.groups.get(stretch.row, self.context.rows), self.config.tiles
        line = tables.Line.of(self.context.table, self._leader(group, stretch.length))

        def entries(first: Value) -> list[Value]:
            return [line.fetch((first + i) * TILE, first + i < stretch.stop) for i in range(count)]

        def send_chunk(first: Value, state: tuple[Value, list[Value]]) -> tuple[Value, list[Value]]:
            (turn, fetched), following = state, entries(first + count)
            self._send_keys(pages, [line.slot((first + i) * TILE, x) for i, x in enumerate(fetched)], turn)
            return turn + 1, following

        state = turns.keys, entries(stretch.first)
        self._send_queries(_Note(group.first, group.count, stretch.first, stretch.stop), turns.queries)
        return _Turns(turns.queries + 1, lanes.repeat(stretch.first, stretch.stop, count, send_chunk, state)[0])

    def _leader(self, group: Group, longest: Value) -> Value:
        """A longest row, whose line of the table serves the group. It is usually the last."""
        if self.config.rows == 1:
            return group.first

        def is_shorter(row: Value) -> Value:
            return (row > group.first) & (self.context.length(row) < longest)

        return lax.while_loop(is_shorter, lambda row: row - 1, group.first + group.count - 1)

    def _send_queries(self, note: _Note, turn: Value) -> None:
        shared, heads = self.warpgroup.shared, self.config.heads
        place = _claim(shared.queries_read, turn, self.config.query_stages)
        for i, word in enumerate(note):
            shared.notes[place * NOTE_WORDS + i] = lanes.i32(word)
        arrived = shared.queries_arrived.at[place]

        @lanes.for_each(0, note.rows)
        def _(i: Value) -> None:
            target = shared.queries.for_wgmma.at[place, pl.ds(i * heads, heads)]
            plgpu.copy_gmem_to_smem(self.q.at[self.offset + note.first_row + i], target, arrived)
            for head in (0, heads - 1):
                self.weights.at(note.first_row + i, head).prefetch()

        lanes.for_each(note.rows, self.config.rows)(lambda _: plgpu.barrier_arrive(arrived))

    def _send_keys(self, pages: _Pages, slots: list[Value], turn: Value) -> None:
        """`slots` has each tile's first."""
        shared, exist = self.warpgroup.shared, list(map(pages.has, slots))
        stage = _claim(shared.keys_read, turn, self.config.stages)
        shared.present[stage] = sum(lanes.pick(exists, 1 << i, 0) for i, exists in enumerate(exist))
        arrived = shared.keys_arrived.at[stage]

        def copy(tile: int, slot: Value) -> None:
            for source, target in zip(pages.tile(slot), (shared.keys.for_copies, shared.scales), strict=True):
                plgpu.copy_gmem_to_smem(source, target.at[stage, tile], arrived)
                if self.config.reads_once and not self.warpgroup.is_interpreted:
                    tiles.read_once()

        def skip() -> None:
            plgpu.barrier_arrive(arrived)
            plgpu.barrier_arrive(arrived)

        for tile, (slot, exists) in enumerate(zip(slots, exist, strict=True)):
            lax.cond(exists, functools.partial(copy, tile, slot), skip)


def _consume(warpgroup: Warpgroup, config: TileConfig, outputs: tile_output.Outputs) -> None:
    shared, takers = warpgroup.shared, config.consumers // config.parts
    part = tiles.place_in_ring(warpgroup.index, config.parts) if config.parts > 1 else 0
    first_tile = lanes.divide(warpgroup.index, config.parts) if takers > 1 else 0

    def receive(turn: Value) -> _Note:
        place = tiles.place_in_ring(turn, config.query_stages)
        plgpu.barrier_wait(shared.queries_arrived.at[place])
        return _Note(*(shared.notes[place * NOTE_WORDS + i] for i in range(NOTE_WORDS)))

    def score_stretch(state: tuple[_Note, Value, Value]) -> tuple[_Note, Value, Value]:
        note, turn, stage = state
        place, skipped = tiles.place_in_ring(turn, config.query_stages), part * config.rows_at_once
        queries = shared.queries.for_wgmma.at[place, pl.ds(part * config.columns, config.columns)]
        finish = tile_output.finisher(warpgroup, config, outputs, Group(note.first_row + skipped, note.rows - skipped))
        stop = lanes.pick(skipped < note.rows, note.stop, 0)

        def score_chunk(first: Value, stage: Value) -> Value:
            plgpu.barrier_wait(shared.keys_arrived.at[stage])
            present = shared.present[stage]

            @lanes.for_each(first_tile, lanes.least(stop - first, config.tiles), takers)
            def _(tile: Value) -> None:
                def multiply(accumulator: Any) -> jax.Array:
                    plgpu.wgmma(accumulator, shared.keys.for_wgmma.at[stage, tile], queries.T)
                    return accumulator[...]

                products = pl.run_scoped(multiply, plgpu.ACC((TILE, config.columns), jnp.float32))
                finish(products, tile_output.Tile(stage, tile, (first + tile) * TILE, present >> tile & 1))

            # A GPU needs no fence before TMA reuses the stage: every scale that counts is in a score already stored.
            if warpgroup.is_interpreted:
                plgpu.commit_smem()
            plgpu.barrier_arrive(shared.keys_read.at[stage])
            return lanes.pick(stage == config.stages - 1, 0, stage + 1)

        stage = lanes.repeat(note.first_tile, note.stop, config.tiles, score_chunk, stage)
        plgpu.barrier_arrive(shared.queries_read.at[place])
        return receive(turn + 1), turn + 1, stage

    lax.while_loop(lambda state: state[0].stop > 0, score_stretch, (receive(lanes.ZERO), lanes.ZERO, lanes.ZERO))
