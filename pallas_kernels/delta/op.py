"""The arguments of verify, decode and commit: their checks and their launches, for any gate."""

import jax

from pallas_kernels import axes, checks, scalars
from pallas_kernels.delta import commit, config, layouts, output, pools, step, windows
from pallas_kernels.delta.config import DIM, MAX_TOKENS
from pallas_kernels.delta.gate import Gate
from pallas_kernels.delta.loads import Inputs
from pallas_kernels.gpu.buffer import Buffer, bucket
from pallas_kernels.gpu.launcher import Launcher, Resources, bind
from pallas_kernels.indices import Indices
from pallas_kernels.op import Empty, arguments
from pallas_kernels.records import KdaRing, KdaScratch, KdaSnapshots, KdaState, KdaWeights

AXES = axes.vectors("slots", "accepted", "scratch_rows", "ring_rows", "track_slots", "track_steps")
AXES |= axes.vectors("weights.a_log", "weights.dt_bias") | {"weights.conv": 2, "layer": 0}


@arguments
class Step[A]:
    """Decode's arguments, which verify has too."""

    qkv: A
    gate: A
    beta: A
    weights: KdaWeights[A]
    state: KdaState[A]
    slots: A
    norm_gate: A | None
    norm_eps: float
    round_conv: bool
    layer: int | A | None


@arguments
class Verify[A](Step[A]):
    scratch: KdaScratch[A]
    scratch_rows: A | None
    ring_rows: A | None
    chunked: bool


@arguments
class Commit[A]:
    state: KdaState[A]
    scratch: KdaScratch[A]
    slots: A
    accepted: A
    scratch_rows: A | None
    ring_rows: A | None
    track_slots: A | None
    track_steps: A | None


# ---- Verify and decode


def _check_tokens(call: Step[Buffer], out: Buffer | None, *leading_axes: str) -> list[int]:
    """Returns the sizes of the inputs' leading axes."""
    *lead, channels = checks.array("qkv", call.qkv, layouts.ACTIVATIONS, *leading_axes, "3 * heads * 128").shape
    heads, rest = divmod(channels, 3 * DIM)
    if rest or not heads:
        raise ValueError(f"qkv must have 3 * heads * {DIM} channels, got {channels}")
    if not all(0 < tokens <= MAX_TOKENS for tokens in lead[1:]):
        raise ValueError(f"qkv must have from 1 to {MAX_TOKENS} tokens a request, got {lead[1]}")
    dtype, weights = call.qkv.dtype.name, call.weights
    checks.array("gate", call.gate, [dtype], *lead, heads, DIM)
    checks.array("beta", call.beta, checks.WIDEST_FIRST, *lead, heads)
    checks.optional("norm_gate", call.norm_gate, [dtype], *lead, heads, DIM)
    checks.output("out", out, dtype, *lead, heads, DIM, exact=True)
    checks.record("weights", weights, KdaWeights)
    checks.array("weights.conv", weights.conv, checks.WIDEST_FIRST, channels, windows.TAPS + 1)
    checks.array("weights.a_log", weights.a_log, checks.WIDEST_FIRST, heads)
    checks.array("weights.dt_bias", weights.dt_bias, checks.WIDEST_FIRST, heads * DIM)
    checks.optional("weights.conv_bias", weights.conv_bias, checks.WIDEST_FIRST, channels)
    checks.optional("weights.norm", weights.norm, checks.WIDEST_FIRST, DIM)
    if (call.norm_gate is None) != (weights.norm is None):
        raise ValueError("norm_gate and weights.norm must be given together, or both be None")
    layouts.check_state(call.state, heads)
    checks.array("slots", call.slots, checks.INDEX, lead[0])
    checks.number("norm_eps", call.norm_eps, 1)
    checks.flag("round_conv", call.round_conv)
    return lead


def check_verify(call: Verify[Buffer], out: Buffer | None) -> None:
    requests, tokens = _check_tokens(call, out, "requests", "tokens")
    layouts.check_scratch(call.scratch, call.state, tokens, call.qkv.dtype.name)
    layouts.check_written(scratch=call.scratch)
    layouts.check_rows(requests, call.state, call.scratch, call.scratch_rows, call.ring_rows)
    layouts.check_layer(call.layer, state=call.state, scratch=call.scratch)
    checks.flag("chunked", call.chunked)


def check_decode(call: Step[Buffer], out: Buffer | None) -> None:
    _check_tokens(call, out, "requests")
    layouts.check_layer(call.layer, state=call.state)
    layouts.check_written(state=call.state)


def step_output(empty: Empty, call: Step[Buffer]) -> Buffer:
    return empty(call.gate.shape, call.gate.dtype)


def _kind(scratch: KdaScratch[Buffer] | None, chunked: bool = False) -> config.Kind:
    if isinstance(scratch, KdaRing):
        return "chunked" if chunked else "ring"
    return "snapshots" if scratch else "decode"


