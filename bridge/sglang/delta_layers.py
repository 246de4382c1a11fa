"""The methods of SGLang's `KDAAttnBackend` and `GDNAttnBackend` that run a layer. `self` is that back end."""

import importlib
import pkgutil
from collections.abc import Hashable
from typing import Any

from torch import Tensor

from pallas_kernels.bridge import api
from pallas_kernels.bridge.hooks import KERNELS, require
from pallas_kernels.bridge.sglang import delta_batches, kda, tuples
from pallas_kernels.delta.config import DIM
from pallas_kernels.records import KdaScratch, KdaSnapshots, KdaState, KdaWeights

type Arguments = dict[str, Any]

_NORM_WEIGHT, _NORM_EPS = 5, 6
"""Their places in what a model leaves on a layer for SGLang's fused kernels."""
_GRAPH_EVENTS = "sglang.srt.model_executor.runner_backend_utils.hicache_graph_events"


def _inputs(self: Any, layer: Any, lead: tuple[int, ...], mixed_qkv: Any, b: Tensor, norm: Tensor | None) -> Arguments:
    """What both gates and all phases share, with the tokens of the engine's flat batch arranged as `lead`."""
    pools = self.state_layer_cache(layer.layer_id)
    require(layer.num_q_heads == layer.num_k_heads, "equally many query and key heads")
    require(layer.head_k_dim == layer.head_v_dim == DIM and layer.activation == "silu", "heads of 128, and SiLU")
    require(isinstance(layer.conv_weights, Tensor) and len(pools.conv) == 1, "one convolution")
    require(isinstance(mixed_qkv, Tensor), "q, k and v side by side")
    return dict(
        qkv=mixed_qkv.unflatten(0, lead),
        beta=b.reshape(*lead, layer.num_v_heads),
        weights=KdaWeights(layer.conv_weights, layer.A_log.view(-1), layer.dt_bias.view(-1), layer.bias, norm),
        state=KdaState(pools.temporal, pools.conv[0]),
        **KERNELS,
    )


def _gdn(self: Any, layer: Any, lead: tuple[int, ...], mixed_qkv: Any, a: Tensor, b: Tensor) -> Arguments:
    require(not self._round_beta_to_input_dtype, "a beta that is not rounded")
    return _inputs(self, layer, lead, mixed_qkv, b, None) | dict(gate=a.reshape(*lead, layer.num_v_heads))


def _kda(
    self: Any, layer: Any, lead: tuple[int, ...], mixed_qkv: Any, a: Tensor, b: Tensor, *, may_norm: bool = True
) -> Arguments:
    """With the output norm, if the model offers it. Kimi-K3 and GLM-5-Next do."""
    require(layer.num_k_heads == layer.num_v_heads, "equally many key and value heads")
    require(not getattr(layer, "_k3_deferred_f_b", False), "the gate already projected")
    norm_gate, fused = getattr(layer, "_k3_onorm_gate", None), getattr(layer, "_k3_fused_decode_args", None)
    own, norm = dict(gate=a.reshape(*lead, layer.num_v_heads, DIM), lower_bound=layer.lower_bound), None
    if may_norm and norm_gate is not None and fused is not None:
        own |= dict(norm_gate=norm_gate.reshape(own["gate"].shape), norm_eps=fused[_NORM_EPS])
        norm = fused[_NORM_WEIGHT]
    return _inputs(self, layer, lead, mixed_qkv, b, norm) | own


def _delivered(layer: Any, given: Arguments, out: Tensor) -> Tensor:
    if "norm_gate" in given:
        layer._k3_onorm_consumed = True
    return out.view(1, out.shape[:-2].numel(), *out.shape[-2:])


# Decode.


def _requests(self: Any, mixed_qkv: Any) -> tuple[int]:
    is_current = self.forward_metadata.replayssm_write_pos is None
    require(is_current, "a state that is updated at every step, without --enable-linear-replayssm")
    require(len(mixed_qkv) == len(self.forward_metadata.mamba_cache_indices), "one token for each request")
    return (len(mixed_qkv),)


