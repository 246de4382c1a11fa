"""The arguments of decode, verify, commit and prefill, and their checks, for any gate."""

from pallas_kernels import axes, checks, groups
from pallas_kernels.delta import layouts, pools, windows
from pallas_kernels.delta.config import DIM, MAX_TOKENS, MOST_AT_ONCE
from pallas_kernels.delta.heads import Heads
from pallas_kernels.gpu import lanes
from pallas_kernels.gpu.buffer import Buffer
from pallas_kernels.op import Empty, arguments
from pallas_kernels.records import KdaScratch, KdaState, KdaWeights

AXES = axes.vectors("slots", "accepted", "scratch_rows", "ring_rows", "track_slots", "track_steps", "row_starts")
AXES |= axes.vectors("has_state", "track_lengths", "weights.a_log", "weights.dt_bias") | {"weights.conv": 2, "layer": 0}


@arguments
class Layer[A]:
    qkv: A
    gate: A
    beta: A
    weights: KdaWeights[A]
    state: KdaState[A]
    slots: A
    row_starts: A | None
    layer: int | A | None


@arguments
class Step[A](Layer[A]):
    norm_gate: A | None
    norm_eps: float
    round_conv: bool


@arguments
class Decode[A](Step[A]):
    token_slots: A | None
    accepted: A | None
    skip_slot: int | None


@arguments
class Verify[A](Step[A]):
    scratch: KdaScratch[A]
    scratch_rows: A | None
    ring_rows: A | None
    parents: A | None
    chunked: bool


@arguments
class Prefill[A](Layer[A]):
    has_state: A | None
    track_slots: A | None
    track_lengths: A | None
    skip_slot: int | None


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
    parents: A | None


def output(empty: Empty, call: Layer[Buffer]) -> Buffer:
    return empty((*call.beta.shape, DIM), call.qkv.dtype)


def heads_of(call: Layer[Buffer]) -> Heads:
    return Heads.of("qkv", call.qkv.shape[-1], call.beta.shape[-1])


def most_tokens(call: Decode[Buffer] | Verify[Buffer]) -> int:
    """Of a request."""
    if call.qkv.ndim == 3:
        return call.qkv.shape[1]
    if isinstance(call, Decode):
        return call.token_slots.shape[1] if call.token_slots else 1
    return call.parents.shape[1] if call.parents else min(layouts.held(call.scratch), MAX_TOKENS)


def _check_layer(call: Layer[Buffer], out: Buffer | None, per_channel: bool, has_tokens: bool) -> tuple[Heads, int]:
    """Returns the heads, and the number of requests."""
    leading_axes = ["rows"] if call.row_starts is not None else ["requests", "tokens"][: 1 + has_tokens]
    width = "3 * heads * 128" if per_channel else "channels"
    *lead, channels = checks.array("qkv", call.qkv, layouts.ACTIVATIONS, *leading_axes, width).shape
    if per_channel:
        values, rest = divmod(channels, 3 * DIM)
        if rest or not values:
            raise ValueError(f"qkv must have 3 * heads * {DIM} channels, got {channels}")
        checks.array("gate", call.gate, [call.qkv.dtype.name], *lead, values, DIM)
    else:
        values = checks.array("gate", call.gate, checks.WIDEST_FIRST, *lead, "value heads").shape[-1]
    heads = Heads.of("qkv", channels, values)
    checks.array("beta", call.beta, checks.WIDEST_FIRST, *lead, values)
    checks.output("out", out, call.qkv.dtype.name, *lead, values, DIM, exact=True)
    layouts.check_weights(call.weights, heads, per_channel)
    requests = lead[0] if call.row_starts is None else groups.check_starts("row_starts", call.row_starts)
    if lead[0] and not requests:
        raise ValueError(f"row_starts must describe at least one request, since qkv has {lead[0]} rows")
    checks.array("slots", call.slots, checks.INDEX, requests)
    return heads, requests


def _check_step(call: Step[Buffer]) -> None:
    checks.optional("norm_gate", call.norm_gate, [call.qkv.dtype.name], *call.beta.shape, DIM)
    checks.together({"norm_gate": call.norm_gate, "weights.norm": call.weights.norm})
    checks.number("norm_eps", call.norm_eps, 1)
    checks.flag("round_conv", call.round_conv)


