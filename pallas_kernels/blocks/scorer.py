"""The kernel that scores blocks in decode and verify.

Each warp has its own stretches of the groups' blocks (`schedule`) and stages (`stream`), and waits for no other.
Keys are the tensor cores' left operand, and the group's queries stay in registers as the right one.

A small batch has fewer blocks than the GPU has warps, and waits for memory. There a CTA's four warps form a team with
one stretch, each reads a quarter of every block, and their maxima meet in shared memory.

Shared memory:
    keys      one or two stages for each warp    8 KiB each, or 4 for FP8
    maxima    2 KiB                              only for a team
    sums      16 bytes                           for `Crew`

It is bound by memory: it reads each key once for all heads and draft rows.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import tables
from pallas_kernels.blocks import reduction, stream
from pallas_kernels.blocks.config import MAX_QUERIES, THREADS, WARPS, Config
from pallas_kernels.blocks.queries import Queries
from pallas_kernels.blocks.rule import UNSEEN, Rule, fill_unseen, hide
from pallas_kernels.blocks.shard import Shard
from pallas_kernels.blocks.stream import CHUNK, KeyStream
from pallas_kernels.gpu import eight_bit, floats, lanes, tensor_core
from pallas_kernels.gpu.floats import Floats
from pallas_kernels.gpu.kernel import Cta
from pallas_kernels.gpu.memory import Global, Shared
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.groups import Group, Groups
from pallas_kernels.records import Table
from pallas_kernels.scalars import Scalar
from pallas_kernels.schedule import Crew, Job, Schedule, Stretch


@dataclasses.dataclass(frozen=True)
class _Task:
    """A stretch of a group's columns, from `first` to `keys.stop`."""

    group: Group
    keys: KeyStream
    first: Value
    lengths: Value
    """Lane `i` has that of the group's row `i`."""


def score_blocks(
    cta: Cta,
    *,
    queries: Queries,
    keys: Global,
    layer: Scalar | None,
    table: Table[Global],
    shard: Shard[Scalar],
    groups: Groups,
    rule: Rule,
    scores: Global,
    fill: bool,
    config: Config,
) -> None:
    lane, warp, warps = cta.thread & 31, lanes.warp_index(cta.thread), config.ctas * WARPS
    index = warp * config.ctas + cta.index  # Little work then still reaches every multiprocessor.
    teammate, maxima = (warp, cta.shared.maxima) if config.team > 1 else (0, None)
    stages = cta.shared.keys + warp * (config.stages * stream.stage_words(keys.dtype.itemsize))
    scorer = _Scorer(config, rule, queries, scores, stages, maxima)

    def for_each_task(shard: Shard[Value], visit: Callable[[_Task], None], crew: Crew | None = None) -> None:
        pool, slots = stream.open_pool(keys, layer, table)
        schedule = Schedule(
            groups.count(shard.rows),
            job=lambda number: Job(groups.longest(groups.get(number, shard.rows), shard.length)),
            chunks=lambda length: lanes.pick(rule.reads(shard, length), shard.columns(length), 1),
            gap=1,
        )

        @schedule.for_each_stretch(lane, *((cta.index, config.ctas) if maxima else (index, warps)), crew)
        def _(stretch: Stretch) -> None:
            group = groups.get(stretch.row, shard.rows)
            lengths = shard.length(group.first + lane) if config.drafts else stretch.length
            line = tables.Line.of(table, groups.leader(group, lane, lengths))
            mine = KeyStream(lane, pool, slots, shard, line, stretch.length, stretch.stop, config.team, teammate)
            visit(_Task(group, mine, stretch.first, lengths))

    tables.prefetch_lines(table, cta.thread)
    if config.prefetch:
        for_each_task(shard.opened(), scorer.prefetch)
    lanes.await_previous_kernel()
    for_each_task(opened := shard.opened(), scorer.run, Crew.of(cta, THREADS))
    if fill:
        fill_unseen(lane, index, warps, queries, opened, scores)


