"""The kernel that commits accepted tokens: it copies a snapshot, or replays a ring through the state.

A CTA has one head of one request and layer, or a part of its rows. The first part also copies the head's window.

Shared memory, only for a ring:
    tokens    2 KiB a token, for up to 16 at a time    as `recurrence` stages them

Both forms are bound by memory.
"""

import dataclasses
import functools
from typing import NamedTuple

from jax.experimental import pallas as pl

from pallas_kernels.delta import pools, recurrence, windows
from pallas_kernels.delta.config import DIM, MAX_TOKENS, Config
from pallas_kernels.delta.pools import Entry, Requests
from pallas_kernels.delta.recurrence import Rows, Share
from pallas_kernels.delta.windows import TAPS
from pallas_kernels.gpu import floats, lanes
from pallas_kernels.gpu.floats import Floats
from pallas_kernels.gpu.kernel import Cta
from pallas_kernels.gpu.memory import Global, Pointer, Shared
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.gpu.pytree import pytree
from pallas_kernels.indices import Indices
from pallas_kernels.records import KdaRing, KdaScratch, KdaState

_VECTORS = 3
"""q, k and v."""


@pytree
class Tracking:
    slots: Indices
    steps: Indices


@dataclasses.dataclass(frozen=True)
class _Target:
    """A slot that is to get the state after a step."""

    slot: Entry
    step: Value


def shared_words(scratch: KdaScratch[Global], steps: int) -> dict[str, int]:
    return {"tokens": min(steps, MAX_TOKENS) * recurrence.TOKEN_WORDS} if isinstance(scratch, KdaRing) else {}


def delta_commit(
    cta: Cta,
    *,
    state: KdaState[Global],
    scratch: KdaScratch[Global],
    requests: Requests,
    accepted: Indices,
    tracking: Tracking | None,
    layers: int,
    heads: int,
    steps: int,
    channels_first: windows.ChannelsFirst,
    config: Config,
) -> None:
    """`steps` is how many tokens the scratch can hold."""
    state, scratch = windows.by_tap(state, channels_first.state), windows.by_tap(scratch, channels_first.scratch)
    unit, part = lanes.divide(cta.index, config.parts), cta.index & (config.parts - 1)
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
            track_slot, track_step = tracked
            targets.insert(0, _Target(Entry.of(pool.conv, track_slot, lanes.below(track_step, count)), track_step))

        def copy(target: _Target) -> None:
            if not isinstance(spare, KdaRing):
                matrices = spare.recurrent[row][target.step][head], pool.recurrent[target.slot.index][head]
                _copy_state(cta.thread, config, part, *matrices)
            source, window = spare.conv[row][target.step], pool.conv[target.slot.index]
            _copy_window(cta.thread, heads, head, source, window, part == 0)

        @pl.when(live)
        def _() -> None:
            if isinstance(spare, KdaRing):
                for target in targets:  # The replay hides the windows' way to L2.
                    _prefetch_window(cta.thread, heads, head, part, spare.conv, row, target)
                share = Share.of(config, pool.recurrent.dtype, part, cta.thread)
                _Replay(cta, share, steps, spare, ring_row, head, pool.recurrent, targets).run()
            for target in targets:
                pl.when(target.slot.exists)(functools.partial(copy, target))


def _prefetch_window(
    thread: Value, heads: int, head: Value, part: Value, conv: Global, row: Value, target: _Target
) -> None:
    """A thread for each tap, vector and half of the head's channels."""
    where = (thread < TAPS * _VECTORS * 2) & (part == 0) & target.slot.exists
    tap = lanes.divide(thread, _VECTORS * 2)
    channel = (((thread >> 1) - _VECTORS * tap) * heads + head) * DIM + (thread & 1) * (DIM // 2)
    conv.at(row, target.step, tap, channel).prefetch(where=where)


def _copy_window(thread: Value, heads: int, head: Value, source: Global, target: Global, where: Value) -> None:
    """A warp for each vector, with four channels a lane."""
    channel, where = ((thread >> 5) * heads + head) * DIM + 4 * (thread & 31), where & (thread < 32 * _VECTORS)
    for tap, words in enumerate([windows.load(source, tap, channel, source.dtype, where) for tap in range(TAPS)]):
        windows.store(target, tap, channel, words, source.dtype, where)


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


class _Replay:
    """Takes the tokens in runs of as many as shared memory holds. Within a run the warps stage them in turn."""

    def __init__(
        self,
        cta: Cta,
        share: Share,
        steps: int,
        ring: KdaRing[Global],
        row: Value,
        head: Value,
        states: Global,
        targets: list[_Target],
    ) -> None:
        self.cta, self.share, self.steps, self.states, self.targets = cta, share, steps, states, targets
        self.ring, self.row, self.head = ring, row, head
        self.lane, self.own = cta.thread & 31, targets[-1]

    def run(self) -> None:
        share = self.share
        rows: Rows = []
        for first in range(0, self.steps, MAX_TOKENS):
            end = min(first + MAX_TOKENS, self.steps)
            mine = [start + (self.cta.thread >> 5) for start in range(first, end, share.config.threads // 32)]
            records = list(map(self._fetch, mine))
            if first:
                lanes.sync_cta()  # The previous run has been read.
            else:
                fetched = share.fetch(self._state_of(self.own), True)
            for token, recorded in zip(mine, records, strict=True):
                pl.when(token <= self.own.step)(functools.partial(self._stage, token, recorded))
            lanes.sync_cta()  # The tokens are staged.

            rows = rows or share.widen(fetched)
            done: Value = first
            for target in self.targets:  # Advance to each one's step, and store the state if that is in this run.
                stop = lanes.pick(target.slot.exists, lanes.clamp(target.step + 1, first, end), first)
                rows, done = lanes.repeat(done, stop, 1, self._advance, rows), stop
                place = self._state_of(target)
                share.store(place, rows, target.slot.exists & lanes.below(target.step - first, end - first))

    def _staged(self, token: Value) -> Shared:
        within_run = token & MAX_TOKENS - 1 if self.steps > MAX_TOKENS else token
        return self.cta.shared.tokens + within_run * recurrence.TOKEN_WORDS

    def _state_of(self, target: _Target) -> Pointer:
        return self.share.within(self.states[target.slot.index][self.head])

    def _fetch(self, token: Value) -> _Recorded:
        ring, last = self.ring, self.own.step
        k, v, log_decay = (
            pool.at(self.row, self.head, token, 4 * self.lane).load(4 * pool.dtype.itemsize, where=token <= last)
            for pool in (ring.k, ring.v, ring.log_decay)
        )
        return _Recorded(k, v, log_decay, ring.beta.at(self.row, self.head, token).load(4, where=token <= last))

    def _stage(self, token: Value, recorded: _Recorded) -> None:
        staged, k = self._staged(token), floats.widen(recorded.k, self.ring.k.dtype)
        staged.store(recurrence.K + 4 * self.lane, *(k * recurrence.reciprocal_norms([k])).words)
        staged.store(recurrence.V + 4 * self.lane, *floats.widen(recorded.v, self.ring.v.dtype).words)
        staged.store(recurrence.DECAY + 4 * self.lane, *floats.exp(Floats(recorded.log_decay)).words)
        staged.store(recurrence.BETA, *recorded.beta, where=self.lane == 0)

    def _advance(self, token: Value, rows: Rows) -> Rows:
        return self.share.advance(rows, self._staged(token))
