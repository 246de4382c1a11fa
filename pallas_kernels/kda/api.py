"""KDA's public JAX functions. Docstrings are the contracts, for `bridge` and `reference` too."""

import jax

from pallas_kernels import dispatch
from pallas_kernels.delta.op import Commit
from pallas_kernels.kda import op
from pallas_kernels.op import Implementation
from pallas_kernels.records import KdaScratch, KdaState, KdaWeights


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
    implementation: Implementation = None,
) -> tuple[jax.Array, KdaScratch[jax.Array]]:
    """Takes `T` speculative tokens of `N` requests through a KDA layer, leaving the committed state as it is.

    Args:
        qkv: bfloat16 `[N, T, 3 * H * 128]`, raw projections; `T` is from 1 to 16. If they are float16, read that for
            bfloat16 in the gates, the rounding, the ring and the output.
        gate: bfloat16 `[N, T, H, 128]`, the raw decay gate.
        beta: floats `[N, T, H]`, the update's logit.
        slots: `[N]`; each request's slot in `state`. One outside the pool is padding: it writes nothing and outputs 0.
        scratch: Receives what `kda_commit` needs to accept any prefix of the tokens.
        lower_bound: The log decay is `lower_bound * sigmoid(exp(a_log) * z)` with `z = gate + dt_bias`; if None, it is
            `-exp(a_log) * softplus(z)`.
        scratch_rows: `[at least N]`; each request's row of the snapshots and conv windows. By default its position.
        ring_rows: `[at least N]`; each request's row of a ring. By default its slot. Rows that do not exist are
            not written, and live requests must not share one.
        norm_gate: bfloat16 `[N, T, H, 128]`. With `weights.norm`, the output passes through the gated RMSNorm.
        chunked: With a ring, compute all tokens' outputs by one matrix product instead of updating the state token
            by token. An output's last bit may differ; the ring, and so the committed state, does not.
        round_conv: Round to bfloat16 after SiLU. Without that, committing from a ring only approximates a snapshot.
        layer: The index into the leading layer axis of `state`, `scratch` or both. Outside it, all is padding.

    Returns:
        bfloat16 `[N, T, H, 128]`, and the scratch, updated in place if it was donated.
    """
    call = op.KdaVerify(
        qkv, gate, beta, weights, state, slots, norm_gate, norm_eps, round_conv, layer,
        scratch, scratch_rows, ring_rows, chunked, lower_bound,
    )  # fmt: skip
    return dispatch.run(op.KDA_VERIFY, call, implementation)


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
    implementation: Implementation = None,
) -> KdaState[jax.Array]:
    """Advances each request's state by its accepted tokens, in all layers; in place if the state was donated.

    `slots`, `scratch_rows` and `ring_rows` are those given to `kda_verify`. A request is skipped if one of them, or its
    count, is out of range. No two requests may write the same slot.

    Args:
        accepted: `[N]`; from 1 to as many tokens as the scratch holds, counting the bonus token. That may be more
            than `kda_verify` takes, if another kernel filled the scratch.
        track_slots: `[N]`; a second slot, for a prefix cache. One outside the pool is skipped.
        track_steps: `[N]`; that slot gets the state after this token, counted from 0. One not accepted is skipped.
    """
    call = Commit(state, scratch, slots, accepted, scratch_rows, ring_rows, track_slots, track_steps)
    return dispatch.run(op.KDA_COMMIT, call, implementation)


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
    implementation: Implementation = None,
) -> tuple[jax.Array, KdaState[jax.Array]]:
    """`kda_verify` and `kda_commit` of one token, with no `T` axis and no scratch. Live slots must be distinct.

    Returns bfloat16 `[N, H, 128]`, and the state, updated in place if it was donated.
    """
    call = op.KdaDecode(qkv, gate, beta, weights, state, slots, norm_gate, norm_eps, round_conv, layer, lower_bound)
    return dispatch.run(op.KDA_DECODE, call, implementation)
