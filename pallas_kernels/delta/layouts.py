"""The checks of the state, the scratch and the weights, which an engine lays out in many ways."""

import dataclasses
from collections.abc import Sequence

from pallas_kernels import checks, scalars
from pallas_kernels.delta import pools, windows
from pallas_kernels.delta.config import DIM
from pallas_kernels.delta.heads import Heads
from pallas_kernels.gpu.buffer import Buffer
from pallas_kernels.records import KdaRing, KdaScratch, KdaSnapshots, KdaState, KdaWeights

ACTIVATIONS = "bfloat16", "float16"


def _pool(name: str, x: object, dtypes: Sequence[str], *shape: int | str) -> tuple[int, ...]:
    """Checks an array that may have a leading layer axis, and returns its shape."""
    layered = isinstance(x, Buffer) and x.ndim == len(shape) + 1
    found = checks.array(name, x, dtypes, *["layers"] * layered, *shape).shape
    if not all(found):
        raise ValueError(f"{name} must not be empty, got {list(found)}")
    return found


def _steps(name: str, held: int, tokens: int) -> None:
    if held < tokens:
        raise ValueError(f"{name} must have room for {tokens} tokens, got room for {held}")


def _window(conv: object, channels: int | str, columns: int = windows.TAPS) -> tuple[int | str, int | str]:
    """The last two axes, in the order that an array seems to have them."""
    is_transposed = isinstance(conv, Buffer) and conv.ndim and windows.has_channels_first(conv)
    return (channels, columns) if is_transposed else (columns, channels)


def check_state(state: KdaState[Buffer], heads: Heads | None, columns: int = windows.TAPS) -> Heads:
    """Returns the heads, which by default the state tells."""
    checks.record("state", state, KdaState)
    shape = "slots", heads.values if heads else "heads", DIM, DIM
    lead = _pool("state.recurrent", state.recurrent, checks.WIDEST_FIRST, *shape)[:-3]
    window = _window(state.conv, heads.channels if heads else "channels", columns)
    checks.array("state.conv", state.conv, checks.FLOATS, *lead, *window)
    return heads or heads_in(state)


def heads_in(state: KdaState[Buffer]) -> Heads:
    return Heads.of("state.conv", max(state.conv.shape[-2:]), state.recurrent.shape[-3])


def held(scratch: KdaScratch[Buffer]) -> int:
    """How many tokens of a request it has room for."""
    steps = scratch.recurrent.shape[-4] if isinstance(scratch, KdaSnapshots) else scratch.k.shape[-2]
    return min(steps, scratch.conv.shape[-3])


def check_scratch(
    scratch: KdaScratch[Buffer],
    state: KdaState[Buffer],
    heads: Heads,
    tokens: int,
    activations: Sequence[str],
    per_channel: bool | None,
) -> None:
    """If `per_channel` is None, a ring may have either kind of decay."""
    checks.record("scratch", scratch, KdaSnapshots, KdaRing)
    dtypes, window = [state.conv.dtype.name], _window(scratch.conv, heads.channels)
    *lead, rows, steps, _, _ = _pool("scratch.conv", scratch.conv, dtypes, "rows", "steps", *window)
    _steps("scratch.conv", steps, tokens)
    if lead and pools.has_layers(state) and lead[0] != state.conv.shape[0]:
        raise ValueError(f"scratch must have the {state.conv.shape[0]} layers of state, got {lead[0]}")
    if isinstance(scratch, KdaSnapshots):
        shape: tuple[int | str, ...] = *lead, rows, "steps", heads.values, DIM, DIM
        states = checks.array("scratch.recurrent", scratch.recurrent, [state.recurrent.dtype.name], *shape)
        _steps("scratch.recurrent", states.shape[-4], tokens)
        return
    keys = checks.array("scratch.k", scratch.k, activations, *lead, "ring rows", heads.keys, "L", DIM).shape
    _pool("scratch.k", scratch.k, activations, *keys)
    _steps("scratch.k", keys[-2], tokens)
    scalars = *keys[:-3], heads.values, keys[-2]
    if per_channel is None:
        per_channel = getattr(scratch.log_decay, "ndim", 0) != len(scalars)
    checks.array("scratch.v", scratch.v, [scratch.k.dtype.name], *scalars, DIM)
    checks.array("scratch.log_decay", scratch.log_decay, ["float32"], *scalars, *[DIM] * per_channel)
    checks.array("scratch.beta", scratch.beta, ["float32"], *scalars)


