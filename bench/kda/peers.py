"""SGLang 1.0.1's KDA kernels. Each function returns the output, if there is one, and the pools that it updates."""

from typing import Any

import pallas_kernels as pk
from bench.kda.inputs import LOWER_BOUND, Layer
from bench.peers import module


def _ring(x: Layer) -> dict[str, Any]:
    if not isinstance(ring := x.scratch, pk.KdaRing):
        return {}
    return dict(replayssm_rawk=ring.k, replayssm_rawv=ring.v, replayssm_g=ring.log_decay, replayssm_beta=ring.beta)


def _snapshots(x: Layer) -> Any:
    return getattr(x.scratch, "recurrent", None)


def _one_sequence(x: Any) -> Any:
    return x.flatten(0, 1)[None]


def _two_kernels(x: Layer, for_conv: dict[str, Any], for_recurrence: dict[str, Any]) -> Any:
    convolved = module("causal_conv1d_triton", "mamba").causal_conv1d_update(
        x.qkv.mT, x.state.conv.mT, x.weights.conv, activation="silu", conv_state_indices=x.slots, **for_conv
    )
    q, k, v = convolved.mT.reshape(1, -1, 3, *x.gate.shape[2:]).unbind(2)
    return module("linear.fused_sigmoid_gating_recurrent").fused_sigmoid_gating_delta_rule_update(
        x.weights.a_log, _one_sequence(x.gate), x.weights.dt_bias, 1.0, 20.0, q, k, v, _one_sequence(x.beta),
        x.state.recurrent, x.slots, use_qk_l2norm_in_kernel=True, cu_seqlens=x.token_offsets, is_kda=True,
        lower_bound=LOWER_BOUND, **for_recurrence,
    )  # fmt: skip


def triton_verify(x: Layer) -> Any:
    """Its default on Hopper."""
    rows = {"intermediate_state_indices": x.rows}
    scratch = dict(intermediate_states_buffer=_snapshots(x), cache_ring=bool(_ring(x)), **_ring(x))
    for_recurrence = dict(disable_state_update=True, cache_steps=x.qkv.shape[1], **scratch, **rows)
    return _two_kernels(x, {"intermediate_conv_window": x.scratch.conv.mT, **rows}, for_recurrence), x.scratch


def triton_decode(x: Layer) -> Any:
    return _two_kernels(x, {}, {}), x.state


def fused_decode(x: Layer) -> Any:
    """Only for a float32 state, and only with the norm."""
    qkv, gate, beta = x.first_token
    out = module("kda_fused_decode").kda_fused_decode(
        qkv, gate.flatten(1), beta, x.state.conv, *x.weights_by_tap, x.weights.a_log, x.weights.dt_bias,
        x.norm_gate.flatten(1), x.norm, x.state.recurrent, x.slots, gate.shape[-1] ** -0.5, 1e-5, LOWER_BOUND,
    )  # fmt: skip
    return out, x.state


def fused_triton_verify(x: Layer) -> Any:
    _, tokens, heads, dim = x.gate.shape
    out = module("linear.fused_kda_conv_recurrent_verify").fused_kda_conv_gating_verify(
        x.qkv.flatten(0, 1), x.weights.conv, None, x.state.conv.mT, x.slots, x.scratch.conv.mT, x.rows, x.gate, x.beta,
        x.weights.a_log, x.weights.dt_bias, x.state.recurrent, x.slots, _snapshots(x), dim**-0.5, tokens, heads, heads,
        dim, dim, LOWER_BOUND, cache_ring=bool(_ring(x)), **_ring(x),
    )  # fmt: skip
    return out, x.scratch


def cute_verify(x: Layer) -> Any:
    thirds = {
        "x": x.qkv.view(1, -1, 3, *x.gate.shape[2:]).unbind(2),
        "w": x.weights.conv.chunk(3),
        "cs": x.state.conv.mT.chunk(3, -2),
        "intermediate_conv": x.scratch.conv.mT.chunk(3, -2),
    }
    out = module("kda_decode_mtp").fused_kda_decode_mtp_dspark(
        **{f"{name}_{role}": parts[i] for name, parts in thirds.items() for i, role in enumerate("qkv")},
        g=_one_sequence(x.gate), beta=_one_sequence(x.beta), A_log=x.weights.a_log, dt_bias=x.weights.dt_bias,
        recurrent_state=x.state.recurrent, ssm_state_indices=x.slots, intermediate_ssm=_snapshots(x),
        intermediate_state_indices=x.rows, cu_seqlens=x.token_offsets, lower_bound=LOWER_BOUND, **_ring(x),
    )  # fmt: skip
    return out, x.scratch


def commit(x: Layer) -> Any:
    scatter, scratch = module("mamba_state_scatter_triton", "mamba"), x.scratch
    if isinstance(scratch, pk.KdaRing):
        module("linear.kda_replayssm_spec_decode").commit_kda_replayssm_spec_all_layers(
            x.state.recurrent, scratch.v, scratch.k, scratch.log_decay, scratch.beta, x.slots, x.accepted,
            max_cache_len=scratch.k.shape[-2], num_k_heads=scratch.k.shape[-3], null_block_id=-1,
        )  # fmt: skip
    else:
        scatter.fused_mamba_state_scatter_with_mask(x.state.recurrent, scratch.recurrent, x.slots, x.last_steps, x.rows)
    scatter.fused_conv_window_scatter_with_mask(x.state.conv, scratch.conv, x.slots, x.last_steps, x.rows)
    return x.state