def _decode(op: Any, self: Any, layer: Any, forward_batch: Any, given: Arguments) -> Tensor:
    out, state = op(slots=(slots := self.forward_metadata.mamba_cache_indices), **given)
    self._track_mamba_state_decode(forward_batch, state.conv, state.recurrent, slots, layer.layer_id)
    return _delivered(layer, given, out)


def kda_decode(
    self: Any, layer: Any, forward_batch: Any, mixed_qkv: Any, a: Tensor, b: Tensor, **kwargs: Any
) -> Tensor:
    given = _kda(self, layer, _requests(self, mixed_qkv), mixed_qkv, a, b)
    return _decode(api.kda_decode, self, layer, forward_batch, given)


def gdn_decode(self: Any, layer: Any, forward_batch: Any, mixed_qkv: Any, a: Tensor, b: Tensor, **kwargs: Any) -> Any:
    """Qwen3.5 passes its two projections whole, and wants the output's gate back."""
    z = None
    if isinstance(mixed_qkv, tuple):
        (qkvz, ba), width = mixed_qkv, layer.q_dim + layer.k_dim + layer.v_dim
        (mixed_qkv, z), (b, a) = qkvz.split([width, layer.v_dim], 1), ba.chunk(2, 1)
    given = _gdn(self, layer, _requests(self, mixed_qkv), mixed_qkv, a, b)
    out = _decode(api.gdn_decode, self, layer, forward_batch, given)
    return out if z is None else (out, z.unflatten(1, (-1, DIM)))


def decode_kind(self: Any, layer: Any, forward_batch: Any, mixed_qkv: Any, a: Tensor, b: Tensor, **_: Any) -> Hashable:
    tokens = len(mixed_qkv[0] if isinstance(mixed_qkv, tuple) else mixed_qkv)
    return id(layer), tokens == len(self.forward_metadata.mamba_cache_indices)


# Verify.


def _drafts(self: Any, forward_batch: Any, mixed_qkv: Tensor) -> tuple[int, ...]:
    if forward_batch.ragged_verify_layout is not None:
        return (len(mixed_qkv),)
    tokens = forward_batch.spec_info.draft_token_num
    require(len(mixed_qkv) % tokens == 0, "equally many drafts for each request")
    return len(mixed_qkv) // tokens, tokens


def _verify(
    op: Any, self: Any, layer: Any, forward_batch: Any, given: Arguments, scratch: KdaScratch[Tensor], is_lent: bool
) -> Tensor:
    """A ring that `is_lent` by `tuples` has the rows of the windows."""
    require(self.accept_count is None, "a committed state, which FlashInfer's verify does not keep")
    metadata, is_packed = self.forward_metadata, given["qkv"].ndim == 2
    slots = metadata.mamba_cache_indices[: len(metadata.query_start_loc) - 1 if is_packed else len(given["qkv"])]
    rows = importlib.import_module("sglang.srt.layers.attention.linear.utils").select_verify_intermediate_state_indices(
        self.verify_intermediate_state_indices,
        forward_batch.req_pool_indices,
        lambda: slots >= 0,
        self.req_to_token_pool.size,
        metadata.verify_scratch_rows,
    )
    has_own_rows = not isinstance(scratch, KdaSnapshots) and self.state_pool.replayssm_request_ring
    out, _ = op(
        slots=slots,
        scratch=scratch,
        scratch_rows=rows,
        ring_rows=rows if is_lent else metadata.request_units if has_own_rows else None,
        parents=delta_batches.parents(self, layer, len(slots)),
        row_starts=metadata.query_start_loc if is_packed else None,
        chunked=True,  # At any batch size, so that a request's bits do not depend on it.
        **given,
    )
    return _delivered(layer, given, out)