@dataclasses.dataclass(frozen=True)
class _Scorer:
    """What one warp does with a task."""

    config: Config
    rule: Rule
    queries: Queries
    scores: Global
    stages: Shared
    maxima: Shared | None

    def prefetch(self, task: _Task) -> None:
        """What is read here may be stale, so nothing comes of it but hints to L2."""
        keys = task.keys
        chunks = [task.first * keys.chunks_per_column + i for i in range(self.config.prefetch)]

        @pl.when(self.rule.reads(keys.shard, keys.length))
        def _() -> None:
            for chunk, entry in zip(chunks, list(map(keys.fetch, chunks)), strict=True):
                keys.prefetch(chunk, entry)

    def run(self, task: _Task) -> None:
        reads = self.rule.reads(task.keys.shard, task.keys.length)
        lax.cond(reads, lambda: self._score_columns(task), lambda: self._mark_columns(task))

    def _score_columns(self, task: _Task) -> None:
        config, queries, keys, lane = self.config, self.queries, task.keys, task.keys.lane
        reducer, each = reduction.REDUCERS[self.rule.score], keys.chunks_per_column

        # Fetch the queries while the first keys are on their way.
        entries = keys.look_ahead(task.first * each, config.stages)
        fetched = queries.fetch(task.group, lane, range(config.octets), keys.keys.dtype)
        (lanes.sync_cta if self.maxima else lanes.sync_warp)()  # The previous stretch's keys and maxima have been read.
        flight = keys.start(task.first * each, entries, self.stages)
        right = [eight_bit.widen_to_pairs(x, queries.array.dtype, queries.operand_dtype) for x in fetched]
        mine = [8 * octet + 2 * (lane & 3) + i for octet in range(config.octets) for i in (0, 1)]
        lengths = [self._length_of(task, query) for query in mine] if config.drafts else []
        empty = jax.tree.map(lanes.i32, reducer.empty(len(mine)))

        def finish(column: Value, state: reduction.State) -> reduction.State:
            self._write_column(task, column, reducer.finish(state).words)
            return empty

        def absorb(chunk: Value, visible: Value, products: list[Floats], state: reduction.State) -> reduction.State:
            state = reducer.add(state, hide(list(map(self.rule.scaled, products)), keys, chunk, visible, lengths))
            column, within = keys.split(chunk)
            ends_block = within + keys.team * CHUNK >= keys.shard.block_size
            return lax.cond(ends_block, lambda: finish(column, state), lambda: state)

        multiply = functools.partial(self._products, keys, right)
        keys.drain(task.first * each, keys.stop * each, self.stages, flight, multiply, absorb, empty)

    def _products(self, keys: KeyStream, right: list[list[Value]], stage: Shared) -> list[Floats]:
        """For each of this quad's four keys, its products with the lane's queries."""
        results, dtype = [], self.queries.operand_dtype
        for octet in (0, 2):
            top, bottom = (
                eight_bit.widen_to_pairs(keys.read(stage, octet + i), keys.keys.dtype, dtype) for i in (0, 1)
            )
            halves = zip(*(tensor_core.dot(top, bottom, columns, dtype) for columns in right), strict=True)
            results += [Floats([word for pair in half for word in pair]) for half in halves]
        return results

    def _write_column(self, task: _Task, column: Value, scores: list[Value]) -> None:
        """Every quad has all the scores, and writes those of one octet of queries."""
        keys, shard, pair = task.keys, task.keys.shard, scores[:2]
        for octet in range(1, self.config.octets):
            pair = [lanes.pick(keys.lane >> 2 == octet, scores[2 * octet + i], pair[i]) for i in (0, 1)]
        for i, score in enumerate(_best_of_team(keys, self.maxima, column, pair) if self.maxima else pair):
            query = 2 * keys.lane + i
            length = self._length_of(task, query) if self.config.drafts else keys.length
            self._write(task, column, query, self.rule.override(score, shard.block(column), shard.blocks(length)))

    def _mark_columns(self, task: _Task) -> None:
        """For rows too short to be scored, a lane for each block finds only whether any key is visible."""
        keys, shard = task.keys, task.keys.shard
        columns = shard.columns(keys.length)

        @lanes.for_each(0, columns, 32)
        def _(first: Value) -> None:
            column = lanes.least(first + keys.lane, columns - 1)
            visible = keys.first_visible(shard.block(column))

            @lanes.for_each(0, task.group.count * self.queries.heads)
            def _(query: Value) -> None:
                length = self._length_of(task, query)
                score = lanes.pick(visible < length, 0, UNSEEN)
                self._write(task, column, query, self.rule.override(score, shard.block(column), shard.blocks(length)))

    def _length_of(self, task: _Task, query: Value) -> Value:
        return lanes.shuffle(task.lengths, self.queries.split(query)[0])

    def _write(self, task: _Task, column: Value, query: Value, score: Value) -> None:
        row, head = self.queries.split(query)
        out = self.queries.of_head(self.scores, head).at(task.group.first + row, column)
        out.store(4, [score], where=(row < task.group.count) & (task.keys.teammate == 0))


def _best_of_team(keys: KeyStream, maxima: Shared, column: Value, mine: list[Value]) -> list[Value]:
    """Columns alternate between two places, so that one barrier for each is enough."""
    place = maxima + (column & 1) * (keys.team * MAX_QUERIES) + 2 * keys.lane
    place.store(keys.teammate * MAX_QUERIES, *mine)
    lanes.sync_cta()  # Every warp's maxima are there.
    return functools.reduce(floats.maximum, (Floats(place.load(i * MAX_QUERIES, 2)) for i in range(keys.team))).words
