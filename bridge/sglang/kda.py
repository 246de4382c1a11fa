"""SGLang's two fused KDA verify kernels, and its two ways to commit. The plugin hooks only the latter."""

import math
from collections.abc import Hashable
from typing import Any

from torch import Tensor

from pallas_kernels.bridge import api
from pallas_kernels.bridge.hooks import KERNELS, kind_of, require
from pallas_kernels.delta.config import DIM
from pallas_kernels.records import KdaRing, KdaScratch, KdaSnapshots, KdaState, KdaWeights


def _joined(axis: int, *thirds: Tensor) -> Tensor:
    """The one view of which q, k and v are consecutive parts."""
    first, shape = thirds[0], list(thirds[0].shape)
    step = shape[axis] * first.stride(axis) * first.itemsize
    for i, x in enumerate(thirds):
        alike = (x.shape, x.stride(), x.dtype) == (first.shape, first.stride(), first.dtype)
        same_storage = x.untyped_storage().data_ptr() == first.untyped_storage().data_ptr()
        require(alike and same_storage and x.data_ptr() == first.data_ptr() + i * step, "q, k and v side by side")
    shape[axis] *= 3
    return first.as_strided(shape, first.stride())


def scratch_of(states: Any, windows: Any, k: Any, v: Any, log_decay: Any, beta: Any) -> KdaScratch:
    return KdaSnapshots(states, windows) if k is None else KdaRing(k, v, log_decay, beta, windows)


def _require_usual_scale(scale: float | None) -> None:
    require(scale is None or math.isclose(scale, DIM**-0.5, rel_tol=1e-7), "a scale of 128 ** -0.5")


def _commit(pools: Any, scratch: Any, slots: Tensor, accepted: Tensor, **rest: Any) -> None:
    require(len(pools.conv) == 1, "one convolution")
    api.kda_commit(KdaState(pools.temporal, pools.conv[0]), scratch, slots, accepted, **rest, **KERNELS)


def commit_kind(pools: Any = None, *args: Any, **kwargs: Any) -> Hashable:
    pools = kwargs.get("spec_state", kwargs.get("mamba_caches", pools))
    return kind_of(pools.temporal, *pools.conv, *args, **kwargs)


# fmt: off


def fused_kda_decode_mtp_dspark(
    *, x_q: Tensor, x_k: Tensor, x_v: Tensor, w_q: Tensor, w_k: Tensor, w_v: Tensor, cs_q: Tensor, cs_k: Tensor,
    cs_v: Tensor, g: Tensor, beta: Tensor, A_log: Tensor, dt_bias: Tensor, recurrent_state: Tensor,
    intermediate_ssm: Tensor | None, intermediate_state_indices: Tensor, intermediate_conv_q: Tensor,
    intermediate_conv_k: Tensor, intermediate_conv_v: Tensor, ssm_state_indices: Tensor, cu_seqlens: Tensor,
    lower_bound: float, scale: float | None = None, replayssm_rawv: Tensor | None = None,
    replayssm_rawk: Tensor | None = None, replayssm_g: Tensor | None = None, replayssm_beta: Tensor | None = None,
    onorm_gate: Tensor | None = None, onorm_weight: Tensor | None = None, onorm_eps: float | None = None,
    replayssm_ring_indices: Tensor | None = None,
) -> Tensor:
    """Like SGLang's, it does not round after SiLU. Padding requests must come last, as they do in the engine."""
    _require_usual_scale(scale)
    requests = len(cu_seqlens) - 1
    require(requests and x_q.shape[1] % requests == 0, "equally many tokens for each request")
    require(x_q.stride(2) == DIM, "a token's heads side by side")

    def by_request(x: Tensor) -> Tensor:
        return x[0].unflatten(0, (requests, -1))

    windows = _joined(-2, intermediate_conv_q, intermediate_conv_k, intermediate_conv_v).mT
    return api.kda_verify(
        by_request(_joined(2, x_q, x_k, x_v)).flatten(2), by_request(g), by_request(beta),
        KdaWeights(_joined(0, w_q, w_k, w_v), A_log.view(-1), dt_bias.view(-1), None, onorm_weight),
        KdaState(recurrent_state, _joined(-2, cs_q, cs_k, cs_v).mT), ssm_state_indices[:requests],
        scratch_of(intermediate_ssm, windows, replayssm_rawk, replayssm_rawv, replayssm_g, replayssm_beta),
        lower_bound=lower_bound, scratch_rows=intermediate_state_indices, ring_rows=replayssm_ring_indices,
        norm_gate=None if onorm_gate is None else by_request(onorm_gate), norm_eps=onorm_eps or 1e-5,
        round_conv=False, **KERNELS,
    )[0].view(g.shape)


