"""The kernel of verify and decode, from raw projections to output.

A CTA has one head of one request, or a part of its rows. It loads and stages all tokens (`loads`, `tokens`), runs them
through the state in its registers (`recurrence`, or `chunk`), and writes the outputs (`output`).

Shared memory:
    norm       256 bytes a token and 16 a thread    the output norm's gate and weight, if there is one
    outputs    512 bytes a token                    before the norm
    queries    576 bytes a token                    only in the chunked form
    tokens     2 KiB a token                        q, k, v, the decay and beta

With snapshots it is bound by its stores. With a ring it is bound by instruction issue, or if chunked by memory.
"""

import dataclasses
from typing import NamedTuple

from jax.experimental import pallas as pl

from pallas_kernels import scalars
from pallas_kernels.delta import chunk, output, pools, recurrence, windows
from pallas_kernels.delta.config import DIM, Config
from pallas_kernels.delta.loads import Inputs, Worker
from pallas_kernels.delta.pools import Entry, Requests
from pallas_kernels.delta.recurrence import Rows, Share
from pallas_kernels.delta.tokens import Tokens
from pallas_kernels.gpu import lanes
from pallas_kernels.gpu.floats import Floats
from pallas_kernels.gpu.kernel import Cta
from pallas_kernels.gpu.memory import Global
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.records import KdaRing, KdaScratch, KdaSnapshots, KdaState


def shared_words(config: Config, tokens: int, norm: output.Norm | None) -> dict[str, int]:
    words = {"tokens": tokens * recurrence.TOKEN_WORDS} | output.shared_words(config, tokens, norm)
    return words | (chunk.shared_words(tokens) if config.chunked else {})


def parts_meet(norm: output.Norm | None, scratch: KdaScratch[Global] | None) -> bool:
    """A head's CTAs must form a cluster for the norm, and before decode replaces the inputs that they all read."""
    return norm is not None or scratch is None


def delta_step(
    cta: Cta,
    *,
    inputs: Inputs,
    norm: output.Norm | None,
    state: KdaState[Global],
    scratch: KdaScratch[Global] | None,
    requests: Requests,
    layer: scalars.Scalar | None,
    out: Global,
    channels_first: windows.ChannelsFirst,
    is_one_request: bool,
    config: Config,
) -> None:
    """Without `scratch` this is decode: the arrays have no token axis, and the state is updated in place."""
    state = windows.by_tap(state, channels_first.state)
    if scratch:
        scratch = windows.by_tap(scratch, channels_first.scratch)
    else:
        qkv, logits, beta, out = (x.with_axis(1) for x in (inputs.qkv, inputs.logits, inputs.beta, out))
        inputs = dataclasses.replace(inputs, qkv=qkv, logits=logits, beta=beta)
        norm = norm and dataclasses.replace(norm, logits=norm.logits.with_axis(1))

    # Find this CTA's request, head and part.
    clustered = parts_meet(norm, scratch) and config.parts > 1
    unit = cta.index if clustered else lanes.divide(cta.index, config.parts)
    part = cta.member if clustered else cta.index & (config.parts - 1)
    request = 0 if is_one_request else lanes.divide(unit, inputs.heads)  # Knowing it saves 4% of so short a kernel.
    head = unit - request * inputs.heads
    share = Share.of(config, state.recurrent.dtype, part, cta.thread)
    worker = Worker(cta, config, inputs, head)

    @pl.when(request < requests.count)
    def _() -> None:
        if config.prefetch:
            _prefetch(worker, share, state, _read_layer(layer, state, scratch), requests, request)
        lanes.await_previous_kernel()

        # Start every load: first those that need no slot, then those of the request's state.
        current, places = _read_layer(layer, state, scratch), requests.read(request)
        loads = worker.fetch(request)
        if norm:
            output.fetch_norm(cta, config, inputs.tokens, norm, request, head)
        pool, spare = pools.in_layer(state, current.index), scratch and pools.in_layer(scratch, current.index)
        slot = Entry.of(pool.conv, places.slot, current.exists)
        mine = share.within(matrix := pool.recurrent[slot.index][head])
        tokens = Tokens(worker, loads, worker.fetch_history(pool.conv[slot.index], slot.exists), part)
        if config.late:
            share.prefetch(matrix, slot.exists)
        fetched = None if config.late else share.fetch(mine, slot.exists)

        # Stage the tokens, and record what a commit will need of them.
        row = Entry.of(spare.conv, places.scratch_row, slot.exists) if spare else slot
        ring = spare if isinstance(spare, KdaRing) else None
        if spare:
            tokens.write_windows(lambda token: spare.conv[row.index][token], row.exists)
        tokens.stage(ring, Entry.of(ring.k, places.ring_row, slot.exists) if ring else row)

        # Run them through the state.
        if config.chunked:
            chunk.write_outputs(cta, inputs.tokens, matrix, slot.exists)
        else:
            fetched = fetched or share.fetch(mine, slot.exists)
            lanes.sync_cta()  # The tokens are staged.
            snapshots = spare.recurrent[row.index] if isinstance(spare, KdaSnapshots) else None
            rows = _recur(worker, share, share.widen(fetched), slot.exists, snapshots, row.exists)
            if not spare:
                share.store(mine, rows, slot.exists)

        (lanes.sync_cluster if clustered else lanes.sync_cta)()  # The outputs are complete, and the history is read.
        if not spare:
            tokens.write_windows(lambda _: pool.conv[slot.index], slot.exists)
        output.write(cta, config, inputs.tokens, norm, part, out[request], head, slot.exists)