def check_rows(
    requests: int,
    state: KdaState[Buffer],
    scratch: KdaScratch[Buffer],
    scratch_rows: Buffer | None,
    ring_rows: Buffer | None,
) -> None:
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


def check_layer(layer: object, **records: KdaState[Buffer] | KdaScratch[Buffer]) -> None:
    layered = {name: x.conv.shape[0] for name, x in records.items() if pools.has_layers(x)}
    if layer is None:
        if layered:
            raise ValueError(f"{next(iter(layered))} has a layer axis, so layer must say which one to use")
    elif not layered:
        raise ValueError(f"layer must be None unless {' or '.join(records)} has a leading layer axis")
    else:
        scalars.check("layer", layer, min(layered.values()))


def check_written(**records: KdaState[Buffer] | KdaScratch[Buffer]) -> None:
    for owner, record in records.items():
        for name, x in vars(record).items():
            checks.distinct(f"{owner}.{name}", _without_sliding(x) if (owner, name) == ("scratch", "conv") else x)


def _without_sliding(conv: Buffer) -> Buffer:
    """Each token's window may be the last one's, moved on by a tap. Where they overlap they get the same values."""
    if not windows.slides(conv):
        return conv
    taps = -1 if windows.has_channels_first(conv) else -2
    shape = list(conv.shape)
    shape[-3], shape[taps] = 1, shape[-3] + windows.TAPS - 1
    return dataclasses.replace(conv, shape=tuple(shape))


def check_weights(weights: KdaWeights[Buffer], heads: Heads, per_channel: bool) -> None:
    checks.record("weights", weights, KdaWeights)
    checks.array("weights.conv", weights.conv, checks.WIDEST_FIRST, heads.channels, windows.TAPS + 1)
    checks.array("weights.a_log", weights.a_log, checks.WIDEST_FIRST, heads.values)
    checks.array("weights.dt_bias", weights.dt_bias, checks.WIDEST_FIRST, heads.values * (DIM if per_channel else 1))
    checks.optional("weights.conv_bias", weights.conv_bias, checks.WIDEST_FIRST, heads.channels)
    checks.optional("weights.norm", weights.norm, checks.WIDEST_FIRST, DIM)


def check_projections(token_axis: int, **projections: Buffer | None) -> None:
    """What the kernels need beyond shapes and dtypes. Projections are slices of a wider one, at any offset."""
    for name, x in projections.items():
        if x is not None:
            checks.unit_stride(name, x)
            if x.shape[token_axis] > 1 and x.strides[token_axis] >= 2**30:
                raise ValueError(f"{name} must have a request's tokens under 2 GiB apart, got strides {x.strides}")


def check_weight_alignment(weights: KdaWeights[Buffer], per_channel: bool) -> None:
    """Likewise. A thread reads four elements at once."""
    for name, x in vars(weights).items():
        if x is not None and name != "a_log" and (per_channel or name != "dt_bias"):
            checks.aligned(f"weights.{name}", x, 4 * x.dtype.itemsize)


def check_pools(**records: KdaState[Buffer] | KdaScratch[Buffer] | None) -> None:
    """Likewise."""
    for owner, record in records.items():
        for name, x in vars(record).items() if record else ():
            is_scalars = isinstance(record, KdaRing) and x.ndim == record.beta.ndim
            if name != "conv" and not is_scalars:
                checks.aligned(f"{owner}.{name}", x)
            if name == "recurrent" and x.strides[-2] != DIM:
                raise ValueError(
                    f"{owner}.{name} must have contiguous [V, K] matrices, got strides {x.strides}; "
                    f"{checks.LAYOUT_ADVICE}"
                )
