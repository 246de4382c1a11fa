"""The checks of the KDA ops' arguments."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from pallas_kernels import checks, scalars
from pallas_kernels.gpu.kernel import Buffer
from pallas_kernels.kda import pools, windows
from pallas_kernels.kda.config import DIM, MAX_TOKENS
from pallas_kernels.records import KdaRing, KdaScratch, KdaSnapshots, KdaState, KdaWeights

ACTIVATIONS = "bfloat16", "float16"
_F32, _FLOATS = ["float32"], ["float32", *ACTIVATIONS]


def _pool(name: str, x: Any, dtypes: Sequence[str], *shape: int | str) -> tuple[int, ...]:
    """Checks an array that may have a leading layer axis, and returns its shape."""
    layered = isinstance(x, Buffer) and x.ndim == len(shape) + 1
    found = checks.array(name, x, dtypes, *["layers"] * layered, *shape).shape
    if not all(found):
        raise ValueError(f"{name} must not be empty, got {list(found)}")
    return found


def _steps(name: str, held: int, tokens: int) -> None:
    if held < tokens:
        raise ValueError(f"{name} must have room for {tokens} tokens, got room for {held}")


def _window(conv: Any, heads: int) -> tuple[int, int]:
    """The last two axes, in the order that an array seems to have them."""
    axes = windows.TAPS, 3 * heads * DIM
    return (axes[1], axes[0]) if isinstance(conv, Buffer) and conv.ndim and windows.has_channels_first(conv) else axes


def check_state(state: Any, heads: int | str) -> int:
    """Returns the number of heads."""
    checks.record("state", state, KdaState)
    *lead, count, _, _ = _pool("state.recurrent", state.recurrent, _FLOATS, "slots", heads, DIM, DIM)
    checks.array("state.conv", state.conv, checks.FLOATS, *lead, *_window(state.conv, count))
    return count


def check_scratch(scratch: Any, state: KdaState, tokens: int, *activations: str) -> None:
    checks.record("scratch", scratch, KdaSnapshots, KdaRing)
    heads = state.recurrent.shape[-3]
    dtypes, window = [state.conv.dtype.name], _window(scratch.conv, heads)
    *lead, rows, steps, _, _ = _pool("scratch.conv", scratch.conv, dtypes, "rows", "steps", *window)
    _steps("scratch.conv", steps, tokens)
    if lead and pools.has_layers(state) and lead[0] != state.conv.shape[0]:
        raise ValueError(f"scratch must have the {state.conv.shape[0]} layers of state, got {lead[0]}")
    if isinstance(scratch, KdaSnapshots):
        dtypes = [state.recurrent.dtype.name]
        states = checks.array("scratch.recurrent", scratch.recurrent, dtypes, *lead, rows, "steps", heads, DIM, DIM)
        _steps("scratch.recurrent", states.shape[-4], tokens)
        return
    ring = checks.array("scratch.k", scratch.k, activations, *lead, "ring rows", heads, "L", DIM).shape
    _pool("scratch.k", scratch.k, activations, *ring)
    _steps("scratch.k", ring[-2], tokens)
    checks.array("scratch.v", scratch.v, [scratch.k.dtype.name], *ring)
    checks.array("scratch.log_decay", scratch.log_decay, _F32, *ring)
    checks.array("scratch.beta", scratch.beta, _F32, *ring[:-1])


def check_rows(requests: int, state: KdaState, scratch: Any, scratch_rows: Any, ring_rows: Any) -> None:
    for name, x in (("scratch_rows", scratch_rows), ("ring_rows", ring_rows)):
        if x is not None and checks.array(name, x, checks.INDEX, f"at least {requests}").shape[0] < requests:
            raise ValueError(f"{name} must have an entry for each of the {requests} requests, got {x.shape[0]}")
    if scratch_rows is None and scratch.conv.shape[-4] < requests:
        raise ValueError(
            f"scratch must have a row for each of the {requests} requests unless scratch_rows is given, "
            f"got {scratch.conv.shape[-4]}"
        )
    if ring_rows is not None and not isinstance(scratch, KdaRing):
        raise ValueError("ring_rows needs a KdaRing as scratch; snapshots are placed by scratch_rows")
    slots = state.conv.shape[-3]
    if isinstance(scratch, KdaRing) and ring_rows is None and scratch.k.shape[-4] < slots:
        raise ValueError(
            f"scratch.k must have a row for each of the {slots} slots unless ring_rows is given, "
            f"got {scratch.k.shape[-4]}"
        )


def check_layer(layer: Any, **records: Any) -> None:
    layered = {name: x.conv.shape[0] for name, x in records.items() if pools.has_layers(x)}
    if layer is None:
        if layered:
            raise ValueError(f"{next(iter(layered))} has a layer axis, so layer must say which one to use")
    elif not layered:
        raise ValueError(f"layer must be None unless {' or '.join(records)} has a leading layer axis")
    else:
        scalars.check("layer", layer, min(layered.values()))


def check_tokens(
    axes: tuple[str, ...],
    *,
    qkv: Any,
    gate: Any,
    beta: Any,
    weights: Any,
    state: Any,
    slots: Any,
    lower_bound: Any,
    norm_gate: Any,
    norm_eps: Any,
    round_conv: Any,
    out: Any,
) -> list[int]:
    """Checks what verify and decode share. `axes` names the inputs' leading axes, whose sizes are returned."""
    *lead, channels = checks.array("qkv", qkv, ACTIVATIONS, *axes, "3 * heads * 128").shape
    heads, rest = divmod(channels, 3 * DIM)
    if rest or not heads:
        raise ValueError(f"qkv must have 3 * heads * {DIM} channels, got {channels}")
    if not all(0 < tokens <= MAX_TOKENS for tokens in lead[1:]):
        raise ValueError(f"qkv must have from 1 to {MAX_TOKENS} tokens a request, got {lead[1]}")
    checks.array("gate", gate, [qkv.dtype.name], *lead, heads, DIM)
    checks.array("beta", beta, _FLOATS, *lead, heads)
    checks.optional("norm_gate", norm_gate, [qkv.dtype.name], *lead, heads, DIM)
    checks.output("out", out, qkv.dtype.name, *lead, heads, DIM, exact=True)
    checks.record("weights", weights, KdaWeights)
    checks.array("weights.conv", weights.conv, _FLOATS, channels, 4)
    checks.array("weights.a_log", weights.a_log, _FLOATS, heads)
    checks.array("weights.dt_bias", weights.dt_bias, _FLOATS, heads * DIM)
    checks.optional("weights.conv_bias", weights.conv_bias, _FLOATS, channels)
    checks.optional("weights.norm", weights.norm, _FLOATS, DIM)
    if (norm_gate is None) != (weights.norm is None):
        raise ValueError("norm_gate and weights.norm must be given together, or both be None")
    check_state(state, heads)
    checks.array("slots", slots, checks.INDEX, lead[0])
    if lower_bound is not None:
        checks.number("lower_bound", lower_bound, -1)
    checks.number("norm_eps", norm_eps, 1)
    checks.flag("round_conv", round_conv)
    return lead


