"""The torch functions of KDA. Each takes its full docstring from `pallas_kernels.kda.api`."""

from torch import Tensor

from pallas_kernels.bridge import dispatch
from pallas_kernels.bridge.functions import mirrors
from pallas_kernels.delta.arguments import Commit
from pallas_kernels.kda import api, op
from pallas_kernels.op import Implementation
from pallas_kernels.records import KdaScratch, KdaState, KdaWeights


@mirrors(api.kda_verify, op.KDA_VERIFY, later=("parents", "row_starts"))
def kda_verify(
    qkv: Tensor,
    gate: Tensor,
    beta: Tensor,
    weights: KdaWeights[Tensor],
    state: KdaState[Tensor],
    slots: Tensor,
    scratch: KdaScratch[Tensor],
    *,
    lower_bound: float | None,
    scratch_rows: Tensor | None = None,
    ring_rows: Tensor | None = None,
    norm_gate: Tensor | None = None,
    norm_eps: float = 1e-5,
    chunked: bool = False,
    round_conv: bool = True,
    layer: int | Tensor | None = None,
    parents: Tensor | None = None,
    row_starts: Tensor | None = None,
    implementation: Implementation = None,
    out: Tensor | None = None,
    copy: bool = False,
) -> tuple[Tensor, KdaScratch[Tensor]]:
    """Takes `T` speculative tokens of `N` requests through a KDA layer, leaving the committed state as it is."""
    call = op.KdaVerify(
        qkv, gate, beta, weights, state, slots, row_starts, layer, norm_gate, norm_eps, round_conv,
        scratch, scratch_rows, ring_rows, parents, chunked, lower_bound,
    )  # fmt: skip
    return dispatch.run(op.KDA_VERIFY, call, out, implementation, copy)


@mirrors(api.kda_commit, op.KDA_COMMIT, results=0, later=("parents",))
def kda_commit(
    state: KdaState[Tensor],
    scratch: KdaScratch[Tensor],
    slots: Tensor,
    accepted: Tensor,
    *,
    scratch_rows: Tensor | None = None,
    ring_rows: Tensor | None = None,
    track_slots: Tensor | None = None,
    track_steps: Tensor | None = None,
    parents: Tensor | None = None,
    implementation: Implementation = None,
    copy: bool = False,
) -> KdaState[Tensor]:
    """Advances each request's state by its accepted tokens, in all layers and in place."""
    call = Commit(state, scratch, slots, accepted, scratch_rows, ring_rows, track_slots, track_steps, parents)
    return dispatch.run(op.KDA_COMMIT, call, None, implementation, copy)


@mirrors(api.kda_decode, op.KDA_DECODE, later=("token_slots", "accepted", "row_starts", "skip_slot"))
def kda_decode(
    qkv: Tensor,
    gate: Tensor,
    beta: Tensor,
    weights: KdaWeights[Tensor],
    state: KdaState[Tensor],
    slots: Tensor,
    *,
    lower_bound: float | None,
    norm_gate: Tensor | None = None,
    norm_eps: float = 1e-5,
    round_conv: bool = True,
    layer: int | Tensor | None = None,
    token_slots: Tensor | None = None,
    accepted: Tensor | None = None,
    row_starts: Tensor | None = None,
    skip_slot: int | None = None,
    implementation: Implementation = None,
    out: Tensor | None = None,
    copy: bool = False,
) -> tuple[Tensor, KdaState[Tensor]]:
    """`kda_verify` and `kda_commit` of one token, with no `T` axis and no scratch. Live slots must be distinct."""
    call = op.KdaDecode(
        qkv, gate, beta, weights, state, slots, row_starts, layer, norm_gate, norm_eps, round_conv,
        token_slots, accepted, skip_slot, lower_bound,
    )  # fmt: skip
    return dispatch.run(op.KDA_DECODE, call, out, implementation, copy)


@mirrors(api.kda_prefill, op.KDA_PREFILL)
def kda_prefill(
    qkv: Tensor,
    gate: Tensor,
    beta: Tensor,
    weights: KdaWeights[Tensor],
    state: KdaState[Tensor],
    slots: Tensor,
    row_starts: Tensor,
    *,
    lower_bound: float | None,
    has_state: Tensor | None = None,
    track_slots: Tensor | None = None,
    track_lengths: Tensor | None = None,
    skip_slot: int | None = None,
    layer: int | Tensor | None = None,
    implementation: Implementation = None,
    out: Tensor | None = None,
    copy: bool = False,
) -> tuple[Tensor, KdaState[Tensor]]:
    """Takes packed sequences through a KDA layer, from raw projections to the updated state."""
    call = op.KdaPrefill(
        qkv, gate, beta, weights, state, slots, row_starts, layer,
        has_state, track_slots, track_lengths, skip_slot, lower_bound,
    )  # fmt: skip
    return dispatch.run(op.KDA_PREFILL, call, out, implementation, copy)
