"""A gated delta net's public JAX functions. Docstrings are the contracts, for `bridge` and `reference` too."""

import jax

from pallas_kernels import dispatch
from pallas_kernels.delta.arguments import Decode, Prefill, Verify
from pallas_kernels.gdn import op
from pallas_kernels.op import Implementation
from pallas_kernels.records import KdaScratch, KdaState, KdaWeights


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
    implementation: Implementation = None,
) -> tuple[jax.Array, KdaScratch[jax.Array]]:
    """`kda_verify` for a gated delta net. `kda_commit` commits its scratch too.

    It has `H` value heads, of which each `H / Hk` consecutive ones share one of `Hk` heads of q and k. The log decay is
    `-exp(a_log) * softplus(gate + dt_bias)`, one for each head. The output is rounded before its norm, whose gate
    is SiLU.

    Args:
        qkv: bfloat16 or float16 `[N, T, (2 * Hk + H) * 128]`, raw projections: all q, all k, and all v.
        gate: floats `[N, T, H]`, which the models call `a`.
        beta: floats `[N, T, H]`, which they call `b`.
        weights: With a `dt_bias` of `[H]`.
        scratch: A ring has `Hk` heads of `k`, and a `log_decay` of `[ring rows, H, L]`.
    """
    call = Verify(
        qkv, gate, beta, weights, state, slots, row_starts, layer, norm_gate, norm_eps, round_conv,
        scratch, scratch_rows, ring_rows, parents, chunked,
    )  # fmt: skip
    return dispatch.run(op.GDN_VERIFY, call, implementation)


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
    implementation: Implementation = None,
) -> tuple[jax.Array, KdaState[jax.Array]]:
    """`kda_decode` for a gated delta net, whose inputs are as in `gdn_verify`."""
    call = Decode(
        qkv, gate, beta, weights, state, slots, row_starts, layer, norm_gate, norm_eps, round_conv,
        token_slots, accepted, skip_slot,
    )  # fmt: skip
    return dispatch.run(op.GDN_DECODE, call, implementation)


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
    implementation: Implementation = None,
) -> tuple[jax.Array, KdaState[jax.Array]]:
    """`kda_prefill` for a gated delta net, whose inputs are as in `gdn_verify` but packed."""
    call = Prefill(
        qkv, gate, beta, weights, state, slots, row_starts, layer, has_state, track_slots, track_lengths, skip_slot,
    )  # fmt: skip
    return dispatch.run(op.GDN_PREFILL, call, implementation)