def check_written(**records: KdaState | KdaScratch) -> None:
    for owner, record in records.items():
        for name, x in vars(record).items():
            checks.distinct(f"{owner}.{name}", _without_sliding(x) if (owner, name) == ("scratch", "conv") else x)


def _without_sliding(conv: Buffer) -> Buffer:
    """Each token's window may be the last one's, moved on by a tap. Where they overlap they get the same values."""
    taps = -1 if windows.has_channels_first(conv) else -2
    if conv.strides[-3] != conv.strides[taps]:
        return conv
    shape = list(conv.shape)
    shape[-3], shape[taps] = 1, shape[-3] + windows.TAPS - 1
    return dataclasses.replace(conv, shape=tuple(shape))


def check_inputs(qkv: Buffer, gate: Buffer, norm_gate: Buffer | None, weights: KdaWeights) -> None:
    """What the kernels need beyond shapes and dtypes. Projections are slices of a wider one, at any offset."""
    for name, x in dict(qkv=qkv, gate=gate, norm_gate=norm_gate).items():
        if x is not None:
            checks.unit_stride(name, x)
            if x.shape[1] > 1 and x.strides[1] >= 2**30:
                raise ValueError(f"{name} must have a request's tokens under 2 GiB apart, got strides {x.strides}")
    for name, x in vars(weights).items():
        if x is not None and name != "a_log":  # A thread reads four elements at once.
            checks.aligned(f"weights.{name}", x, 4 * x.dtype.itemsize)


def check_pools(**records: KdaState | KdaScratch | None) -> None:
    """Likewise."""
    for owner, record in records.items():
        for name, x in vars(record).items() if record else ():
            if name not in ("beta", "conv"):
                checks.aligned(f"{owner}.{name}", x)
            if name == "recurrent" and x.strides[-2] != DIM:
                raise ValueError(
                    f"{owner}.{name} must have contiguous [V, K] matrices, got strides {x.strides}; "
                    f"{checks.LAYOUT_ADVICE}"
                )