def fused_kda_conv_gating_verify(
    mixed_qkv: Tensor, conv_weight: Tensor, conv_bias: Tensor | None, conv_state: Tensor, conv_state_indices: Tensor,
    intermediate_conv_window: Tensor | None, intermediate_state_indices: Tensor | None, a: Tensor, b: Tensor,
    A_log: Tensor, dt_bias: Tensor, ssm_states: Tensor, cache_indices: Tensor,
    intermediate_states_buffer: Tensor | None, scale: float, T: int, num_q_heads: int, num_v_heads: int,
    head_k_dim: int, head_v_dim: int, lower_bound: float | None = None, softplus_beta: float = 1.0,
    softplus_threshold: float = 20.0, use_qk_l2norm_in_kernel: bool = True, num_warps: int | None = None,
    cache_ring: bool = False, replayssm_rawv: Tensor | None = None, replayssm_rawk: Tensor | None = None,
    replayssm_g: Tensor | None = None, replayssm_beta: Tensor | None = None, ring_indices: Tensor | None = None,
) -> Tensor:
    _require_usual_scale(scale)
    require((num_q_heads, head_k_dim, head_v_dim) == (num_v_heads, DIM, DIM), "equally many heads, all of 128")
    require(use_qk_l2norm_in_kernel and softplus_beta == 1 and softplus_threshold >= 20, "the usual norm and gate")
    require(conv_state_indices.data_ptr() == cache_indices.data_ptr(), "one slot for both pools")
    require(intermediate_conv_window is not None and len(mixed_qkv) % T == 0, "windows, and T tokens a request")
    assert intermediate_conv_window is not None
    shape = len(mixed_qkv) // T, T, num_v_heads
    ring = (replayssm_rawk, replayssm_rawv, replayssm_g, replayssm_beta) if cache_ring else (None,) * 4
    return api.kda_verify(
        mixed_qkv.unflatten(0, shape[:2]), a.reshape(*shape, DIM), b.reshape(shape),
        KdaWeights(conv_weight, A_log.view(-1), dt_bias.view(-1), conv_bias), KdaState(ssm_states, conv_state.mT),
        cache_indices[: shape[0]], scratch_of(intermediate_states_buffer, intermediate_conv_window.mT, *ring),
        lower_bound=lower_bound, scratch_rows=intermediate_state_indices,
        ring_rows=ring_indices if cache_ring else None, **KERNELS,
    )[0].view(1, -1, num_v_heads, DIM)


def commit_kda_replayssm_after_verify(
    *, spec_state: Any, state_batch_indices: Tensor, accept_lens: Tensor, last_correct_step_indices: Tensor,
    mamba_track_indices: Tensor | None = None, mamba_steps_to_track: Tensor | None = None,
    src_indices_raw: Tensor | None = None, null_block_id: int = -1, ring_indices: Tensor | None = None,
) -> None:
    require(null_block_id == -1, "slot 0 to be a real slot")
    ring = KdaRing(
        spec_state.replayssm_rawk, spec_state.replayssm_rawv, spec_state.replayssm_g, spec_state.replayssm_beta,
        spec_state.intermediate_conv_window[0],
    )
    _commit(
        spec_state, ring, state_batch_indices, accept_lens, scratch_rows=src_indices_raw, ring_rows=ring_indices,
        track_slots=mamba_track_indices, track_steps=mamba_steps_to_track,
    )


def scatter_mamba_states_after_mtp_verify(
    mamba_caches: Any, state_indices_tensor: Tensor, last_correct_step_indices: Tensor,
    mamba_track_indices: Tensor | None, mamba_steps_to_track: Tensor | None, src_indices_raw: Tensor | None = None,
    skip_ssm: bool = False,
) -> None:
    require(not skip_ssm and len(mamba_caches.intermediate_conv_window) == 1, "snapshots and one convolution")
    snapshots = KdaSnapshots(mamba_caches.intermediate_ssm, mamba_caches.intermediate_conv_window[0])
    _commit(
        mamba_caches, snapshots, state_indices_tensor, last_correct_step_indices + 1, scratch_rows=src_indices_raw,
        track_slots=mamba_track_indices, track_steps=mamba_steps_to_track,
    )
