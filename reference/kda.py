"""Kimi Delta Attention: verify, commit and decode."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.records import KdaRing, KdaScratch, KdaSnapshots, KdaState, KdaWeights
from pallas_kernels.reference.rounding import rounded, widen


def _unit(x: jax.Array) -> jax.Array:
    return x / jnp.sqrt((x * x).sum(-1, keepdims=True) + 1e-6)


def _advance(state: jax.Array, k: jax.Array, v: jax.Array, log_decay: jax.Array, beta: jax.Array) -> jax.Array:
    """One token of the delta rule, on states `[..., V, K]`."""
    k = _unit(k)[..., None, :]
    state = state * jnp.exp(log_decay)[..., None, :]
    return state + (beta[..., None] * (v - (state * k).sum(-1)))[..., None] * k


def _within(index: Any, size: int) -> Any:
    return (index >= 0) & (index < size)


def _read(pool: jax.Array, layer: tuple[Any, ...], *index: Any) -> jax.Array:
    return jnp.asarray(pool).at[*layer, *index].get(mode="clip")


def _write(pool: jax.Array, layer: tuple[Any, ...], rows: Any, live: Any, values: jax.Array) -> jax.Array:
    """Puts `values` at the start of the live rows that exist."""
    count = pool.shape[len(layer)]
    rows = jnp.where(live & _within(rows, count), rows, count)
    corner = map(slice, values.shape[values.ndim - pool.ndim + len(layer) + 1 :])
    return jnp.asarray(pool).at[*layer, rows, *corner].set(values.astype(pool.dtype), mode="drop")


def _by_tap(conv: jax.Array) -> jax.Array:
    """Windows `[..., 3, C]`, from either order."""
    return conv.mT if conv.shape[-1] == 3 else conv


def _like(pool: jax.Array, conv: jax.Array) -> jax.Array:
    """Windows in the order of a pool's."""
    return conv.mT if conv.shape[-1] != pool.shape[-1] else conv


def _layer_of(record: Any, layer: int | jax.Array | None) -> tuple[Any, ...]:
    return (layer,) if record.conv.ndim == (4 if isinstance(record, KdaState) else 5) else ()


def _live(
    slots: jax.Array, layer: int | jax.Array | None, state: KdaState[jax.Array], *others: KdaScratch[jax.Array]
) -> jax.Array:
    live = _within(slots, state.conv.shape[-3])
    for record in (state, *others):
        if _layer_of(record, layer):
            live &= _within(layer, len(record.conv))
    return live


def _rows(slots: jax.Array, scratch_rows: jax.Array | None, ring_rows: jax.Array | None) -> tuple[jax.Array, jax.Array]:
    scratch_rows = jnp.arange(len(slots)) if scratch_rows is None else scratch_rows[: len(slots)]
    return scratch_rows, slots if ring_rows is None else ring_rows[: len(slots)]


def _run(
    qkv: jax.Array,
    gate: jax.Array,
    beta: jax.Array,
    weights: KdaWeights[jax.Array],
    start: KdaState[jax.Array],
    live: jax.Array,
    lower_bound: float | None,
    norm_gate: jax.Array | None,
    norm_eps: float,
    round_conv: bool,
) -> tuple[jax.Array, KdaSnapshots[jax.Array], KdaRing[jax.Array]]:
    """The output from each request's `start`, and both kinds of scratch with a row for each request."""
    requests, tokens, heads, _ = gate.shape
    weights = jax.tree.map(widen, weights)
    raw = jnp.concatenate([rounded(widen(_by_tap(start.conv)), qkv.dtype), widen(qkv)], 1)
    windows = jnp.stack([raw[:, t + 1 : t + 4] for t in range(tokens)], 1)
    conv = sum(raw[:, tap : tap + tokens] * weights.conv[:, tap] for tap in range(4))
    conv = jax.nn.silu(conv if weights.conv_bias is None else conv + weights.conv_bias)
    conv = rounded(conv, qkv.dtype) if round_conv else conv
    q, k, v = jnp.unstack(conv.reshape(requests, tokens, 3, heads, 128), axis=2)

    rate, z = jnp.exp(weights.a_log)[:, None], widen(gate) + weights.dt_bias.reshape(heads, 128)
    log_decay = -rate * jax.nn.softplus(z) if lower_bound is None else lower_bound * jax.nn.sigmoid(rate * z)
    updates = k, v, log_decay, jax.nn.sigmoid(widen(beta))

    def token(state: jax.Array, update: Any) -> tuple[jax.Array, jax.Array]:
        return (_advance(state, *update),) * 2

    states = lax.scan(token, widen(start.recurrent), [x.swapaxes(0, 1) for x in updates])[1].swapaxes(0, 1)
    out = (states * (_unit(q) * 128**-0.5)[..., None, :]).sum(-1)
    if norm_gate is not None:
        out *= lax.rsqrt((out * out).mean(-1, keepdims=True) + norm_eps) * weights.norm
        out *= jax.nn.sigmoid(widen(norm_gate))
    k, v, log_decay, beta = (x.swapaxes(1, 2) for x in updates)
    out = jnp.where(live[:, None, None, None], out, 0).astype(qkv.dtype)
    return out, KdaSnapshots(states, windows), KdaRing(k, v, log_decay, beta, windows)


