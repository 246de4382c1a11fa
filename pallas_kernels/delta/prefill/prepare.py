"""The first kernel of a prefill: from the inputs to each chunk's operands, in a scratch that TMA can copy from.

It is per thread, since it reads inputs of any alignment, and shares its convolution with decode. A team takes a chunk
of one head of q and k, and of the heads of v that use it. Each of its eight warps prepares eight tokens, and then has
16 rows of the products of the keys or of the queries with the keys.

Shared memory, for each team:
    operands           40 or 60 KiB    of those products
    totals, bridges    8 KiB           for a decay by channel; see `decays`

It is bound by memory, and for a decay by channel almost as much by the special-function unit.
"""

import functools

import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

from pallas_kernels.delta import convolution
from pallas_kernels.delta.config import DIM
from pallas_kernels.delta.heads import K_VECTOR, Q_VECTOR, V_VECTOR
from pallas_kernels.delta.prefill import chunks, decays
from pallas_kernels.delta.prefill.chunks import CHUNK, Chunks, Sequences
from pallas_kernels.delta.prefill.decays import BLOCK, ByChannel
from pallas_kernels.delta.prefill.sources import RUN, Projections, Reader, Source
from pallas_kernels.delta.prefill.team import TEAMS, WARPS, Team
from pallas_kernels.delta.windows import CHANNELS, Raw
from pallas_kernels.gpu import floats, lanes, packed, tensor_core
from pallas_kernels.gpu.floats import Floats
from pallas_kernels.gpu.kernel import Cta
from pallas_kernels.gpu.memory import Global, Shared
from pallas_kernels.gpu.ptx import Value

_BF16 = np.dtype(jnp.bfloat16)
_PITCH = DIM // 2 + 16
"""Words for a row of an operand, with a gap that spares two rows a bank conflict."""


def shared_words(per_channel: bool) -> dict[str, int]:
    return {"operands": chunks.vector_rows(per_channel) * _PITCH} | (decays.SHARED_WORDS if per_channel else {})


def prepare_chunks(
    cta: Cta, *, source: Source, sequences: Sequences, scratch: Chunks[Global], out: Global, ctas: Value
) -> None:
    team = Team.of(cta, shared_words(source.gates.per_channel))
    lanes.await_previous_kernel()
    for_each_unit = lanes.for_each(team.place * ctas + cta.index, scratch.products.shape[0], TEAMS * ctas)
    for_each_unit(lambda unit: _prepare(team.afresh(), unit, source, sequences, scratch, out))


def _prepare(
    team: Team, unit: Value, source: Source, sequences: Sequences, scratch: Chunks[Global], out: Global
) -> None:
    chunk, warp, lane, group = lanes.divide(unit, source.units), team.warp, team.thread & 31, source.group
    head = (unit - chunk * source.units) * group
    sequence = sequences.read(sequences.find(chunk, lane))
    first = (chunk - sequence.first_chunk) * CHUNK
    has_rows = lanes.below(first, sequence.own.length)
    scratch.used.at(chunk).store(4, [lanes.pick(has_rows & sequence.own.exists, 1, 0)], where=team.thread + head == 0)

    def clear(start: Value, stop: Value) -> None:
        @lanes.for_each(start + warp, stop, WARPS)
        def _(row: Value) -> None:
            for i in range(group):
                out.at(row, head + i, CHANNELS * lane).store(2 * CHANNELS, [0, 0])

    # Rows of padding get zeros. So do those before and after all requests', among the 64 with this chunk's number.
    end = lanes.pick(has_rows, lanes.least(first + CHUNK, sequence.own.length), first)
    clear(sequence.start + first, sequence.start + lanes.pick(sequence.own.exists, first, end))
    start, stop = chunk * CHUNK, lanes.least((chunk + 1) * CHUNK, sequences.rows)
    clear(start, lanes.least(stop, sequences.start(0)))
    clear(lanes.greatest(start, sequences.start(sequences.requests)), stop)

    @pl.when(has_rows & sequence.own.exists)
    def _() -> None:
        def reader() -> Reader:
            mine = team.afresh()
            return Reader(source, sequence, first + mine.warp * RUN, mine.thread & 31)

        entry = chunk * source.heads.values + head
        _prepare_keys(team, reader(), head, group, scratch.vectors[unit], scratch.gates[entry])
        team.sync()  # The operands are there.
        _multiply(team.afresh(), source, scratch.products[unit])

        @lanes.for_each(0, group)
        def _(i: Value) -> None:
            _prepare_values(reader(), head + i, scratch.values[entry + i], scratch.gates[entry + i])

        if isinstance(given := source.vectors, Projections):

            @lanes.for_each(0, lanes.pick(first + warp == 0, V_VECTOR + group, 0))
            def _(i: Value) -> None:
                reader().replace_windows(given, lanes.least(i, V_VECTOR), head + lanes.greatest(i - V_VECTOR, 0))