def kda_verify(self: Any, layer: Any, forward_batch: Any, mixed_qkv: Tensor, a: Tensor, b: Tensor) -> Tensor:
    pools = self.state_layer_cache(layer.layer_id)
    ring = pools.replayssm_rawk, pools.replayssm_rawv, pools.replayssm_g, pools.replayssm_beta
    scratch = kda.scratch_of(pools.intermediate_ssm, pools.intermediate_conv_window[0], *ring)
    given = _kda(self, layer, _drafts(self, forward_batch, mixed_qkv), mixed_qkv, a, b)
    return _verify(api.kda_verify, self, layer, forward_batch, given, scratch, is_lent=False)


def gdn_verify(
    self: Any, layer: Any, forward_batch: Any, mixed_qkv: Any, a: Tensor, b: Tensor, **kwargs: Any
) -> Tensor:
    def run(scratch: KdaScratch[Tensor]) -> Tensor:
        given = _gdn(self, layer, _drafts(self, forward_batch, mixed_qkv), mixed_qkv, a, b)
        return _verify(api.gdn_verify, self, layer, forward_batch, given, scratch, is_lent=loan is not None)

    if loan := tuples.loan_of(self):
        return loan.verify(self.state_layer_indices[layer.layer_id], run)
    pools = self.state_layer_cache(layer.layer_id)
    require(pools.intermediate_ssm is not None, "a server without --enable-linear-replayssm-spec")
    return run(KdaSnapshots(pools.intermediate_ssm, pools.intermediate_conv_window[0]))


def is_verify(self: Any, layer: Any, forward_batch: Any, *_: Any, **__: Any) -> bool:
    return bool(forward_batch.forward_mode.is_target_verify())


def verify_kind(self: Any, layer: Any, forward_batch: Any, mixed_qkv: Any, *_: Any, **__: Any) -> Hashable:
    tokens = forward_batch.spec_info.draft_token_num
    shape = self.forward_metadata.retrieve_parent_token is None, forward_batch.ragged_verify_layout is None
    return id(layer), shape, tokens, len(mixed_qkv) % tokens


# Prefill.


def _prefill(op: Any, self: Any, layer: Any, forward_batch: Any, given: Arguments, out: Tensor | None) -> Tensor:
    """SGLang's prefill graphs bring an `out`."""
    require(not forward_batch.forward_mode.is_draft_extend_v2(), "a prefill that will not be rolled back")
    tables = delta_batches.sequences(self, layer, forward_batch)
    return _delivered(layer, given, op(**given, **tables, out=None if out is None else out[0])[0])


def kda_prefill(
    self: Any, layer: Any, forward_batch: Any, mixed_qkv: Any, a: Tensor, b: Tensor, **kwargs: Any
) -> Tensor:
    require(self.accept_count is None, "a committed state, which FlashInfer's verify does not keep")
    if self.prefill_graph_metadata is not None:
        pkgutil.resolve_name(f"{_GRAPH_EVENTS}:capture_layer_wait")(layer.layer_id)
    given = _kda(self, layer, (len(mixed_qkv),), mixed_qkv, a, b, may_norm=False)
    return _prefill(api.kda_prefill, self, layer, forward_batch, given, kwargs.get("linear_attn_output"))


def gdn_prefill(
    self: Any, layer: Any, forward_batch: Any, mixed_qkv: Any, a: Tensor, b: Tensor, **kwargs: Any
) -> Tensor:
    require(self.mis_metadata is None, "a batch without multi-item scoring")
    given = _gdn(self, layer, (len(mixed_qkv),), mixed_qkv, a, b)
    return _prefill(api.gdn_prefill, self, layer, forward_batch, given, kwargs.get("linear_attn_output"))


def is_prefill(*args: Any, **kwargs: Any) -> bool:
    return not is_verify(*args, **kwargs)


def prefill_kind(self: Any, layer: Any, forward_batch: Any, *_: Any, **__: Any) -> Hashable:
    """Not by layer: the others rely on the first for their tables."""
    return id(self), forward_batch.forward_mode, getattr(self, "mis_metadata", None) is None
