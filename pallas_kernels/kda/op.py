"""The KDA ops: their checks and launches."""

from typing import Any

import jax

from pallas_kernels import axes, checks, reference, scalars
from pallas_kernels.gpu.kernel import Buffer, Launcher, bucket
from pallas_kernels.indices import Indices
from pallas_kernels.kda import arguments, commit, config, output, pools, step, tokens, windows
from pallas_kernels.op import Empty, Op, no_results
from pallas_kernels.records import KdaRing, KdaScratch, KdaSnapshots, KdaState, KdaWeights


def _check_verify(scratch: Any, scratch_rows: Any, ring_rows: Any, chunked: Any, layer: Any, **rest: Any) -> None:
    requests, count = arguments.check_tokens(("requests", "tokens"), **rest)
    arguments.check_scratch(scratch, rest["state"], count, rest["qkv"].dtype.name)
    arguments.check_written(scratch=scratch)
    arguments.check_rows(requests, rest["state"], scratch, scratch_rows, ring_rows)
    arguments.check_layer(layer, state=rest["state"], scratch=scratch)
    checks.flag("chunked", chunked)


def _check_decode(layer: Any, **rest: Any) -> None:
    arguments.check_tokens(("requests",), **rest)
    arguments.check_layer(layer, state=rest["state"])
    arguments.check_written(state=rest["state"])


def _kind(scratch: KdaScratch | None, chunked: bool = False) -> config.Kind:
    if isinstance(scratch, KdaRing):
        return "chunked" if chunked else "ring"
    return "snapshots" if scratch else "decode"


def _for_tuning(launcher: Launcher, requests: int) -> int:
    """Warming up at each power of two must find every kernel."""
    return bucket(requests) if launcher.passes_sizes else requests


def _channels_first(state: KdaState, scratch: KdaScratch | None) -> tuple[bool, bool]:
    return windows.has_channels_first(state.conv), scratch is not None and windows.has_channels_first(scratch.conv)


def _step(
    launcher: Launcher,
    requests: pools.Requests,
    scratch: KdaScratch | None,
    *,
    qkv: Buffer,
    gate: Buffer,
    beta: Buffer,
    weights: KdaWeights,
    state: KdaState,
    lower_bound: float | None,
    norm_gate: Buffer | None,
    norm_eps: float,
    round_conv: bool,
    layer: Any,
    out: Buffer,
    chunked: bool = False,
) -> None:
    if not requests.count:
        return
    arguments.check_inputs(qkv, gate, norm_gate, weights)
    arguments.check_pools(state=state, scratch=scratch)
    checks.aligned("out", out)
    count, heads = qkv.shape[1] if scratch else 1, gate.shape[-2]
    units, load = requests.count * heads, _for_tuning(launcher, requests.count) * heads
    norm = output.Norm(norm_gate, weights.norm, float(norm_eps), norm_gate.alignment) if norm_gate else None
    meet = step.parts_meet(norm, scratch)
    chosen = config.for_step(launcher.device, load, count, _kind(scratch, chunked), launcher.overlaps, meet)
    cluster = chosen.parts if meet else 1
    alignment = min(qkv.alignment, gate.alignment)
    weights = KdaWeights(weights.conv, weights.a_log, weights.dt_bias, weights.conv_bias)
    launcher.launch(
        step.kda_step,
        dict(
            inputs=tokens.Inputs(qkv, gate, beta, weights, count, heads, lower_bound, round_conv, alignment),
            norm=norm,
            state=state,
            scratch=scratch,
            requests=requests,
            layer=scalars.operand(layer),
            out=out,
            channels_first=_channels_first(state, scratch),
            is_one_request=bool(requests.count == 1),
            config=chosen,
        ),
        writes=[out],
        updates=jax.tree.leaves(scratch or state),
        grid=units * chosen.parts // cluster,
        threads=chosen.threads,
        cluster=cluster,
        shared=step.shared_words(chosen, count, norm),
    )


