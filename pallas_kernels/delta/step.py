"""The kernel of decode, and of verify for short chains, from raw projections to output.

A CTA loads and stages all its request's tokens at once (`loads`, `tokens`), runs them through the state in its
registers (`recurrence`, or `chunk`), and writes the outputs (`output`).

Shared memory:
    norm       256 bytes a token and 16 a thread    the output norm's gate and weight, if there is one
    outputs    512 bytes a token                    before the norm
    queries    576 bytes a token                    only in the chunked form
    tokens     1.5 or 2 KiB a token                 q, k, v, the decay and beta

With snapshots it is bound by its stores. With a ring it is bound by instruction issue, or if chunked by memory.
"""

import functools
from typing import NamedTuple

from jax.experimental import pallas as pl

from pallas_kernels.delta import chunk, output, recurrence, windows
from pallas_kernels.delta.config import DIM, Config
from pallas_kernels.delta.drafts import Drafts
from pallas_kernels.delta.place import Operands, Place, Pooled
from pallas_kernels.delta.recurrence import Rows
from pallas_kernels.delta.tokens import Run
from pallas_kernels.delta.windows import TAPS, Raw
from pallas_kernels.gpu import lanes
from pallas_kernels.gpu.floats import Floats
from pallas_kernels.gpu.kernel import Cta
from pallas_kernels.gpu.ptx import Value


def shared_words(config: Config, operands: Operands) -> dict[str, int]:
    tokens, per_channel = operands.inputs.tokens, operands.inputs.gate.per_channel
    words = {"tokens": tokens * recurrence.token_words(per_channel)} | output.shared_words(
        config, tokens, operands.norm
    )
    return words | (chunk.shared_words(tokens) if config.chunked else {})


class _Chain:
    """A warpgroup's equal part of a request's tokens. It starts their loads."""

    def __init__(self, place: Place, drafts: Drafts) -> None:
        self.place, self.drafts, threads = place, drafts, place.config.threads
        self.count = -(-place.operands.inputs.tokens // (threads // 128))
        self.first = (place.worker.warp >> 2) * self.count if threads > 128 else 0
        self.raw = place.worker.fetch_tokens(drafts, [self.first + i for i in range(-TAPS, self.count)])

    def run(self, history: list[Raw]) -> Run:
        raw = [windows.or_history(self.first + i - TAPS, x, history) for i, x in enumerate(self.raw[:TAPS])]
        raw += self.raw[TAPS:]
        inputs = [raw[i : i + TAPS + 1] for i in range(self.count)]
        return Run(self.place.worker, self.place.recorder(self.drafts), self.first, inputs)


def delta_step(cta: Cta, *, operands: Operands, writes_window: bool, config: Config) -> None:
    """In decode, all CTAs that read a window must be in one cluster if this kernel is to replace it."""
    place, inputs, norm = Place(cta, operands, config), operands.inputs, operands.norm
    worker, share = place.worker, place.share

    @pl.when(place.request < operands.requests.count)
    def _() -> None:
        if config.prefetch:
            place.prefetch()
        lanes.await_previous_kernel()

        # Start every load: first those that need no slot, then those of the request's state.
        rows_of_pools, drafts = place.read(), inputs.drafts(place.request)
        chain, parameters = _Chain(place, drafts), worker.fetch_parameters()
        scalars = worker.fetch_scalars(drafts, chain.first, chain.count)
        if norm:
            output.fetch_norm(cta, config, inputs.tokens, norm, drafts, place.head)
        pooled = place.find(*rows_of_pools)
        history = pooled.history.fetch(worker.channel, pooled.live & worker.convolves & (chain.first < TAPS))
        mine = share.within(pooled.matrix)
        if config.late:
            share.prefetch(pooled.matrix, pooled.live)
        fetched = None if config.late else share.fetch(mine, pooled.live)

        # Stage the tokens, and record what a commit will need of them.
        run = chain.run(pooled.history.unpack(history, inputs.qkv.dtype))
        window = functools.partial(place.window, pooled)
        if pooled.spare:
            run.write_windows(window, pooled.row.exists)
        run.stage(parameters, scalars, pooled.ring, pooled.ring_row)

        # Run them through the state.
        if config.chunked:
            count = drafts.count
            chunk.write_outputs(cta, worker.staged, inputs.tokens, count, lambda s: s - 1, pooled.matrix, pooled.live)
        else:
            fetched = fetched or share.fetch(mine, pooled.live)
            lanes.sync_cta()  # The tokens are staged.
            rows = _recur(place, pooled, share.widen(fetched), drafts.count)
            if not (pooled.spare or operands.by_token):
                share.store(mine, rows, pooled.live & (drafts.count > 0))

        place.sync()  # The outputs are complete, and the history is read.
        if writes_window:
            run.write_windows(window, pooled.live)
        output.write(cta, config, drafts, norm, place.part, operands.out, place.head, pooled.live)


def delta_windows(cta: Cta, *, operands: Operands, config: Config) -> None:
    """Replaces the windows after a decode whose CTAs could not meet. A warp reads only what it writes."""
    place = Place(cta, operands, config)

    @pl.when(place.request < operands.requests.count)
    def _() -> None:
        lanes.await_previous_kernel()
        pooled, chain = place.find(*place.read()), _Chain(place, operands.inputs.drafts(place.request))
        history = pooled.history.fetch(place.worker.channel, pooled.live & place.worker.owns)
        run = chain.run(pooled.history.unpack(history, operands.inputs.qkv.dtype))
        run.write_windows(functools.partial(place.window, pooled), pooled.live)


class _Progress(NamedTuple):
    rows: Rows
    terms: Floats
    """Of the last token's outputs. They are summed during the next token, whose arithmetic hides the shuffles."""


def _recur(place: Place, pooled: Pooled, rows: Rows, tokens: Value) -> Rows:
    """Fills the CTA's outputs, and returns the last state."""
    share, outputs = place.share, place.worker.cta.shared.outputs

    def take(token: Value, before: _Progress) -> _Progress:
        rows = share.advance(before.rows, place.worker.staged, token)
        place.keep(pooled, token, rows)
        terms = share.query(rows, place.worker.staged[token])
        share.write_outputs(before.terms, outputs + (token - 1) * DIM, token > 0)
        return _Progress(rows, terms)

    first = _Progress(rows, Floats([lanes.ZERO] * len(rows)))
    last = lanes.repeat(0, lanes.pick(pooled.live, tokens, 0), 1, take, first)
    share.write_outputs(last.terms, outputs + (tokens - 1) * DIM, tokens > 0)
    return last.rows
