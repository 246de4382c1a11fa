"""The methods of SGLang's `KDAAttnBackend` that decode and verify a layer. `self` is that back end."""

import functools
import importlib
from collections.abc import Hashable
from typing import Any

from torch import Tensor

from pallas_kernels.bridge import api
from pallas_kernels.bridge.hooks import kind_of, require
from pallas_kernels.bridge.sglang import kda
from pallas_kernels.bridge.sglang.common import KERNELS, Server, doublings
from pallas_kernels.records import KdaState, KdaWeights

_DIM = 128
_NORM_WEIGHT, _NORM_EPS = 5, 6
"""Their places in what a model leaves on a layer for SGLang's fused kernels."""


def _norm(layer: Any) -> tuple[Tensor | None, Tensor | None, float]:
    """The gate, weight and epsilon of the output norm, if the model offers it. Kimi-K3 and GLM-5-Next do."""
    gate, fused = getattr(layer, "_k3_onorm_gate", None), getattr(layer, "_k3_fused_decode_args", None)
    return (None, None, 1e-5) if gate is None or fused is None else (gate, fused[_NORM_WEIGHT], fused[_NORM_EPS])


def _arguments(
    layer: Any, pools: Any, lead: tuple[int, ...], mixed_qkv: Tensor, a: Tensor, b: Tensor
) -> dict[str, Any]:
    """What decode and verify share, with the tokens of the engine's flat batch arranged as `lead`."""
    heads = layer.num_v_heads
    require(layer.num_q_heads == layer.num_k_heads == heads, "equally many query, key and value heads")
    require(layer.head_k_dim == layer.head_v_dim == _DIM and layer.activation == "silu", "heads of 128, and SiLU")
    require(isinstance(layer.conv_weights, Tensor) and len(pools.conv) == 1, "one convolution")
    require(not getattr(layer, "_k3_deferred_f_b", False), "the gate already projected")
    norm_gate, norm, norm_eps = _norm(layer)
    return dict(
        qkv=mixed_qkv.unflatten(0, lead),
        gate=a.reshape(*lead, heads, _DIM),
        beta=b.reshape(*lead, heads),
        weights=KdaWeights(layer.conv_weights, layer.A_log.view(-1), layer.dt_bias.view(-1), layer.bias, norm),
        state=KdaState(pools.temporal, pools.conv[0]),
        lower_bound=layer.lower_bound,
        norm_gate=None if norm_gate is None else norm_gate.reshape(*lead, heads, _DIM),
        norm_eps=norm_eps,
        **KERNELS,
    )


def _delivered(layer: Any, out: Tensor) -> Tensor:
    if _norm(layer)[0] is not None:
        layer._k3_onorm_consumed = True
    return out.view(1, out.shape[:-2].numel(), *out.shape[-2:])


def forward_decode(
    self: Any, layer: Any, forward_batch: Any, mixed_qkv: Any, a: Tensor, b: Tensor, **kwargs: Any
) -> Tensor:
    pools, slots = self.state_layer_cache(layer.layer_id), self.forward_metadata.mamba_cache_indices
    is_current = self.forward_metadata.replayssm_write_pos is None
    require(is_current, "a state that is updated at every step, without --enable-linear-replayssm")
    require(isinstance(mixed_qkv, Tensor) and len(mixed_qkv) == len(slots), "one token for each request")
    out, _ = api.kda_decode(slots=slots, **_arguments(layer, pools, (len(slots),), mixed_qkv, a, b))
    self._track_mamba_state_decode(forward_batch, pools.conv[0], pools.temporal, slots, layer.layer_id)
    return _delivered(layer, out)


def decode_kind(self: Any, layer: Any, forward_batch: Any, mixed_qkv: Any, a: Tensor, b: Tensor, **_: Any) -> Hashable:
    return id(layer), len(mixed_qkv) == len(self.forward_metadata.mamba_cache_indices)