def _launch_verify(
    launcher: Launcher, scratch: KdaScratch, slots: Buffer, scratch_rows: Any, ring_rows: Any, **rest: Any
) -> None:
    _step(launcher, pools.Requests(slots, scratch_rows, ring_rows), scratch, **rest)


def _launch_decode(launcher: Launcher, slots: Buffer, **rest: Any) -> None:
    _step(launcher, pools.Requests(slots), None, **rest)


def _output(empty: Empty, /, gate: Any, **_: Any) -> Any:
    return empty(gate.shape, gate.dtype)


def _check_commit(
    state: Any,
    scratch: Any,
    slots: Any,
    accepted: Any,
    scratch_rows: Any,
    ring_rows: Any,
    track_slots: Any,
    track_steps: Any,
    out: None,
) -> None:
    arguments.check_state(state, "heads")
    arguments.check_scratch(scratch, state, 1, *arguments.ACTIVATIONS)
    arguments.check_written(state=state)
    if pools.has_layers(state) != pools.has_layers(scratch):
        raise ValueError("scratch must have a leading layer axis if state has one, and only then")
    (requests,) = checks.array("slots", slots, checks.INDEX, "requests").shape
    checks.array("accepted", accepted, checks.INDEX, requests)
    arguments.check_rows(requests, state, scratch, scratch_rows, ring_rows)
    if (track_slots is None) != (track_steps is None):
        raise ValueError("track_slots and track_steps must be given together, or both be None")
    checks.optional("track_slots", track_slots, checks.INDEX, requests)
    checks.optional("track_steps", track_steps, checks.INDEX, requests)


def _launch_commit(
    launcher: Launcher,
    state: KdaState,
    scratch: KdaScratch,
    slots: Buffer,
    accepted: Buffer,
    scratch_rows: Buffer | None,
    ring_rows: Buffer | None,
    track_slots: Buffer | None,
    track_steps: Buffer | None,
    out: None,
) -> None:
    if not slots.shape[0]:
        return
    arguments.check_pools(state=state, scratch=scratch)
    depth, heads = state.conv.shape[0] if pools.has_layers(state) else 1, state.recurrent.shape[-3]
    held = scratch.recurrent.shape[-4] if isinstance(scratch, KdaSnapshots) else scratch.k.shape[-2]
    steps, units = min(held, scratch.conv.shape[-3]), slots.shape[0] * depth * heads
    chosen = config.for_commit(launcher.device, _for_tuning(launcher, slots.shape[0]) * depth * heads, _kind(scratch))
    launcher.launch(
        commit.kda_commit,
        dict(
            state=state,
            scratch=scratch,
            requests=pools.Requests(*map(Indices.of, (slots, scratch_rows, ring_rows))),
            accepted=Indices.of(accepted),
            tracking=track_slots and commit.Tracking(*map(Indices.of, (track_slots, track_steps))),
            layers=depth,
            heads=heads,
            steps=steps,
            channels_first=_channels_first(state, scratch),
            config=chosen,
        ),
        updates=jax.tree.leaves(state),
        grid=units * chosen.parts,
        threads=chosen.threads,
        shared=commit.shared_words(scratch, steps),
    )


_AXES = axes.vectors("slots", "accepted", "scratch_rows", "ring_rows", "track_slots", "track_steps")
_AXES |= axes.vectors("weights.a_log", "weights.dt_bias") | {"weights.conv": 2, "layer": 0}
KDA_VERIFY = Op("kda_verify", _check_verify, _output, _launch_verify, reference.kda_verify, "scratch", _AXES)
KDA_DECODE = Op("kda_decode", _check_decode, _output, _launch_decode, reference.kda_decode, "state", _AXES)
KDA_COMMIT = Op("kda_commit", _check_commit, no_results, _launch_commit, reference.kda_commit, "state", _AXES)