def _check_tokens(name: str, tokens: int, most: int) -> int:
    if not 0 < tokens <= most:
        raise ValueError(f"{name} must have from 1 to {most} tokens a request, got {tokens}")
    return tokens


def _check_by_token(name: str, table: object, requests: int, qkv: Buffer | None, most: int) -> int:
    """Returns the number of tokens, which `qkv` may have fixed."""
    tokens = _check_tokens("qkv", qkv.shape[1], most) if qkv and qkv.ndim == 3 else None
    if table is None:
        return tokens or 1
    return _check_tokens(name, checks.array(name, table, checks.INDEX, requests, tokens or "tokens").shape[1], most)


def _check_pair(requests: int, **vectors: object) -> None:
    checks.together(vectors)
    for name, x in vectors.items():
        checks.optional(name, x, checks.INDEX, requests)


def _check_in_place(call: Decode[Buffer] | Prefill[Buffer], heads: Heads, columns: int) -> None:
    layouts.check_state(call.state, heads, columns)
    layouts.check_layer(call.layer, state=call.state)
    layouts.check_written(state=call.state)
    if call.skip_slot is not None:
        checks.integer("skip_slot", call.skip_slot, 0, lanes.INT_MAX)


def check_verify(call: Verify[Buffer], out: Buffer | None, per_channel: bool) -> None:
    heads, requests = _check_layer(call, out, per_channel, has_tokens=True)
    tokens = _check_by_token("parents", call.parents, requests, call.qkv, MAX_TOKENS)
    _check_step(call)
    layouts.check_state(call.state, heads)
    layouts.check_scratch(call.scratch, call.state, heads, tokens, [call.qkv.dtype.name], per_channel)
    layouts.check_written(scratch=call.scratch)
    if call.parents is not None and tokens > 1:  # A tree's windows differ where they would overlap.
        checks.distinct("scratch.conv, for a tree,", call.scratch.conv)
    layouts.check_rows(requests, call.state, call.scratch, call.scratch_rows, call.ring_rows)
    layouts.check_layer(call.layer, state=call.state, scratch=call.scratch)
    checks.flag("chunked", call.chunked)


def check_decode(call: Decode[Buffer], out: Buffer | None, per_channel: bool) -> None:
    checks.together(dict(token_slots=call.token_slots, accepted=call.accepted))
    heads, requests = _check_layer(call, out, per_channel, has_tokens=call.token_slots is not None)
    tokens = _check_by_token("token_slots", call.token_slots, requests, call.qkv, MOST_AT_ONCE)
    checks.optional("accepted", call.accepted, checks.INDEX, requests)
    _check_step(call)
    _check_in_place(call, heads, windows.TAPS - 1 + tokens)


def check_prefill(call: Prefill[Buffer], out: Buffer | None, per_channel: bool) -> None:
    groups.check_starts("row_starts", call.row_starts)
    heads, requests = _check_layer(call, out, per_channel, has_tokens=False)
    checks.optional("has_state", call.has_state, [*checks.INDEX, "bool"], requests)
    _check_pair(requests, track_slots=call.track_slots, track_lengths=call.track_lengths)
    _check_in_place(call, heads, windows.TAPS)


def check_commit(call: Commit[Buffer], out: None) -> None:
    state, scratch = call.state, call.scratch
    heads = layouts.check_state(state, None)
    (requests,) = checks.array("slots", call.slots, checks.INDEX, "requests").shape
    tokens = _check_by_token("parents", call.parents, requests, None, MAX_TOKENS)
    layouts.check_scratch(scratch, state, heads, tokens, layouts.ACTIVATIONS, per_channel=None)
    layouts.check_written(state=state)
    if pools.has_layers(state) != pools.has_layers(scratch):
        raise ValueError("scratch must have a leading layer axis if state has one, and only then")
    checks.array("accepted", call.accepted, checks.INDEX, requests)
    layouts.check_rows(requests, state, scratch, call.scratch_rows, call.ring_rows)
    _check_pair(requests, track_slots=call.track_slots, track_steps=call.track_steps)
