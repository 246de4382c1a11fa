"""Kimi Delta Attention: its gates, and its functions."""

import dataclasses

import jax
import jax.numpy as jnp

from pallas_kernels.records import KdaScratch, KdaState, KdaWeights
from pallas_kernels.reference import delta
from pallas_kernels.reference.delta import kda_commit
from pallas_kernels.reference.recurrence import Model, Tokens

__all__ = ["kda_commit", "kda_decode", "kda_prefill", "kda_verify"]


@dataclasses.dataclass(frozen=True)
class _Gates:
    lower_bound: float | None

    def log_decay(self, logits: jax.Array, a_log: jax.Array, dt_bias: jax.Array) -> jax.Array:
        rate, z = jnp.exp(a_log)[:, None], logits + dt_bias.reshape(len(a_log), -1)
        return -rate * jax.nn.softplus(z) if self.lower_bound is None else self.lower_bound * jax.nn.sigmoid(rate * z)

    def before_norm(self, out: jax.Array, dtype: jnp.dtype) -> jax.Array:
        return out

    def output(self, logits: jax.Array) -> jax.Array:
        return jax.nn.sigmoid(logits)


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
    parents: jax.Array | None = None,
    row_starts: jax.Array | None = None,
) -> tuple[jax.Array, KdaScratch[jax.Array]]:
    tokens, model = Tokens(qkv, gate, beta, norm_gate), Model(weights, _Gates(lower_bound), norm_eps, round_conv)
    return delta.verify(tokens, model, state, slots, scratch, scratch_rows, ring_rows, layer, parents, row_starts)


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
    token_slots: jax.Array | None = None,
    accepted: jax.Array | None = None,
    row_starts: jax.Array | None = None,
    skip_slot: int | None = None,
) -> tuple[jax.Array, KdaState[jax.Array]]:
    tokens, model = Tokens(qkv, gate, beta, norm_gate), Model(weights, _Gates(lower_bound), norm_eps, round_conv)
    return delta.decode(tokens, model, state, slots, layer, token_slots, accepted, row_starts, skip_slot)


def kda_prefill(
    qkv: jax.Array,
    gate: jax.Array,
    beta: jax.Array,
    weights: KdaWeights[jax.Array],
    state: KdaState[jax.Array],
    slots: jax.Array,
    row_starts: jax.Array,
    *,
    lower_bound: float | None,
    has_state: jax.Array | None = None,
    track_slots: jax.Array | None = None,
    track_lengths: jax.Array | None = None,
    skip_slot: int | None = None,
    layer: int | jax.Array | None = None,
) -> tuple[jax.Array, KdaState[jax.Array]]:
    tokens, model = Tokens(qkv, gate, beta), Model(weights, _Gates(lower_bound))
    return delta.prefill(
        tokens, model, state, slots, row_starts, has_state, track_slots, track_lengths, skip_slot, layer
    )