def kda_verify(
    qkv: jax.Array,
    gate: jax.Array,
    beta: jax.Array,
    weights: KdaWeights[jax.Array],
    state: KdaState[jax.Array],
    slots: jax.Array,
    scratch: KdaScratch[jax.Array],
    *,
    lower_bound: float | None,
    scratch_rows: jax.Array | None = None,
    ring_rows: jax.Array | None = None,
    norm_gate: jax.Array | None = None,
    norm_eps: float = 1e-5,
    chunked: bool = False,
    round_conv: bool = True,
    layer: int | jax.Array | None = None,
) -> tuple[jax.Array, KdaScratch[jax.Array]]:
    live = _live(slots, layer, state, scratch)
    start = jax.tree.map(lambda pool: _read(pool, _layer_of(state, layer), slots), state)
    out, snapshots, ring = _run(qkv, gate, beta, weights, start, live, lower_bound, norm_gate, norm_eps, round_conv)
    rows, ring_rows = _rows(slots, scratch_rows, ring_rows)
    windows = _like(scratch.conv, ring.conv)
    snapshots, ring = dataclasses.replace(snapshots, conv=windows), dataclasses.replace(ring, conv=windows)

    def record(pool: jax.Array, at: jax.Array, values: jax.Array) -> jax.Array:
        return _write(pool, _layer_of(scratch, layer), at, live, values)

    if isinstance(scratch, KdaSnapshots):
        return out, jax.tree.map(record, scratch, KdaSnapshots(rows, rows), snapshots)
    return out, jax.tree.map(record, scratch, KdaRing(ring_rows, ring_rows, ring_rows, ring_rows, rows), ring)


def kda_decode(
    qkv: jax.Array,
    gate: jax.Array,
    beta: jax.Array,
    weights: KdaWeights[jax.Array],
    state: KdaState[jax.Array],
    slots: jax.Array,
    *,
    lower_bound: float | None,
    norm_gate: jax.Array | None = None,
    norm_eps: float = 1e-5,
    round_conv: bool = True,
    layer: int | jax.Array | None = None,
) -> tuple[jax.Array, KdaState[jax.Array]]:
    live, at = _live(slots, layer, state), _layer_of(state, layer)
    start = jax.tree.map(lambda pool: _read(pool, at, slots), state)
    qkv, gate, beta, norm_gate = jax.tree.map(lambda x: x[:, None], (qkv, gate, beta, norm_gate))
    out, after, _ = _run(qkv, gate, beta, weights, start, live, lower_bound, norm_gate, norm_eps, round_conv)
    new = KdaState(after.recurrent[:, 0], _like(state.conv, after.conv[:, 0]))
    return out[:, 0], jax.tree.map(lambda pool, x: _write(pool, at, slots, live, x), state, new)


def _steps(scratch: KdaScratch[jax.Array]) -> int:
    held = scratch.recurrent.shape[-4] if isinstance(scratch, KdaSnapshots) else scratch.k.shape[-2]
    return min(held, scratch.conv.shape[-3])


def kda_commit(
    state: KdaState[jax.Array],
    scratch: KdaScratch[jax.Array],
    slots: jax.Array,
    accepted: jax.Array,
    *,
    scratch_rows: jax.Array | None = None,
    ring_rows: jax.Array | None = None,
    track_slots: jax.Array | None = None,
    track_steps: jax.Array | None = None,
) -> KdaState[jax.Array]:
    rows, ring_rows = _rows(slots, scratch_rows, ring_rows)
    live = _within(slots, state.conv.shape[-3]) & _within(rows, scratch.conv.shape[-4])
    live &= (accepted > 0) & (accepted <= _steps(scratch))
    if isinstance(scratch, KdaRing):
        live &= _within(ring_rows, scratch.k.shape[-4])
    targets = [(slots, accepted - 1, live)]
    if track_slots is not None and track_steps is not None:
        targets.insert(0, (track_slots, track_steps, live & (track_steps >= 0) & (track_steps < accepted)))

    def after(state: KdaState[jax.Array], layer: tuple[Any, ...], step: jax.Array) -> KdaState[jax.Array]:
        conv = _like(state.conv, _read(scratch.conv, layer, rows, step))
        if isinstance(scratch, KdaSnapshots):
            return KdaState(_read(scratch.recurrent, layer, rows, step), conv)
        ring = [widen(_read(x, layer, ring_rows)) for x in (scratch.k, scratch.v, scratch.log_decay, scratch.beta)]

        def token(t: Any, folded: jax.Array) -> jax.Array:
            return jnp.where((t <= step)[:, None, None, None], _advance(folded, *(x[:, :, t] for x in ring)), folded)

        return KdaState(lax.fori_loop(0, _steps(scratch), token, widen(_read(state.recurrent, layer, slots))), conv)

    def commit(state: KdaState[jax.Array], *layer: jax.Array) -> KdaState[jax.Array]:
        for (at, _, where), new in zip(targets, [after(state, layer, step) for _, step, _ in targets], strict=True):
            state = KdaState(
                _write(state.recurrent, layer, at, where, new.recurrent), _write(state.conv, layer, at, where, new.conv)
            )
        return state

    if state.conv.ndim == 3:
        return commit(state)
    return lax.fori_loop(0, len(state.conv), lambda layer, state: commit(state, layer), state)
