"""The delta rule token by token, for any gate, on requests that each have a row of every array."""

from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.records import KdaRing, KdaSnapshots, KdaState, KdaWeights
from pallas_kernels.reference.rounding import rounded, widen

DIM, TAPS = 128, 3


class Gates(Protocol):
    def log_decay(self, logits: jax.Array, a_log: jax.Array, dt_bias: jax.Array) -> jax.Array:
        """`[..., H, 128]`, or `[..., H, 1]` if a head has only one."""

    def before_norm(self, out: jax.Array, dtype: jnp.dtype) -> jax.Array: ...

    def output(self, logits: jax.Array) -> jax.Array: ...


class Tokens(NamedTuple):
    qkv: jax.Array
    gate: jax.Array
    beta: jax.Array
    norm_gate: jax.Array | None = None


class Model(NamedTuple):
    weights: KdaWeights[jax.Array]
    gates: Gates
    norm_eps: float = 0
    round_conv: bool = True


def unit(x: jax.Array) -> jax.Array:
    return x / jnp.sqrt((x * x).sum(-1, keepdims=True) + 1e-6)


def for_each_head(x: jax.Array, heads: int) -> jax.Array:
    """From q or k, `[..., key heads, K]`."""
    return jnp.repeat(x, heads // x.shape[-2], -2)


def advance(state: jax.Array, k: jax.Array, v: jax.Array, log_decay: jax.Array, beta: jax.Array) -> jax.Array:
    """One token of the delta rule, on states `[..., H, V, K]`."""
    k = for_each_head(k, v.shape[-2])[..., None, :]
    state = state * jnp.exp(log_decay)[..., None, :]
    return state + (beta[..., None] * (v - (state * k).sum(-1)))[..., None] * k


def query(state: jax.Array, q: jax.Array) -> jax.Array:
    return (state * for_each_head(q, state.shape[-3])[..., None, :]).sum(-1)


def valid_parents(parents: jax.Array) -> jax.Array:
    """The root's is -1."""
    nodes = jnp.arange(parents.shape[1])
    return jnp.where((parents >= 0) & (parents < nodes), parents, jnp.minimum(nodes - 1, 0)).astype(jnp.int32)


def _lineages(raw: jax.Array, parents: jax.Array | None) -> jax.Array:
    """`[N, T, 4, C]`: the inputs of each token's three predecessors and its own, from the history and the tokens."""
    if parents is None:
        return jnp.stack([raw[:, tap : tap + raw.shape[1] - TAPS] for tap in range(TAPS + 1)], 2)
    before = jnp.concatenate([jnp.broadcast_to(jnp.arange(TAPS) - 1, (len(raw), TAPS)), parents + TAPS], 1)
    places = [jnp.broadcast_to(jnp.arange(TAPS, raw.shape[1]), parents.shape)]
    for _ in range(TAPS):
        places.insert(0, jnp.take_along_axis(before, places[0], 1))
    return raw[jnp.arange(len(raw))[:, None, None], jnp.stack(places, 2)]


def _states(start: jax.Array, updates: tuple[jax.Array, ...], parents: jax.Array | None) -> jax.Array:
    """`[N, T, H, V, K]`."""
    if parents is None:
        by_token = [x.swapaxes(0, 1) for x in updates]
        return lax.scan(lambda state, x: (advance(state, *x),) * 2, start, by_token)[1].swapaxes(0, 1)

    def node(t: Any, states: jax.Array) -> jax.Array:
        before = states[jnp.arange(len(start)), parents[:, t] + 1]
        return states.at[:, t + 1].set(advance(before, *(x[:, t] for x in updates)))

    return lax.fori_loop(0, parents.shape[1], node, jnp.repeat(start[:, None], parents.shape[1] + 1, 1))[:, 1:]


def run(
    tokens: Tokens, model: Model, start: KdaState[jax.Array], parents: jax.Array | None = None
) -> tuple[jax.Array, KdaSnapshots[jax.Array], KdaRing[jax.Array]]:
    """The output of tokens `[N, T, ...]`, and both kinds of scratch. Windows are `[..., 3, C]`."""
    dtype, heads, weights = tokens.qkv.dtype, tokens.beta.shape[-1], jax.tree.map(widen, model.weights)
    parents = None if parents is None else valid_parents(parents)
    lineages = _lineages(jnp.concatenate([rounded(widen(start.conv), dtype), widen(tokens.qkv)], 1), parents)
    conv = sum(lineages[:, :, tap] * weights.conv[:, tap] for tap in range(TAPS + 1))
    conv = jax.nn.silu(conv if weights.conv_bias is None else conv + weights.conv_bias)
    conv = rounded(conv, dtype) if model.round_conv else conv
    conv = conv.reshape(*conv.shape[:2], conv.shape[2] // DIM, DIM)
    (q, k), v = jnp.split(conv[:, :, :-heads], 2, 2), conv[:, :, -heads:]

    log_decay = model.gates.log_decay(widen(tokens.gate), weights.a_log, weights.dt_bias)
    beta = jax.nn.sigmoid(widen(tokens.beta))
    states = _states(widen(start.recurrent), (unit(k), v, log_decay, beta), parents)
    out = query(states, unit(q) * DIM**-0.5)
    if tokens.norm_gate is not None:
        out = model.gates.before_norm(out, dtype)
        out *= lax.rsqrt((out * out).mean(-1, keepdims=True) + model.norm_eps) * weights.norm
        out *= model.gates.output(widen(tokens.norm_gate))
    k, v, log_decay, beta = (x.swapaxes(1, 2) for x in (k, v, log_decay.reshape(tokens.gate.shape), beta))
    windows = lineages[:, :, 1:]
    return out.astype(dtype), KdaSnapshots(states, windows), KdaRing(k, v, log_decay, beta, windows)
