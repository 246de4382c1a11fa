"""The kernel that commits accepted tokens: it copies a snapshot, or replays a ring through the state.

A CTA has one head of one request and layer, or a part of its rows. The first part also copies the head's window. Of a
tree, a ring replays only the path to the last accepted node.

Shared memory, only for a ring:
    tokens    up to 2 KiB a token, for 16 at a time   as `recurrence` stages them

Both forms are bound by memory.
"""

import dataclasses
import functools
from typing import NamedTuple

from jax.experimental import pallas as pl

from pallas_kernels.delta import convolution, drafts, pools, recurrence
from pallas_kernels.delta.config import DIM, MOST_AT_ONCE, Config
from pallas_kernels.delta.drafts import Path, Tree
from pallas_kernels.delta.heads import VECTORS, Heads
from pallas_kernels.delta.pools import Entry, Requests
from pallas_kernels.delta.recurrence import Rows, Share
from pallas_kernels.delta.windows import CHANNELS, TAPS, Order, Window
from pallas_kernels.gpu import floats, lanes
from pallas_kernels.gpu.floats import Floats
from pallas_kernels.gpu.kernel import Cta
from pallas_kernels.gpu.memory import Global, Pointer
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.gpu.pytree import pytree
from pallas_kernels.indices import Indices
from pallas_kernels.records import KdaRing, KdaScratch, KdaState


@pytree
class Tracking:
    slots: Indices
    steps: Indices


@dataclasses.dataclass(frozen=True)
class _Target:
    """A slot that is to get the state after a token."""

    slot: Entry
    token: Value
    step: Value
    """How many accepted tokens precede it."""


def _is_per_channel(ring: KdaRing[Global]) -> bool:
    return len(ring.log_decay.shape) > len(ring.beta.shape)


def shared_words(scratch: KdaScratch[Global], steps: int) -> dict[str, int]:
    if not isinstance(scratch, KdaRing):
        return {}
    return {"tokens": min(steps, MOST_AT_ONCE) * recurrence.token_words(_is_per_channel(scratch))}


def delta_commit(
    cta: Cta,
    *,
    state: KdaState[Global],
    scratch: KdaScratch[Global],
    requests: Requests,
    accepted: Indices,
    tracking: Tracking | None,
    parents: Global | None,
    layers: int,
    heads: Heads,
    steps: int,
    state_order: Order,
    scratch_order: Order,
    config: Config,
) -> None:
    """`steps` is how many tokens the scratch can hold."""
    unit, part = lanes.divide(cta.index, config.parts), cta.index & (config.parts - 1)
    request, request_and_layer = lanes.divide(unit, layers * heads.values), lanes.divide(unit, heads.values)
    layer, head = request_and_layer - request * layers, unit - request_and_layer * heads.values
    pool, spare = pools.in_layer(state, layer), pools.in_layer(scratch, layer)
    vector, lane = cta.thread >> 5, cta.thread & 31  # For the window.
    channel = heads.first_channel(vector, head) + CHANNELS * lane
    copies_window = (part == 0) & (vector < len(VECTORS)) & heads.owns(vector, head)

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
        tree = None if parents is None else Tree.read(parents[request], lane, steps)
        path = Path.to(tree, lanes.pick(live, count - 1, 0), lane) if tree else None
        targets = [_Target(Entry(slot, True), count - 1, path.step_of(count - 1) if path else count - 1)]
        if tracked:  # It goes first, so the request's own slot wins if both are the same.
            track_slot, token = tracked
            is_accepted = drafts.has(path.nodes, token) if path else lanes.below(token, count)
            step = path.step_of(token) if path else token
            targets.insert(0, _Target(Entry.of(pool.conv, track_slot, is_accepted), token, step))

        def recorded_window(target: _Target) -> Window:
            return scratch_order.window(spare.conv[row][target.token])

        def copy(target: _Target) -> None:
            if not isinstance(spare, KdaRing):
                matrices = spare.recurrent[row][target.token][head], pool.recurrent[target.slot.index][head]
                _copy_state(cta.thread, config, part, *matrices)
            source, dtype = recorded_window(target), pool.conv.dtype
            inputs = source.unpack(source.fetch(channel, copies_window), dtype)
            state_order.window(pool.conv[target.slot.index]).store(channel, inputs, dtype, copies_window)

        @pl.when(live)
        def _() -> None:
            if isinstance(spare, KdaRing):
                for target in targets:  # The replay hides the windows' way to L2.
                    start = recorded_window(target).taps.at(lanes.least(lane & 3, TAPS - 1), channel)
                    start.prefetch(where=copies_window & target.slot.exists)
                share = Share.of(config, pool.recurrent.dtype, part, cta.thread)
                ring = _HeadRing.of(spare, ring_row, heads, head)
                _Replay(cta, share, steps, ring, path, pool.recurrent, head, targets).run()
            for target in targets:
                pl.when(target.slot.exists)(functools.partial(copy, target))


