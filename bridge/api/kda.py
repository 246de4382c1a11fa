"""The torch functions of KDA. Each takes its full docstring from `pallas_kernels.kda.api`."""

from torch import Tensor

from pallas_kernels.bridge import dispatch
from pallas_kernels.bridge.functions import mirrors
from pallas_kernels.delta.op import Commit
from pallas_kernels.kda import api, op
from pallas_kernels.op import Implementation
from pallas_kernels.records import KdaScratch, KdaState, KdaWeights


@mirrors(api.kda_verify, op.KDA_VERIFY)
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
    norm_eps: float = 1e-05,
    chunked: bool = False,
    round_conv: bool = True,
    layer: int | Tensor | None = None,
    implementation: Implementation = None,
    out: Tensor | None = None,
    copy: bool = False,
) -> tuple[Tensor, KdaScratch[Tensor]]:
    """Takes `T` speculative tokens of `N` requests through a KDA layer, leaving the committed state as it is."""
    call = op.KdaVerify(
        qkv, gate, beta, weights, state, slots, norm_gate, norm_eps, round_conv, layer,
        scratch, scratch_rows, ring_rows, chunked, lower_bound,
    )  # fmt: skip
    return dispatch.run(op.KDA_VERIFY, call, out, implementation, copy)


@mirrors(api.kda_commit, op.KDA_COMMIT, results=0)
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
    implementation: Implementation = None,
    copy: bool = False,
) -> KdaState[Tensor]:
    """Advances each request's state by its accepted tokens, in all layers and in place."""
    call = Commit(state, scratch, slots, accepted, scratch_rows, ring_rows, track_slots, track_steps)
    return dispatch.run(op.KDA_COMMIT, call, None, implementation, copy)


@mirrors(api.kda_decode, op.KDA_DECODE)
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
    norm_eps: float = 1e-05,
    round_conv: bool = True,
    layer: int | Tensor | None = None,
    implementation: Implementation = None,
    out: Tensor | None = None,
    copy: bool = False,
) -> tuple[Tensor, KdaState[Tensor]]:
    """`kda_verify` and `kda_commit` of one token, with no `T` axis and no scratch. Live slots must be distinct."""
    call = op.KdaDecode(qkv, gate, beta, weights, state, slots, norm_gate, norm_eps, round_conv, layer, lower_bound)
    return dispatch.run(op.KDA_DECODE, call, out, implementation, copy)
