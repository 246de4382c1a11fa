"""The checks of the state, the scratch and the weights, which an engine lays out in many ways."""

import dataclasses
from collections.abc import Sequence

from pallas_kernels import checks, scalars
from pallas_kernels.delta import pools, windows
from pallas_kernels.delta.config import DIM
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


def _window(conv: object, heads: int) -> tuple[int, int]:
    """The last two axes, in the order that an array seems to have them."""
    axes = windows.TAPS, 3 * heads * DIM
    return (axes[1], axes[0]) if isinstance(conv, Buffer) and conv.ndim and windows.has_channels_first(conv) else axes


def check_state(state: KdaState[Buffer], heads: int | str) -> int:
    """Returns the number of heads."""
    checks.record("state", state, KdaState)
    *lead, count, _, _ = _pool("state.recurrent", state.recurrent, checks.WIDEST_FIRST, "slots", heads, DIM, DIM)
    checks.array("state.conv", state.conv, checks.FLOATS, *lead, *_window(state.conv, count))
    return count


def check_scratch(scratch: KdaScratch[Buffer], state: KdaState[Buffer], tokens: int, *activations: str) -> None:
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
    checks.array("scratch.log_decay", scratch.log_decay, ["float32"], *ring)
    checks.array("scratch.beta", scratch.beta, ["float32"], *ring[:-1])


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
    taps = -1 if windows.has_channels_first(conv) else -2
    if conv.strides[-3] != conv.strides[taps]:
        return conv
    shape = list(conv.shape)
    shape[-3], shape[taps] = 1, shape[-3] + windows.TAPS - 1
    return dataclasses.replace(conv, shape=tuple(shape))


def check_inputs(qkv: Buffer, gate: Buffer, norm_gate: Buffer | None, weights: KdaWeights[Buffer]) -> None:
    """What the kernels need beyond shapes and dtypes. Projections are slices of a wider one, at any offset."""
    for name, x in dict(qkv=qkv, gate=gate, norm_gate=norm_gate).items():
        if x is not None:
            checks.unit_stride(name, x)
            if x.shape[1] > 1 and x.strides[1] >= 2**30:
                raise ValueError(f"{name} must have a request's tokens under 2 GiB apart, got strides {x.strides}")
    for name, x in vars(weights).items():
        if x is not None and name != "a_log":  # A thread reads four elements at once.
            checks.aligned(f"weights.{name}", x, 4 * x.dtype.itemsize)


def check_pools(**records: KdaState[Buffer] | KdaScratch[Buffer] | None) -> None:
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