def _copy_state(thread: Value, config: Config, part: Value, source: Global, target: Global) -> None:
    size, step = DIM * DIM * source.dtype.itemsize // config.parts, 16 * config.threads
    reader, writer = (matrix.base.advance(part * size + 16 * thread) for matrix in (source, target))
    for i, words in enumerate([reader.load(16, offset=offset) for offset in range(0, size, step)]):
        writer.store(16, words, offset=i * step)


class _Recorded(NamedTuple):
    """A lane's four channels of one token in a ring."""

    k: list[Value]
    v: list[Value]
    log_decay: list[Value]
    beta: list[Value]


class _HeadRing(NamedTuple):
    """A request's ring for one head, by token."""

    k: Global
    v: Global
    log_decay: Global
    beta: Global
    per_channel: bool

    @classmethod
    def of(cls, ring: KdaRing[Global], row: Value, heads: Heads, head: Value) -> "_HeadRing":
        v, log_decay, beta = (x[row][head] for x in (ring.v, ring.log_decay, ring.beta))
        return cls(ring.k[row][heads.key_of(head)], v, log_decay, beta, _is_per_channel(ring))


@dataclasses.dataclass(frozen=True)
class _Replay:
    """Takes the steps in runs of as many as shared memory holds. Within a run the warps stage them in turn."""

    cta: Cta
    share: Share
    steps: int
    ring: _HeadRing
    path: Path | None
    states: Global
    head: Value
    targets: list[_Target]

    @property
    def own(self) -> _Target:
        return self.targets[-1]

    @property
    def staged(self) -> recurrence.Staged:
        return recurrence.Staged(self.cta.shared.tokens, self.ring.per_channel)

    def run(self) -> None:
        share = self.share
        rows: Rows = []
        for first in range(0, self.steps, MOST_AT_ONCE):
            end = min(first + MOST_AT_ONCE, self.steps)
            mine = [start + (self.cta.thread >> 5) for start in range(first, end, share.config.threads // 32)]
            records = list(map(self._fetch, mine))
            if first:
                lanes.sync_cta()  # The previous run has been read.
            else:
                fetched = share.fetch(self._state_of(self.own), True)
            for step, recorded in zip(mine, records, strict=True):
                pl.when(step <= self.own.step)(functools.partial(self._stage, step, recorded))
            lanes.sync_cta()  # The tokens are staged.

            rows = rows or share.widen(fetched)
            done: Value = first
            for target in self.targets:  # Advance to each one's step, and store the state if that is in this run.
                stop = lanes.pick(target.slot.exists, lanes.clamp(target.step + 1, first, end), first)
                rows, done = lanes.repeat(done, stop, 1, self._advance, rows), stop
                place = self._state_of(target)
                share.store(place, rows, target.slot.exists & lanes.below(target.step - first, end - first))

    def _within_run(self, step: Value) -> Value:
        return step & MOST_AT_ONCE - 1 if self.steps > MOST_AT_ONCE else step

    def _state_of(self, target: _Target) -> Pointer:
        return self.share.within(self.states[target.slot.index][self.head])

    def _fetch(self, step: Value) -> _Recorded:
        token, lane = self.path.node_at(step) if self.path else step, self.cta.thread & 31

        def load(pool: Global) -> list[Value]:
            count = CHANNELS if len(pool.shape) == 2 else 1
            return pool.at(token, CHANNELS * lane).load(count * pool.dtype.itemsize, where=step <= self.own.step)

        return _Recorded(*map(load, (self.ring.k, self.ring.v, self.ring.log_decay, self.ring.beta)))

    def _stage(self, step: Value, recorded: _Recorded) -> None:
        staged, lane = self.staged[self._within_run(step)], self.cta.thread & 31
        k, decay = floats.widen(recorded.k, self.ring.k.dtype), floats.exp(Floats(recorded.log_decay)).words
        staged.store(recurrence.K + CHANNELS * lane, *(k * convolution.reciprocal_norms([k])).words)
        staged.store(recurrence.V + CHANNELS * lane, *floats.widen(recorded.v, self.ring.v.dtype).words)
        if self.ring.per_channel:
            staged.store(recurrence.DECAY + CHANNELS * lane, *decay)
        else:
            staged.store(recurrence.HEAD_DECAY, *decay, where=lane == 0)
        staged.store(recurrence.BETA, *recorded.beta, where=lane == 0)

    def _advance(self, step: Value, rows: Rows) -> Rows:
        return self.share.advance(rows, self.staged, self._within_run(step))
