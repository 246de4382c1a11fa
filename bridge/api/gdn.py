"""The torch functions of gated delta nets. Each takes its full docstring from `pallas_kernels.gdn.api`."""

from torch import Tensor

from pallas_kernels.bridge import dispatch
from pallas_kernels.bridge.functions import mirrors
from pallas_kernels.delta.arguments import Decode, Prefill, Verify
from pallas_kernels.gdn import api, op
from pallas_kernels.op import Implementation
from pallas_kernels.records import KdaScratch, KdaState, KdaWeights


@mirrors(api.gdn_verify, op.GDN_VERIFY)
def gdn_verify(
    qkv: Tensor,
    gate: Tensor,
    beta: Tensor,
    weights: KdaWeights[Tensor],
    state: KdaState[Tensor],
    slots: Tensor,
    scratch: KdaScratch[Tensor],
    *,
    scratch_rows: Tensor | None = None,
    ring_rows: Tensor | None = None,
    norm_gate: Tensor | None = None,
    norm_eps: float = 1e-6,
    chunked: bool = False,
    round_conv: bool = True,
    layer: int | Tensor | None = None,
    parents: Tensor | None = None,
    row_starts: Tensor | None = None,
    implementation: Implementation = None,
    out: Tensor | None = None,
    copy: bool = False,
) -> tuple[Tensor, KdaScratch[Tensor]]:
    """`kda_verify` for a gated delta net. `kda_commit` commits its scratch too."""
    call = Verify(
        qkv, gate, beta, weights, state, slots, row_starts, layer, norm_gate, norm_eps, round_conv,
        scratch, scratch_rows, ring_rows, parents, chunked,
    )  # fmt: skip
    return dispatch.run(op.GDN_VERIFY, call, out, implementation, copy)


@mirrors(api.gdn_decode, op.GDN_DECODE)
def gdn_decode(
    qkv: Tensor,
    gate: Tensor,
    beta: Tensor,
    weights: KdaWeights[Tensor],
    state: KdaState[Tensor],
    slots: Tensor,
    *,
    norm_gate: Tensor | None = None,
    norm_eps: float = 1e-6,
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
    """`kda_decode` for a gated delta net, whose inputs are as in `gdn_verify`."""
    call = Decode(
        qkv, gate, beta, weights, state, slots, row_starts, layer, norm_gate, norm_eps, round_conv,
        token_slots, accepted, skip_slot,
    )  # fmt: skip
    return dispatch.run(op.GDN_DECODE, call, out, implementation, copy)


@mirrors(api.gdn_prefill, op.GDN_PREFILL)
def gdn_prefill(
    qkv: Tensor,
    gate: Tensor,
    beta: Tensor,
    weights: KdaWeights[Tensor],
    state: KdaState[Tensor],
    slots: Tensor,
    row_starts: Tensor,
    *,
    has_state: Tensor | None = None,
    track_slots: Tensor | None = None,
    track_lengths: Tensor | None = None,
    skip_slot: int | None = None,
    layer: int | Tensor | None = None,
    implementation: Implementation = None,
    out: Tensor | None = None,
    copy: bool = False,
) -> tuple[Tensor, KdaState[Tensor]]:
    """`kda_prefill` for a gated delta net, whose inputs are as in `gdn_verify` but packed."""
    call = Prefill(
        qkv, gate, beta, weights, state, slots, row_starts, layer, has_state, track_slots, track_lengths, skip_slot,
    )  # fmt: skip
    return dispatch.run(op.GDN_PREFILL, call, out, implementation, copy)
