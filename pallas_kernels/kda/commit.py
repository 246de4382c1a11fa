"""The kernel that commits accepted tokens: it copies a snapshot, or replays a ring through the state.

A block has one head of one request and layer, or some of its rows. Both forms are bound by memory.
"""

import dataclasses
import functools
from typing import Any

from jax.experimental import pallas as pl

from pallas_kernels.gpu import floats, lanes
from pallas_kernels.gpu.floats import Floats
from pallas_kernels.gpu.kernel import Block
from pallas_kernels.gpu.memory import Global, Shared
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.gpu.pytree import pytree
from pallas_kernels.indices import Indices
from pallas_kernels.kda import pools, recurrence, windows
from pallas_kernels.kda.config import DIM, MAX_TOKENS, Config
from pallas_kernels.kda.pools import Entry, Requests
from pallas_kernels.records import KdaRing, KdaScratch, KdaState


@pytree
class Tracking:
    slots: Any
    steps: Any


@dataclasses.dataclass(frozen=True)
class _Target:
    """A slot that is to get the state after a step."""

    slot: Entry
    step: Value


def shared_words(scratch: KdaScratch, steps: int) -> dict[str, int]:
    return {"tokens": min(steps, MAX_TOKENS) * recurrence.TOKEN_WORDS} if isinstance(scratch, KdaRing) else {}


def _copy_window(thread: Value, heads: int, head: Value, source: Global, target: Global, where: Value) -> None:
    """The first 96 threads take four channels each."""
    channel, where = ((thread >> 5) * heads + head) * DIM + 4 * (thread & 31), where & (thread < 96)
    for row, words in enumerate([windows.load(source, row, channel, source.dtype, where) for row in range(3)]):
        windows.store(target, row, channel, words, source.dtype, where)


def _copy_state(thread: Value, config: Config, part: Value, source: Global, target: Global) -> None:
    size, step = DIM * DIM * source.dtype.itemsize // config.parts, 16 * config.threads
    reader, writer = (matrix.base.advance(part * size + 16 * thread) for matrix in (source, target))
    for i, words in enumerate([reader.load(16, offset=offset) for offset in range(0, size, step)]):
        writer.store(16, words, offset=i * step)


def _replay(
    block: Block,
    share: recurrence.Share,
    steps: int,
    ring: KdaRing,
    row: Value,
    head: Value,
    states: Global,
    targets: list[_Target],
) -> None:
    """Takes the tokens in runs of as many as shared memory stages at once."""
    lane, last = block.thread & 31, targets[-1]

    def staged_at(token: Value) -> Shared:
        return block.shared.tokens + (token & MAX_TOKENS - 1 if steps > MAX_TOKENS else token) * recurrence.TOKEN_WORDS

    def fetch(token: Value) -> list[list[Value]]:
        sizes = (ring.k, 8), (ring.v, 8), (ring.log_decay, 16)
        vectors = [pool.at(row, head, token, 4 * lane).load(size, where=token <= last.step) for pool, size in sizes]
        return [*vectors, ring.beta.at(row, head, token).load(4, where=token <= last.step)]

    def stage(token: Value, k: list[Value], v: list[Value], log_decay: list[Value], beta: list[Value]) -> None:
        staged, key = staged_at(token), floats.widen(k, ring.k.dtype)
        staged.store(recurrence.K + 4 * lane, *(key * recurrence.reciprocal_norms([key])).words)
        staged.store(recurrence.V + 4 * lane, *floats.widen(v, ring.v.dtype).words)
        staged.store(recurrence.DECAY + 4 * lane, *floats.exp(Floats(log_decay)).words)
        staged.store(recurrence.BETA, *beta, where=lane == 0)

    def place(target: _Target) -> Any:
        return share.within(states[target.slot.index][head])

    def advance(token: Value, rows: recurrence.Rows) -> recurrence.Rows:
        return share.advance(rows, staged_at(token))

    rows: recurrence.Rows = []
    for first in range(0, steps, MAX_TOKENS):
        end = min(first + MAX_TOKENS, steps)
        turns = [start + (block.thread >> 5) for start in range(first, end, share.config.threads // 32)]
        records = list(map(fetch, turns))
        if first:
            lanes.sync_block()  # The previous run has been read.
        else:
            fetched = share.fetch(place(last), True)
        for token, record in zip(turns, records, strict=True):
            pl.when(token <= last.step)(functools.partial(stage, token, *record))
        lanes.sync_block()  # The tokens are staged.
        rows, done = rows or share.widen(fetched), first
        for target in targets:
            stop = lanes.pick(target.slot.exists, lanes.clamp(target.step + 1, first, end), first)
            rows, done = lanes.repeat(done, stop, 1, advance, rows), stop
            share.store(place(target), rows, target.slot.exists & lanes.below(target.step - first, end - first))


def kda_commit(
    block: Block,
    *,
    state: KdaState,
    scratch: KdaScratch,
    requests: Requests,
    accepted: Indices,
    tracking: Tracking | None,
    layers: int,
    heads: int,
    steps: int,
    channels_first: tuple[bool, bool],
    config: Config,
) -> None:
    """`steps` is how many tokens the scratch can hold."""
    state, scratch = windows.by_tap(state, channels_first[0]), windows.by_tap(scratch, channels_first[1])
    unit, part = lanes.divide(block.index, config.parts), block.index & (config.parts - 1)
    request, request_and_layer = lanes.divide(unit, layers * heads), lanes.divide(unit, heads)
    layer, head = request_and_layer - request * layers, unit - request_and_layer * heads
    pool, spare = pools.in_layer(state, layer), pools.in_layer(scratch, layer)

    @pl.when(request < requests.count)
    def _() -> None:
        lanes.await_previous_kernel()
        slot, row, ring_row = requests.read(request)
        count = accepted.integer(request)
        tracked = [x.integer(request) for x in (tracking.slots, tracking.steps)] if tracking else None
        live = lanes.below(slot, pool.conv.shape[0]) & lanes.below(row, spare.conv.shape[0])
        live &= lanes.below(count - 1, steps)
        if isinstance(spare, KdaRing):
            live &= lanes.below(ring_row, spare.k.shape[0])
        targets = [_Target(Entry(slot, True), count - 1)]
        if tracked:  # It goes first, so the request's own slot wins if both are the same.
            targets.insert(0, _Target(Entry.of(pool.conv, tracked[0], lanes.below(tracked[1], count)), tracked[1]))

        def copy(target: _Target) -> None:
            if not isinstance(spare, KdaRing):
                matrices = spare.recurrent[row][target.step][head], pool.recurrent[target.slot.index][head]
                _copy_state(block.thread, config, part, *matrices)
            source, slot = spare.conv[row][target.step], pool.conv[target.slot.index]
            _copy_window(block.thread, heads, head, source, slot, part == 0)

        @pl.when(live)
        def _() -> None:
            if isinstance(spare, KdaRing):
                for target in targets:  # The replay hides the windows' way to L2.
                    where = (block.thread < 18) & (part == 0) & target.slot.exists
                    line = lanes.divide(block.thread, 6)
                    channel = (((block.thread >> 1) - 3 * line) * heads + head) * DIM + (block.thread & 1) * 64
                    spare.conv.at(row, target.step, line, channel).prefetch(where=where)
                share = recurrence.Share.of(config, pool.recurrent.dtype, part, block.thread)
                _replay(block, share, steps, spare, ring_row, head, pool.recurrent, targets)
            for target in targets:
                pl.when(target.slot.exists)(functools.partial(copy, target))