def forward_target_verify(self: Any, layer: Any, forward_batch: Any, mixed_qkv: Tensor, a: Tensor, b: Tensor) -> Tensor:
    pools, metadata = self.state_layer_cache(layer.layer_id), self.forward_metadata
    require(metadata.retrieve_parent_token is None, "a chain of drafts, not a tree")
    require(forward_batch.ragged_verify_layout is None, "equally many drafts for each request")
    require(self.accept_count is None, "a committed state, which FlashInfer's verify does not keep")
    tokens = forward_batch.spec_info.draft_token_num
    requests, surplus = divmod(len(mixed_qkv), tokens)
    require(not surplus, "equally many drafts for each request")
    slots = metadata.mamba_cache_indices[:requests]
    rows = importlib.import_module("sglang.srt.layers.attention.linear.utils").select_verify_intermediate_state_indices(
        self.verify_intermediate_state_indices,
        forward_batch.req_pool_indices,
        lambda: slots >= 0,
        self.req_to_token_pool.size,
        metadata.verify_scratch_rows,
    )
    ring = pools.replayssm_rawk, pools.replayssm_rawv, pools.replayssm_g, pools.replayssm_beta
    has_own_rows = ring[0] is not None and self.state_pool.replayssm_request_ring
    out, _ = api.kda_verify(
        slots=slots,
        scratch=kda.scratch_of(pools.intermediate_ssm, pools.intermediate_conv_window[0], *ring),
        scratch_rows=rows,
        ring_rows=metadata.request_units if has_own_rows else None,
        chunked=True,  # At any batch size, so that a request's bits do not depend on it.
        **_arguments(layer, pools, (requests, tokens), mixed_qkv, a, b),
    )
    return _delivered(layer, out)


def verify_kind(self: Any, layer: Any, forward_batch: Any, mixed_qkv: Tensor, a: Tensor, b: Tensor) -> Hashable:
    tokens = forward_batch.spec_info.draft_token_num
    shape = self.forward_metadata.retrieve_parent_token is None, forward_batch.ragged_verify_layout is None
    return id(layer), shape, tokens, len(mixed_qkv) % tokens


@functools.wraps(kda.scatter_mamba_states_after_mtp_verify)
def commit_snapshots(mamba_caches: Any, *args: Any, **kwargs: Any) -> None:
    """SGLang commits other layers' states here too, for which `warm_up` compiles nothing."""
    require(mamba_caches.conv[0].shape[-1] == 3 * mamba_caches.temporal.shape[-3] * _DIM, "KDA's pools")
    kda.scatter_mamba_states_after_mtp_verify(mamba_caches, *args, **kwargs)


def commit_kind(pools: Any = None, *args: Any, **kwargs: Any) -> Hashable:
    pools = kwargs.get("spec_state", kwargs.get("mamba_caches", pools))
    return kind_of(pools.temporal, *pools.conv, *args, **kwargs)


def warm_up(server: Server) -> None:
    """Commits run outside the graphs, at any batch size, with or without a slot for the prefix cache."""
    backend = server.backend("KDAAttnBackend")
    if backend is None or not hasattr(backend.state_pool.mamba_cache, "intermediate_conv_window"):
        return
    pool = backend.state_pool
    pools = pool.get_speculative_mamba2_params_all_layers()
    for requests in doublings(server.most_requests):
        x = server.blank(requests)
        rows = x if pool.verify_scratch_by_request_unit else None
        for track in (None, x):
            shared: dict[str, Any] = dict(mamba_track_indices=track, mamba_steps_to_track=track, src_indices_raw=rows)
            if pools.replayssm_rawk is None:
                kda.scatter_mamba_states_after_mtp_verify(pools, x, x, **shared)
            else:
                kda.commit_kda_replayssm_after_verify(
                    spec_state=pools,
                    state_batch_indices=x,
                    accept_lens=x,
                    last_correct_step_indices=x,
                    ring_indices=x if pool.replayssm_request_ring else None,
                    **shared,
                )
