"""The last kernel of a prefill, in tiles: it takes a request's state through its chunks, and writes the outputs.

A CTA has half a head of one request. A consumer keeps those 64 rows of the state `S` in its registers, and a producer
has TMA copy the chunks. Everything is transposed, so that each result is the next left operand as it is:

    errors     = V^T - S K^T             with K and Q decayed since the chunk's start
    updates    = errors (the keys' mixer)^T
    outputs    = S Q^T + updates (the queries' mixer)^T
    S          = S * decay + updates K   with K times beta, as it will have decayed by the chunk's end

Shared memory:
    vectors, values, mixers, gates    56 or 72 KiB for each of three stages
    outputs                           8 KiB

A few requests are bound by the latency of those products, three of which wait for each other. Many are bound by memory.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.delta.config import DIM
from pallas_kernels.delta.prefill import chunks, states
from pallas_kernels.delta.prefill.chunks import CHUNK, Sequence, Sequences, Target
from pallas_kernels.delta.prefill.states import ROWS
from pallas_kernels.gpu import accumulators, lanes, tiles
from pallas_kernels.gpu.accumulators import Accumulator
from pallas_kernels.gpu.memory import Global
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.gpu.pytree import pytree, static

_BY_TOKEN = ROWS, CHUNK
_WHOLE_DECAY = chunks.SINCE_START + CHUNK - 1
_STAGES = 3
_CONSUMER, WARPGROUPS = 0, 2
PARTS = DIM // ROWS
"""CTAs for each head. One with two consumers would copy the keys only once, but was measured to be no quicker."""


def shared(dtype: np.dtype, per_channel: bool) -> dict[str, object]:
    return dict(
        vectors=tiles.operand((_STAGES, chunks.vector_rows(per_channel), DIM), dtype),
        values=tiles.operand((_STAGES, CHUNK, ROWS), dtype),
        mixers=tiles.operand((_STAGES, 2 * CHUNK, CHUNK), dtype),
        outputs=tiles.Rows((CHUNK, ROWS), dtype),
        gates=plgpu.SMEM((_STAGES, chunks.DECAY_WORDS), jnp.float32),
        arrived=plgpu.Barrier(num_arrivals=4, num_barriers=_STAGES),
        read=plgpu.Barrier(num_barriers=_STAGES),
    )


@pytree
class Operands:
    vectors: jax.Ref
    values: jax.Ref
    mixers: jax.Ref
    gates: jax.Ref
    out: jax.Ref
    final: Global
    initial: Global | None
    is_in_place: bool = static()
    """Then `final` is the pool that the states are read from too."""
    heads: int = static()
    group: int = static()
    """So many heads have one entry of `vectors`."""
    per_channel: bool = static()
    scale: float = static()


def scan_chunks(warpgroup: tiles.Warpgroup, *, operands: Operands, sequences: Sequences) -> None:
    unit, first_row = lanes.divide(warpgroup.cta, PARTS), (warpgroup.cta & PARTS - 1) * ROWS
    request = lanes.divide(unit, operands.heads)
    warpgroup.await_previous_kernel()
    scan = _Scan(warpgroup, operands, sequences.read(request), unit - request * operands.heads, first_row)
    lax.cond(warpgroup.index == _CONSUMER, scan.consume, scan.produce)


def _next(stage: Value) -> Value:
    return lanes.pick(stage == _STAGES - 1, 0, stage + 1)


@dataclasses.dataclass(frozen=True)
class _Scan:
    warpgroup: tiles.Warpgroup
    operands: Operands
    sequence: Sequence
    head: Value
    first_row: Value

    @property
    def _count(self) -> Value:
        """Of the chunks."""
        return lanes.pick(self.sequence.own.exists, lanes.divide_up(self.sequence.own.length, CHUNK), 0)

    def produce(self) -> None:
        x, shared = self.operands, self.warpgroup.shared

        def send(chunk: Value, stage: Value) -> Value:
            entry = (self.sequence.first_chunk + chunk) * x.heads + self.head
            pl.when(chunk >= _STAGES)(lambda: plgpu.barrier_wait(shared.read.at[stage]))
            for source, target in (
                (x.vectors.at[lanes.divide(entry, x.group)], shared.vectors),
                (x.values.at[entry, :, pl.ds(self.first_row, ROWS)], shared.values),
                (x.mixers.at[entry], shared.mixers),
                (x.gates.at[entry, : chunks.DECAY_WORDS], shared.gates),
            ):
                plgpu.copy_gmem_to_smem(source, target.at[stage], shared.arrived.at[stage])
            return _next(stage)

        lanes.repeat(0, self._count, 1, send, lanes.ZERO)

    def consume(self) -> None:
        x, sequence, shared = self.operands, self.sequence, self.warpgroup.shared
        part = states.Part(self.warpgroup.is_interpreted, sequence.layer, self.head, self.first_row)

        def keep(target: Target, state: jax.Array, where: Value) -> None:
            pl.when(target.exists & where)(lambda: part.store(x.final, target.slot, state))

        def take(chunk: Value, carry: tuple[Value, jax.Array]) -> tuple[Value, jax.Array]:
            stage, state = carry
            plgpu.barrier_wait(shared.arrived.at[stage])
            shapes = *[_BY_TOKEN] * 3, states.SHAPE
            state = accumulators.scoped(self.warpgroup, self._advance, shapes, chunk, stage, state)
            if self.warpgroup.is_interpreted:  # On a GPU all that was read from the stage has been used by now.
                plgpu.commit_smem()
            pl.when(chunk + _STAGES < self._count)(lambda: plgpu.barrier_arrive(shared.read.at[stage]))
            if sequence.tracked:
                keep(sequence.tracked, state, (chunk + 1) * CHUNK == sequence.tracked.length)
            return _next(stage), state

        if pool := x.final if x.is_in_place else x.initial:
            state = part.load(pool, sequence.own.slot, sequence.has_state)
        else:
            state = plgpu.layout_cast(jnp.zeros(states.SHAPE), plgpu.Layout.WGMMA)
        keep(sequence.own, lanes.repeat(0, self._count, 1, take, (lanes.ZERO, state))[1], True)
        plgpu.wait_smem_to_gmem(0)

    def _advance(self, chunk: Value, stage: Value, state: jax.Array, *sums: Accumulator) -> jax.Array:
        """`read(pending=1)` leaves the latest product running, which hides the work that follows."""
        (recalled, outputs, updates, new_state), shared, dtype = sums, self.warpgroup.shared, self.operands.out.dtype
        per_channel, gates = self.operands.per_channel, shared.gates.at[stage]
        vectors, mixers = (functools.partial(_rows_of, x.at[stage]) for x in (shared.vectors, shared.mixers))

        def decayed(x: jax.Array, place: int) -> jax.Array:
            """A decay by channel is in the operands already."""
            return x if per_channel else x * accumulators.spread(gates.at[pl.ds(place, CHUNK)], _BY_TOKEN, 1)

        narrow = state.astype(dtype)
        recalled.add(narrow, vectors(chunks.KEYS), transposed=True)
        state *= accumulators.spread(gates, states.SHAPE, 1) if per_channel else gates[_WHOLE_DECAY]
        values = accumulators.load_transposed(self.warpgroup, shared.values.at[stage])
        predicted = recalled.read()
        outputs.add(narrow, vectors(chunks.QUERIES), transposed=True)
        errors = values.astype(jnp.float32) - decayed(predicted, chunks.SINCE_START)
        updates.add(errors.astype(dtype), mixers(chunks.OF_KEYS), transposed=True)
        so_far = None if per_channel else decayed(outputs.read(pending=1), chunks.SINCE_START)
        found = updates.read()
        if so_far is not None:
            outputs.write(so_far)
        new_state.write(state)
        narrow, at_end = found.astype(dtype), decayed(found, chunks.TO_END).astype(dtype)
        outputs.add(narrow, mixers(chunks.OF_QUERIES), transposed=True)
        new_state.add(at_end, vectors(chunks.KEYS_TO_END if per_channel else chunks.KEYS))
        self._write(chunk, (outputs.read(pending=1) * self.operands.scale).astype(dtype))
        return new_state.read()

    def _write(self, chunk: Value, outputs: jax.Array) -> None:
        """The rows past a request's end are another's, so its last chunk goes a row at a time."""
        views = self.warpgroup.shared.outputs
        start, left = self.sequence.start + chunk * CHUNK, self.sequence.own.length - chunk * CHUNK
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        accumulators.store_transposed(self.warpgroup, views.for_wgmma, outputs)
        plgpu.commit_smem()

        def copy(first: Value, count: int) -> None:
            target = self.operands.out.at[pl.ds(start + first, count), self.head, pl.ds(self.first_row, ROWS)]
            plgpu.copy_smem_to_gmem(views.for_copies.at[pl.ds(first, count)], target)

        lax.cond(left >= CHUNK, lambda: copy(0, CHUNK), lambda: lanes.for_each(0, left)(lambda row: copy(row, 1)))


def _rows_of(ref: Any, first: int) -> Any:
    return ref.at[pl.ds(first, CHUNK)]
