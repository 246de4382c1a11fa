"""The launches of decode, verify and commit, for any gate."""

import dataclasses

import jax

from pallas_kernels import checks, scalars
from pallas_kernels.delta import arguments, commit, config, layouts, output, pools, step, tree, windows
from pallas_kernels.delta.arguments import Commit, Decode, Verify
from pallas_kernels.delta.config import MOST_AT_ONCE, Config
from pallas_kernels.delta.gate import Gate
from pallas_kernels.delta.loads import Inputs
from pallas_kernels.delta.place import Operands, TokenSlots
from pallas_kernels.delta.windows import Order
from pallas_kernels.gpu.buffer import Buffer, Size, bucket, elementwise
from pallas_kernels.gpu.launcher import Launcher, Resources, bind
from pallas_kernels.indices import Indices
from pallas_kernels.records import KdaRing, KdaScratch, KdaWeights

_WINDOWS = Config(threads=128, rows=8)
"""One CTA for a whole head."""


def _kind(scratch: KdaScratch[Buffer], chunked: bool = False) -> config.Kind:
    return ("chunked" if chunked else "ring") if isinstance(scratch, KdaRing) else "snapshots"


def _for_tuning(launcher: Launcher, requests: int) -> int:
    """Warming up at each power of two must find every kernel."""
    return bucket(requests) if launcher.passes_sizes else requests


def _operands(call: Decode[Buffer] | Verify[Buffer], gate: Gate, out: Buffer) -> Operands:
    weights, scratch, norm, by_token, skip_slot = call.weights, None, None, None, None
    logits = call.gate if gate.per_channel else None
    layouts.check_projections(call.qkv.ndim - 2, qkv=call.qkv, gate=logits, norm_gate=call.norm_gate)
    layouts.check_weight_alignment(weights, gate.per_channel)
    if isinstance(call, Verify):
        scratch, requests = call.scratch, pools.Requests(call.slots, call.scratch_rows, call.ring_rows)
    else:
        requests, skip_slot = pools.Requests(call.slots), None if call.skip_slot is None else Size(call.skip_slot)
        if call.token_slots and call.accepted:
            by_token = TokenSlots(elementwise(call.token_slots), call.accepted)
    layouts.check_pools(state=call.state, scratch=scratch)
    checks.aligned("out", out)
    if call.norm_gate and weights.norm:
        norm = output.Norm(call.norm_gate, weights.norm, gate, float(call.norm_eps), call.norm_gate.alignment)
    inputs = Inputs(
        call.qkv,
        logits or elementwise(call.gate),
        call.beta,
        KdaWeights(weights.conv, weights.a_log, weights.dt_bias, weights.conv_bias),
        call.row_starts,
        arguments.most_tokens(call),
        arguments.heads_of(call),
        gate,
        call.round_conv,
        min(x.alignment for x in (call.qkv, logits) if x),
    )
    state_order = Order.of(call.state.conv, slides=by_token is not None)
    scratch_order = Order.of(scratch.conv, slides=windows.slides(scratch.conv)) if scratch else None
    return Operands(
        inputs, norm, call.state, scratch, requests, by_token, skip_slot, scalars.operand(call.layer), out,
        state_order, scratch_order, is_one_request=bool(call.slots.shape[0] == 1),
    )  # fmt: skip


def _choose(launcher: Launcher, x: Operands, requests: int, kind: config.Kind, is_tree: bool) -> tuple[Config, bool]:
    """Also whether the CTAs that read a window meet, so that they can replace it. A head's must meet for a norm."""
    device, heads = launcher.device, x.inputs.heads
    all_heads = _for_tuning(launcher, requests) * heads.values
    chosen = config.for_step(device, all_heads, x.inputs.tokens, kind, is_tree=is_tree, overlaps=launcher.overlaps)
    if not x.scratch and (together := config.clustered(device, chosen, heads.group, kind, is_tree=is_tree)):
        return together, True
    return (config.clustered(device, chosen, 1, kind, is_tree=is_tree) if x.norm else None) or chosen, False


def launch_step(launcher: Launcher, call: Decode[Buffer] | Verify[Buffer], gate: Gate, out: Buffer) -> None:
    if not (out.shape[0] and (count := call.slots.shape[0])):
        return
    operands, parents = _operands(call, gate, out), None
    kind: config.Kind = "snapshots" if operands.inputs.tokens > 1 else "decode"
    if isinstance(call, Verify):
        kind, parents = _kind(call.scratch, call.chunked), call.parents
    is_tree, units = bool(parents or operands.inputs.tokens > MOST_AT_ONCE), count * operands.inputs.heads.values
    chosen, writes_window = _choose(launcher, operands, count, kind, is_tree)
    if is_tree:
        kernel = bind(tree.delta_tree, operands=operands, parents=elementwise(parents), config=chosen)
    else:
        kernel = bind(step.delta_step, operands=operands, writes_window=writes_window, config=chosen)
    launcher.per_thread(
        kernel,
        Resources(chosen.threads, chosen.cluster, step.shared_words(chosen, operands)),
        grid=units * chosen.parts // chosen.cluster,
        writes=[out],
        updates=jax.tree.leaves(operands.scratch or call.state),
    )
    if not (operands.scratch or writes_window):
        kernel = bind(step.delta_windows, operands=dataclasses.replace(operands, norm=None), config=_WINDOWS)
        launcher.per_thread(kernel, Resources(_WINDOWS.threads), grid=units, updates=[call.state.conv])


def launch_commit(launcher: Launcher, call: Commit[Buffer], out: None) -> None:
    state, scratch = call.state, call.scratch
    if not (count := call.slots.shape[0]):
        return
    layouts.check_pools(state=state, scratch=scratch)
    layers, heads = state.conv.shape[0] if pools.has_layers(state) else 1, layouts.heads_in(state)
    steps = call.parents.shape[1] if call.parents else layouts.held(scratch)
    chosen = config.for_commit(launcher.device, _for_tuning(launcher, count) * layers * heads.values, _kind(scratch))
    rows = (x and Indices.of(x) for x in (call.scratch_rows, call.ring_rows))
    tracked = [Indices.of(x) for x in (call.track_slots, call.track_steps) if x]
    kernel = bind(
        commit.delta_commit,
        state=state,
        scratch=scratch,
        requests=pools.Requests(Indices.of(call.slots), *rows),
        accepted=Indices.of(call.accepted),
        tracking=commit.Tracking(*tracked) if tracked else None,
        parents=elementwise(call.parents),
        layers=layers,
        heads=heads,
        steps=steps,
        state_order=Order.of(state.conv),
        scratch_order=Order.of(scratch.conv),
        config=chosen,
    )
    resources = Resources(chosen.threads, shared=commit.shared_words(scratch, steps))
    grid = count * layers * heads.values
    launcher.per_thread(kernel, resources, grid=grid * chosen.parts, updates=jax.tree.leaves(state))
