"""The launches of a prefill. `chunks` says what they hand on.

prepare_chunks    all chunks at once    the convolution, the norms, the gates, and the products of keys and queries
solve_chunks      all chunks at once    the matrices that mix a chunk's tokens
scan_chunks       chunk after chunk     the state, and the outputs
"""

import dataclasses

import jax

from pallas_kernels import checks, scalars
from pallas_kernels.delta import arguments, layouts
from pallas_kernels.delta.arguments import Prefill
from pallas_kernels.delta.config import DIM
from pallas_kernels.delta.gate import Gate
from pallas_kernels.delta.prefill import chunks, prepare, scan, solve, team
from pallas_kernels.delta.prefill.chunks import CHUNK, Chunks, Sequences
from pallas_kernels.delta.prefill.sources import Gates, Projections, Source
from pallas_kernels.delta.windows import Order
from pallas_kernels.gpu import tiles
from pallas_kernels.gpu.buffer import Buffer, Size, elementwise
from pallas_kernels.gpu.launcher import Launcher, bind

ARCHITECTURES = ("sm90",)


@dataclasses.dataclass(frozen=True)
class States:
    """Each `[(layers,) slots, H, V, K]`."""

    final: Buffer
    initial: Buffer | None = None
    is_in_place: bool = False


def _allocate(launcher: Launcher, source: Source, count: int) -> Chunks[Buffer]:
    by_key, by_head = count * source.units, count * source.heads.values
    return Chunks(
        vectors=launcher.empty((by_key, chunks.vector_rows(source.gates.per_channel), DIM), source.dtype),
        values=launcher.empty((by_head, CHUNK, DIM), source.dtype),
        products=launcher.empty((by_key, 2 * CHUNK, CHUNK), "float16"),
        gates=launcher.empty((by_head, chunks.GATE_WORDS), "float32"),
        used=launcher.empty((count,), "int32"),
    )


def launch(
    launcher: Launcher, source: Source, sequences: Sequences, requests: int, states: States, scale: float, out: Buffer
) -> None:
    checks.tileable("out", out)
    count, heads, per_channel = chunks.count(out.shape[0], requests), source.heads.values, source.gates.per_channel
    scratch, group = _allocate(launcher, source, count), source.group
    mixers, ctas = launcher.empty((count * heads, 2 * CHUNK, CHUNK), source.dtype), launcher.device.multiprocessors
    launcher.per_thread(
        bind(prepare.prepare_chunks, source=source, sequences=sequences, scratch=scratch, out=out, ctas=ctas),
        team.resources(prepare.shared_words(per_channel)),
        grid=ctas,
        writes=[*jax.tree.leaves(scratch), out],
        updates=jax.tree.leaves(getattr(source.vectors, "windows", None)),
    )

    vectors, values, products, gates = map(
        tiles.ref, (scratch.vectors, scratch.values, scratch.products, scratch.gates)
    )
    solving = bind(
        solve.solve_chunks,
        products=products, gates=gates, used=scratch.used, mixers=tiles.ref(mixers),
        heads=heads, group=group, per_channel=per_channel,
    )  # fmt: skip
    launcher.in_tiles(solving, solve.shared(source.dtype), grid=count * heads, writes=[mixers])

    operands = scan.Operands(
        vectors, values, tiles.ref(mixers), gates, tiles.ref(out), states.final, states.initial, states.is_in_place,
        heads, group, per_channel, scale,
    )  # fmt: skip
    launcher.in_tiles(
        bind(scan.scan_chunks, operands=operands, sequences=sequences),
        scan.shared(source.dtype, per_channel),
        grid=requests * heads * scan.PARTS,
        warpgroups=scan.WARPGROUPS,
        updates=[out, states.final],
        auto_barriers=False,
    )


def launch_layer(launcher: Launcher, call: Prefill[Buffer], gate: Gate, out: Buffer) -> None:
    if not out.shape[0]:
        return
    weights, state, requests, logits = call.weights, call.state, call.slots.shape[0], call.gate
    layouts.check_projections(0, qkv=call.qkv, gate=logits if gate.per_channel else None)
    layouts.check_weight_alignment(weights, gate.per_channel)
    layouts.check_pools(state=state)
    logits, beta = logits if gate.per_channel else elementwise(logits), elementwise(call.beta)
    source = Source(
        Projections(call.qkv, weights.conv, weights.conv_bias, state.conv, Order.of(state.conv)),
        Gates(logits, weights.a_log, weights.dt_bias, beta, gate, beta_limit=1.0, alignment=logits.alignment),
        arguments.heads_of(call),
        normalises=True,
        alignment=call.qkv.alignment,
    )
    assert call.row_starts
    sequences = Sequences(
        call.row_starts, Size(out.shape[0]), Size(requests), call.slots, Size(state.conv.shape[-3]),
        -1 if call.skip_slot is None else Size(call.skip_slot), scalars.operand(call.layer), Size(state.conv.shape[0]),
        elementwise(call.has_state), call.track_slots, call.track_lengths,
    )  # fmt: skip
    launch(launcher, source, sequences, requests, States(state.recurrent, is_in_place=True), DIM**-0.5, out)
