"""KDA's public JAX functions. Docstrings are the contracts, for `bridge` and `reference` too."""

import jax

from pallas_kernels import dispatch
from pallas_kernels.delta.arguments import Commit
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
    parents: jax.Array | None = None,
    row_starts: jax.Array | None = None,
    implementation: Implementation = None,
) -> tuple[jax.Array, KdaScratch[jax.Array]]:
    """Takes `T` speculative tokens of `N` requests through a KDA layer, leaving the committed state as it is.

    Args:
        qkv: bfloat16 `[N, T, 3 * H * 128]`, raw projections; `T` is from 1 to 64. If they are float16, read that for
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
        parents: `[N, T]`, if the tokens are the nodes of a tree: each one's parent, which must precede it. Any other
            counts as node 0, the root. A node has the output that it would have in a chain of its ancestors.
        row_starts: `[N + 1]`, ascending, if the requests' tokens are packed: `[rows, ...]` then stands for
            `[N, T, ...]` in the inputs and the output. `T` is that of `parents`, or else what the scratch has room
            for. Rows that are not among a request's first `T` get 0.

    Returns:
        bfloat16 `[N, T, H, 128]`, and the scratch, updated in place if it was donated.
    """
    call = op.KdaVerify(
        qkv, gate, beta, weights, state, slots, row_starts, layer, norm_gate, norm_eps, round_conv,
        scratch, scratch_rows, ring_rows, parents, chunked, lower_bound,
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
    parents: jax.Array | None = None,
    implementation: Implementation = None,
) -> KdaState[jax.Array]:
    """Advances each request's state by its accepted tokens, in all layers; in place if the state was donated.

    `slots`, `scratch_rows` and `ring_rows` are those given to `kda_verify` or `gdn_verify`. A request is skipped if one
    of them, or its count, is out of range. No two requests may write the same slot.

    Args:
        accepted: `[N]`; from 1 to as many tokens as the scratch holds, counting the bonus token. That may be more
            than `kda_verify` takes, if another kernel filled the scratch.
        track_slots: `[N]`; a second slot, for a prefix cache. One outside the pool is skipped.
        track_steps: `[N]`; that slot gets the state after this token, counted from 0. One not accepted is skipped.
        parents: `[N, T]`, after verifying trees. `accepted` is then 1 more than the index of the last accepted node,
            and `track_steps` is that of a node on the path to it. A ring replays only that path, and so needs this.
    """
    call = Commit(state, scratch, slots, accepted, scratch_rows, ring_rows, track_slots, track_steps, parents)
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
    token_slots: jax.Array | None = None,
    accepted: jax.Array | None = None,
    row_starts: jax.Array | None = None,
    skip_slot: int | None = None,
    implementation: Implementation = None,
) -> tuple[jax.Array, KdaState[jax.Array]]:
    """`kda_verify` and `kda_commit` of one token, with no `T` axis and no scratch. Live slots must be distinct.

    Args:
        token_slots: `[N, T]`, for vLLM's form of speculation, in which the inputs and the output have a `T` axis of at
            most 16. The state after token `t` goes to slot `token_slots[n, t]`. `slots` places only the request's
            inputs in `state.conv`, which then holds `T + 2` of them: the last two before these tokens, and then theirs.
        accepted: `[N]`, with `token_slots`; how many of the previous call's tokens count. It starts after those, and 1
            also stands for a prefill or a plain decode. A count outside 1 to `T` makes the request padding.
        row_starts: `[N + 1]`; as in `kda_verify`, with the `T` of `token_slots`, or else 1.
        skip_slot: A slot that stands for padding, as vLLM's 0 does.

    Returns:
        bfloat16 `[N, H, 128]`, and the state, updated in place if it was donated.
    """
    call = op.KdaDecode(
        qkv, gate, beta, weights, state, slots, row_starts, layer, norm_gate, norm_eps, round_conv,
        token_slots, accepted, skip_slot, lower_bound,
    )  # fmt: skip
    return dispatch.run(op.KDA_DECODE, call, implementation)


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
    implementation: Implementation = None,
) -> tuple[jax.Array, KdaState[jax.Array]]:
    """Takes packed sequences through a KDA layer, from raw projections to the updated state.

    The kernels need a Hopper GPU. They work in chunks of 64 tokens with 16-bit products, so they agree with
    `kda_decode` only within such roundings. A request's results do not depend on the batch. The output has had no norm.

    Args:
        qkv: bfloat16 or float16 `[rows, 3 * H * 128]`, raw projections.
        gate: `[rows, H, 128]` of the same type, the raw decay gate.
        beta: floats `[rows, H]`, the update's logit.
        slots: `[N]`, distinct; each request's slot in `state`. One outside the pool is padding, and its rows get 0.
        row_starts: `[N + 1]`, ascending; request `n` has the rows from `row_starts[n]` up to the next. Other rows get
            0, and a request without rows is padding.
        lower_bound: As in `kda_verify`.
        has_state: `[N]`, booleans or integers; a request with 0 starts from zeros. By default none does.
        track_slots: `[N]`; a second slot, for a prefix cache. One outside the pool is skipped.
        track_lengths: `[N]`; that slot gets the state after this many of the request's rows. Anything but a positive
            multiple of 64 within the request is skipped.
        skip_slot: A slot that stands for padding.
        layer: The index into the leading layer axis of `state`. Outside it, all is padding.

    Returns:
        `[rows, H, 128]` of the type of `qkv`, and the state, updated in place if it was donated.
    """
    call = op.KdaPrefill(
        qkv, gate, beta, weights, state, slots, row_starts, layer,
        has_state, track_slots, track_lengths, skip_slot, lower_bound,
    )  # fmt: skip
    return dispatch.run(op.KDA_PREFILL, call, implementation)