def _prepare_values(reader: Reader, head: Value, values: Global, gates: Global) -> None:
    raw, first_row = reader.fetch(V_VECTOR, head), reader.first & CHUNK - 1
    pl.when(first_row == 0)(lambda: decays.store_scalars(reader, head, gates))
    for token, pairs in enumerate(reader.finish(V_VECTOR, head, raw)):
        values.at(first_row + token, CHANNELS * reader.lane).store(2 * CHANNELS, pairs)


def _prepare_keys(team: Team, reader: Reader, head: Value, group: int, vectors: Global, gates: Global) -> None:
    """And the queries. The operands in shared memory are in the order of `vectors`."""
    source, first_row, lane = reader.source, team.warp * RUN, reader.lane
    logits, decay = reader.fetch_logits(head) if source.gates.per_channel else None, None
    for vector, i in (Q_VECTOR, 0), (K_VECTOR, 0), *((V_VECTOR, i) for i in range(group)):
        reader.prefetch(vector, head + i)
    if logits:
        decay = decays.by_channel(team, reader, head, logits, gates)
    else:
        team.sync()  # The previous operands have been read, as the barrier in `by_channel` also ensures.

    def put(row: Value, x: Floats, factor: Floats | None = None) -> None:
        stored = floats.narrow(x * factor if factor else x, source.dtype)
        vectors.at(first_row + row, CHANNELS * lane).store(2 * CHANNELS, stored)
        team.shared.operands.store((first_row + row) * _PITCH + 2 * lane, *(x.pack() if factor else stored))

    beta = reader.beta(head, lane & RUN - 1) if decay else None

    def put_to_end(keys: list[Floats], decay: ByChannel, beta: Floats) -> None:
        for token, (x, since_centre) in enumerate(zip(keys, decay.since_centre, strict=True)):
            factor = decay.centre_to_end * Floats([lanes.shuffle(beta.words[0], token)])
            put(chunks.KEYS_TO_END + token, x * floats.reciprocal(since_centre), factor)

    @lanes.for_each(Q_VECTOR, V_VECTOR)  # Unrolled, it would need more registers than there are.
    def _(vector: Value) -> None:
        mine = _normalised(source, reader.finish(vector, head, reader.fetch(vector, head)))
        place = lanes.pick(vector == Q_VECTOR, chunks.QUERIES, chunks.KEYS)
        for token, x in enumerate(mine):
            put(place + token, x * decay.since_centre[token] if decay else x, decay and decay.start_to_centre)
        if decay and beta:
            pl.when(vector == K_VECTOR)(functools.partial(put_to_end, mine, decay, beta))


def _normalised(source: Source, tokens: list[Raw]) -> list[Floats]:
    vectors = [floats.widen(pairs, source.dtype) for pairs in tokens]
    if not source.normalises:
        return vectors
    factors = convolution.reciprocal_norms(vectors)
    return [x * factors[i] for i, x in enumerate(vectors)]


def _multiply(team: Team, source: Source, products: Global) -> None:
    """Up to the diagonal, a block at a time. Warps that share a scheduler have as many blocks between them."""
    per_channel, quad, quarter = source.gates.per_channel, team.thread >> 2 & 7, team.thread & 3
    block, is_queries = team.warp >> 1 ^ team.warp >> 2, team.warp & 1 == 1
    row = BLOCK * block + quad

    def load(memory: Shared) -> list[Value]:
        return [x for i in range(0, DIM // 2, 16) for x in memory.load(i + 4 * quarter, 4)]

    left = team.shared.operands + (lanes.pick(is_queries, chunks.QUERIES, chunks.KEYS) + row) * _PITCH
    top, bottom = load(left), load(left + 8 * _PITCH)
    right = team.shared.operands + (chunks.KEYS_TO_END if per_channel else chunks.KEYS) * _PITCH

    @lanes.for_each(0, block + 1)
    def _(other: Value) -> None:
        bridge = load(team.shared.bridges + decays.bridge_index(block, other)) if per_channel else None
        halves = []
        for half in range(2):  # The keys are dealt so that a lane ends with four consecutive columns.
            keys = load(right + (BLOCK * other + 4 * (quad >> 1) + 2 * half + (quad & 1)) * _PITCH)
            if bridge:
                keys = [
                    packed.multiply_pairs(packed.multiply_pairs(x, h), h) for x, h in zip(keys, bridge, strict=True)
                ]
            halves.append(tensor_core.dot(top, bottom, keys, _BF16 if per_channel else source.dtype))
        for i, (first, second) in enumerate(zip(*halves, strict=True)):
            place = lanes.pick(is_queries, chunks.OF_QUERIES, chunks.OF_KEYS) + row + 8 * i
            words = floats.narrow(Floats(first + second), products.dtype)
            products.at(place, BLOCK * other + 4 * quarter).store(8, words)
