"""The kernel of verify and decode, from raw projections to output.

A block has one head of one request, or some of its rows. It stages all tokens (`tokens`), runs them through the state
in its registers (`recurrence`, or `chunk`), and writes the outputs (`output`). A token takes 3 KiB of shared memory.
With snapshots it is bound by its stores; with a ring, by instruction issue, or if chunked by memory.
"""

import dataclasses
from typing import Any

from jax.experimental import pallas as pl

from pallas_kernels import scalars
from pallas_kernels.gpu import lanes
from pallas_kernels.gpu.floats import Floats
from pallas_kernels.gpu.kernel import Block
from pallas_kernels.gpu.memory import Global
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.kda import chunk, output, pools, recurrence, tokens, windows
from pallas_kernels.kda.config import DIM, Config
from pallas_kernels.kda.pools import Entry, Requests
from pallas_kernels.records import KdaRing, KdaScratch, KdaSnapshots, KdaState


def shared_words(config: Config, count: int, norm: output.Norm | None) -> dict[str, int]:
    words = {"tokens": count * recurrence.TOKEN_WORDS} | output.shared_words(config, count, norm)
    return words | (chunk.shared_words(count) if config.chunked else {})


def parts_meet(norm: output.Norm | None, scratch: KdaScratch | None) -> bool:
    """A head's blocks must form a cluster for the norm, and before decode replaces the inputs that they all read."""
    return norm is not None or scratch is None


def kda_step(
    block: Block,
    *,
    inputs: tokens.Inputs,
    norm: output.Norm | None,
    state: KdaState,
    scratch: KdaScratch | None,
    requests: Requests,
    layer: Any,
    out: Global,
    channels_first: tuple[bool, bool],
    is_one_request: bool,
    config: Config,
) -> None:
    """Without `scratch` the arrays have no token axis, and the state is updated in place."""
    state, scratch = windows.by_tap(state, channels_first[0]), windows.by_tap(scratch, channels_first[1])
    if scratch is None:
        qkv, gate, beta, out = (x.with_axis(1) for x in (inputs.qkv, inputs.gate, inputs.beta, out))
        inputs = dataclasses.replace(inputs, qkv=qkv, gate=gate, beta=beta)
        norm = norm and dataclasses.replace(norm, gate=norm.gate.with_axis(1))
    clustered = parts_meet(norm, scratch) and config.parts > 1
    unit = block.index if clustered else lanes.divide(block.index, config.parts)
    part = block.rank if clustered else block.index & (config.parts - 1)
    request = 0 if is_one_request else lanes.divide(unit, inputs.heads)  # Knowing it saves 4% of so short a kernel.
    head = unit - request * inputs.heads
    share = recurrence.Share.of(config, state.recurrent.dtype, part, block.thread)
    preparer = tokens.Preparer(block, config, inputs, head, part)

    def read_layer() -> tuple[Value, Value]:
        index = scalars.read(layer)
        layered = [x for x in (state, scratch) if x is not None and pools.has_layers(x)]
        return index, lanes.below(index, layered[0].conv.shape[0]) if layered else True

    def prefetch() -> None:
        """What is read here may be stale, so nothing comes of it but hints to L2."""
        index, exists = read_layer()
        pool = pools.in_layer(state, index)
        slot = Entry.of(pool.conv, requests.read(request)[0], exists)
        preparer.prefetch_weights()
        preparer.prefetch_history(pool.conv[slot.index], slot.exists)
        share.prefetch(pool.recurrent[slot.index][head], slot.exists)

    def recur(rows: recurrence.Rows, live: Value, snapshots: Global | None, wanted: Value) -> recurrence.Rows:
        """Each token's outputs are summed during the next, whose arithmetic hides the shuffles."""
        outputs, first = block.shared.outputs, snapshots and share.within(snapshots[0][head])

        def token(t: Value, carry: tuple[recurrence.Rows, Floats]) -> tuple[recurrence.Rows, Floats]:
            staged = block.shared.tokens + t * recurrence.TOKEN_WORDS
            rows = share.advance(carry[0], staged)
            if snapshots and first:
                share.store(first.advance(t, snapshots.strides[0]), rows, wanted)
            terms = share.query(rows, staged)
            share.write_outputs(carry[1], outputs + (t - 1) * DIM, t > 0)
            return rows, terms

        unused = Floats([lanes.i32(0)] * len(rows))
        rows, terms = lanes.repeat(0, lanes.pick(live, inputs.tokens, 0), 1, token, (rows, unused))
        share.write_outputs(terms, outputs + (inputs.tokens - 1) * DIM, True)
        return rows

    @pl.when(request < requests.count)
    def _() -> None:
        if config.prefetch:
            prefetch()
        lanes.await_previous_kernel()
        index, exists = read_layer()
        indices = requests.read(request)
        preparer.fetch_inputs(request)
        if norm:
            output.fetch_norm(block, config, inputs.tokens, norm, request, head)
        pool, spare = pools.in_layer(state, index), scratch and pools.in_layer(scratch, index)
        slot = Entry.of(pool.conv, indices[0], exists)
        mine = share.within(matrix := pool.recurrent[slot.index][head])
        preparer.fetch_history(pool.conv[slot.index], slot.exists)
        if config.late:
            share.prefetch(matrix, slot.exists)
        fetched = None if config.late else share.fetch(mine, slot.exists)

        row = Entry.of(spare.conv, indices[1], slot.exists) if spare else slot
        ring = spare if isinstance(spare, KdaRing) else None
        if spare:
            preparer.write_windows(lambda token: spare.conv[row.index][token], row.exists)
        preparer.stage(ring, Entry.of(ring.k, indices[2], slot.exists) if ring else row)
        if config.chunked:
            chunk.write_outputs(block, inputs.tokens, matrix, slot.exists)
        else:
            fetched = fetched or share.fetch(mine, slot.exists)
            lanes.sync_block()  # The tokens are staged.
            snapshots = spare.recurrent[row.index] if isinstance(spare, KdaSnapshots) else None
            rows = recur(share.widen(fetched), slot.exists, snapshots, row.exists)
            if not spare:
                share.store(mine, rows, slot.exists)
        (lanes.sync_cluster if clustered else lanes.sync_block)()  # The outputs are complete, the history read.
        if not spare:
            preparer.write_windows(lambda _: pool.conv[slot.index], slot.exists)
        output.write(block, config, inputs.tokens, norm, part, out[request], head, slot.exists)
