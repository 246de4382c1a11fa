"""A gated delta net: its gates, and its functions."""

import jax
import jax.numpy as jnp

from pallas_kernels.records import KdaScratch, KdaState, KdaWeights
from pallas_kernels.reference import delta
from pallas_kernels.reference.recurrence import Model, Tokens
from pallas_kernels.reference.rounding import rounded


class _Gates:
    def log_decay(self, logits: jax.Array, a_log: jax.Array, dt_bias: jax.Array) -> jax.Array:
        return (-jnp.exp(a_log) * jax.nn.softplus(logits + dt_bias))[..., None]

    def before_norm(self, out: jax.Array, dtype: jnp.dtype) -> jax.Array:
        return rounded(out, dtype)

    def output(self, logits: jax.Array) -> jax.Array:
        return jax.nn.silu(logits)


def gdn_verify(
    qkv: jax.Array,
    gate: jax.Array,
    beta: jax.Array,
    weights: KdaWeights[jax.Array],
    state: KdaState[jax.Array],
    slots: jax.Array,
    scratch: KdaScratch[jax.Array],
    *,
    scratch_rows: jax.Array | None = None,
    ring_rows: jax.Array | None = None,
    norm_gate: jax.Array | None = None,
    norm_eps: float = 1e-6,
    chunked: bool = False,
    round_conv: bool = True,
    layer: int | jax.Array | None = None,
    parents: jax.Array | None = None,
    row_starts: jax.Array | None = None,
) -> tuple[jax.Array, KdaScratch[jax.Array]]:
    tokens, model = Tokens(qkv, gate, beta, norm_gate), Model(weights, _Gates(), norm_eps, round_conv)
    return delta.verify(tokens, model, state, slots, scratch, scratch_rows, ring_rows, layer, parents, row_starts)


def gdn_decode(
    qkv: jax.Array,
    gate: jax.Array,
    beta: jax.Array,
    weights: KdaWeights[jax.Array],
    state: KdaState[jax.Array],
    slots: jax.Array,
    *,
    norm_gate: jax.Array | None = None,
    norm_eps: float = 1e-6,
    round_conv: bool = True,
    layer: int | jax.Array | None = None,
    token_slots: jax.Array | None = None,
    accepted: jax.Array | None = None,
    row_starts: jax.Array | None = None,
    skip_slot: int | None = None,
) -> tuple[jax.Array, KdaState[jax.Array]]:
    tokens, model = Tokens(qkv, gate, beta, norm_gate), Model(weights, _Gates(), norm_eps, round_conv)
    return delta.decode(tokens, model, state, slots, layer, token_slots, accepted, row_starts, skip_slot)


def gdn_prefill(
    qkv: jax.Array,
    gate: jax.Array,
    beta: jax.Array,
    weights: KdaWeights[jax.Array],
    state: KdaState[jax.Array],
    slots: jax.Array,
    row_starts: jax.Array,
    *,
    has_state: jax.Array | None = None,
    track_slots: jax.Array | None = None,
    track_lengths: jax.Array | None = None,
    skip_slot: int | None = None,
    layer: int | jax.Array | None = None,
) -> tuple[jax.Array, KdaState[jax.Array]]:
    tokens, model = Tokens(qkv, gate, beta), Model(weights, _Gates())
    return delta.prefill(
        tokens, model, state, slots, row_starts, has_state, track_slots, track_lengths, skip_slot, layer
    )