def _for_tuning(launcher: Launcher, requests: int) -> int:
    """Warming up at each power of two must find every kernel."""
    return bucket(requests) if launcher.passes_sizes else requests


def launch_step(launcher: Launcher, call: Step[Buffer], gate: Gate, out: Buffer) -> None:
    if not (count := call.slots.shape[0]):
        return
    scratch, tokens, chunked, requests = None, 1, False, pools.Requests(call.slots)
    if isinstance(call, Verify):
        scratch, tokens, chunked = call.scratch, call.qkv.shape[1], call.chunked
        requests = pools.Requests(call.slots, call.scratch_rows, call.ring_rows)
    weights, heads, norm = call.weights, call.gate.shape[-2], None
    layouts.check_inputs(call.qkv, call.gate, call.norm_gate, weights)
    layouts.check_pools(state=call.state, scratch=scratch)
    checks.aligned("out", out)

    if call.norm_gate and weights.norm:
        norm = output.Norm(call.norm_gate, weights.norm, gate, float(call.norm_eps), call.norm_gate.alignment)
    weights = KdaWeights(weights.conv, weights.a_log, weights.dt_bias, weights.conv_bias)
    alignment = min(call.qkv.alignment, call.gate.alignment)
    all_heads, meet = _for_tuning(launcher, count) * heads, step.parts_meet(norm, scratch)
    chosen = config.for_step(launcher.device, all_heads, tokens, _kind(scratch, chunked), launcher.overlaps, meet)
    cluster = chosen.parts if meet else 1
    kernel = bind(
        step.delta_step,
        inputs=Inputs(call.qkv, call.gate, call.beta, weights, tokens, heads, gate, call.round_conv, alignment),
        norm=norm,
        state=call.state,
        scratch=scratch,
        requests=requests,
        layer=scalars.operand(call.layer),
        out=out,
        channels_first=windows.ChannelsFirst.of(call.state, scratch),
        is_one_request=bool(count == 1),
        config=chosen,
    )
    launcher.per_thread(
        kernel,
        Resources(chosen.threads, cluster, step.shared_words(chosen, tokens, norm)),
        grid=count * heads * chosen.parts // cluster,
        writes=[out],
        updates=jax.tree.leaves(scratch or call.state),
    )


# ---- Commit


def check_commit(call: Commit[Buffer], out: None) -> None:
    state, scratch = call.state, call.scratch
    layouts.check_state(state, "heads")
    layouts.check_scratch(scratch, state, 1, *layouts.ACTIVATIONS)
    layouts.check_written(state=state)
    if pools.has_layers(state) != pools.has_layers(scratch):
        raise ValueError("scratch must have a leading layer axis if state has one, and only then")
    (requests,) = checks.array("slots", call.slots, checks.INDEX, "requests").shape
    checks.array("accepted", call.accepted, checks.INDEX, requests)
    layouts.check_rows(requests, state, scratch, call.scratch_rows, call.ring_rows)
    if (call.track_slots is None) != (call.track_steps is None):
        raise ValueError("track_slots and track_steps must be given together, or both be None")
    checks.optional("track_slots", call.track_slots, checks.INDEX, requests)
    checks.optional("track_steps", call.track_steps, checks.INDEX, requests)


def launch_commit(launcher: Launcher, call: Commit[Buffer], out: None) -> None:
    state, scratch = call.state, call.scratch
    if not (count := call.slots.shape[0]):
        return
    layouts.check_pools(state=state, scratch=scratch)
    layers, heads = state.conv.shape[0] if pools.has_layers(state) else 1, state.recurrent.shape[-3]
    held = scratch.recurrent.shape[-4] if isinstance(scratch, KdaSnapshots) else scratch.k.shape[-2]
    steps = min(held, scratch.conv.shape[-3])
    chosen = config.for_commit(launcher.device, _for_tuning(launcher, count) * layers * heads, _kind(scratch))
    rows = (x and Indices.of(x) for x in (call.scratch_rows, call.ring_rows))
    tracked = [Indices.of(x) for x in (call.track_slots, call.track_steps) if x]
    kernel = bind(
        commit.delta_commit,
        state=state,
        scratch=scratch,
        requests=pools.Requests(Indices.of(call.slots), *rows),
        accepted=Indices.of(call.accepted),
        tracking=commit.Tracking(*tracked) if tracked else None,
        layers=layers,
        heads=heads,
        steps=steps,
        channels_first=windows.ChannelsFirst.of(state, scratch),
        config=chosen,
    )
    resources = Resources(chosen.threads, shared=commit.shared_words(scratch, steps))
    launcher.per_thread(kernel, resources, grid=count * layers * heads * chosen.parts, updates=jax.tree.leaves(state))