def _read_layer(layer: scalars.Scalar | None, state: KdaState[Global], scratch: KdaScratch[Global] | None) -> Entry:
    layered = [x for x in (state, scratch) if x is not None and pools.has_layers(x)]
    if layer is None:
        return Entry(0, True)
    index = scalars.read(layer)
    return Entry(index, lanes.below(index, layered[0].conv.shape[0]))


def _prefetch(
    worker: Worker, share: Share, state: KdaState[Global], layer: Entry, requests: Requests, request: Value
) -> None:
    """What is read here may be stale, so nothing comes of it but hints to L2."""
    pool = pools.in_layer(state, layer.index)
    slot = Entry.of(pool.conv, requests.read(request).slot, layer.exists)
    worker.prefetch_weights()
    worker.prefetch_history(pool.conv[slot.index], slot.exists)
    share.prefetch(pool.recurrent[slot.index][worker.head], slot.exists)


class _Progress(NamedTuple):
    rows: Rows
    terms: Floats
    """Of the last token's outputs. They are summed during the next token, whose arithmetic hides the shuffles."""


def _recur(worker: Worker, share: Share, rows: Rows, live: Value, snapshots: Global | None, wanted: Value) -> Rows:
    """Fills the CTA's outputs, and if `wanted` the snapshots `[T, H, V, K]`. Returns the last state."""
    shared, tokens = worker.cta.shared, worker.inputs.tokens
    first_snapshot = snapshots and share.within(snapshots[0][worker.head])

    def take(token: Value, before: _Progress) -> _Progress:
        staged = shared.tokens + token * recurrence.TOKEN_WORDS
        rows = share.advance(before.rows, staged)
        if snapshots and first_snapshot:
            share.store(first_snapshot.advance(token, snapshots.strides[0]), rows, wanted)
        terms = share.query(rows, staged)
        share.write_outputs(before.terms, shared.outputs + (token - 1) * DIM, token > 0)
        return _Progress(rows, terms)

    first = _Progress(rows, Floats([lanes.i32(0)] * len(rows)))
    last = lanes.repeat(0, lanes.pick(live, tokens, 0), 1, take, first)
    share.write_outputs(last.terms, shared.outputs + (tokens - 1) * DIM, True)
    return last.rows
