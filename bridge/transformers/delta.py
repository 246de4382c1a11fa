"""The linear-attention layers of Kimi-Linear, GLM-5-Next, Qwen3-Next and Qwen3.5, between their projections."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pallas_kernels.bridge import api
from pallas_kernels.bridge.hooks import require
from pallas_kernels.bridge.transformers.common import Layer
from pallas_kernels.delta.config import DIM
from pallas_kernels.delta.windows import TAPS
from pallas_kernels.records import KdaState, KdaWeights


class Projected(NamedTuple):
    """A layer's tokens, one after another, and what else differs between the models."""

    qkv: Tensor
    gate: Tensor
    beta: Tensor
    norm_gate: Tensor
    a_log: Tensor
    dt_bias: Tensor
    norm: Any
    out_proj: Any
    decode: Callable[..., Any]
    prefill: Callable[..., Any]


def _kda(kda: Any, x: Tensor) -> Projected:
    require(kda.head_dim == DIM, f"heads of {DIM}")
    forget, by_head = kda.forget_gate, (len(x), -1, DIM)
    bound = getattr(forget, "safe_gate_lower_bound", None)
    decode, prefill = (functools.partial(op, lower_bound=bound) for op in (api.kda_decode, api.kda_prefill))
    return Projected(
        torch.cat([kda.q_proj(x), kda.k_proj(x), kda.v_proj(x)], -1), forget.f_b_proj(forget.f_a_proj(x)).view(by_head),
        kda.b_proj(x), kda.g_b_proj(kda.g_a_proj(x)).view(by_head),
        forget.A_log, forget.dt_bias, kda.o_norm, kda.o_proj, decode, prefill,
    )  # fmt: skip


def _gdn(gdn: Any, x: Tensor) -> Projected:
    require(gdn.head_k_dim == gdn.head_v_dim == DIM, f"heads of {DIM}")
    require(getattr(gdn.norm, "activation", "silu") == "silu", "SiLU as the output's gate")
    if hasattr(gdn, "in_proj_qkvz"):  # Qwen3-Next interleaves its projections by head.
        *vectors, z, b, a = (
            y[0] for y in gdn.fix_query_key_value_ordering(gdn.in_proj_qkvz(x)[None], gdn.in_proj_ba(x)[None])
        )
        qkv = torch.cat(vectors, 1).flatten(1)
    else:
        qkv, z, b, a = gdn.in_proj_qkv(x), gdn.in_proj_z(x).view(len(x), -1, DIM), gdn.in_proj_b(x), gdn.in_proj_a(x)
    return Projected(qkv, a, b, z, gdn.A_log, gdn.dt_bias, gdn.norm, gdn.out_proj, api.gdn_decode, api.gdn_prefill)


def _goes_on(layer: Layer, cache: Any) -> bool:
    return cache is not None and cache.has_previous_state(layer.module.layer_idx, state_idx=0)


def _is_plain(layer: Layer, cache: Any, kwargs: dict[str, Any]) -> bool:
    """A cache that records its past, for assisted decoding, has convolution states of a changing length."""
    is_packed = any(kwargs.get(name) is not None for name in ("cu_seq_lens_q", "seq_idx"))
    return not is_packed and not (cache is not None and cache.layers[layer.module.layer_idx].record_past)


def _transposed(states: dict[int, Tensor]) -> Tensor:
    """The cached state with its last two axes exchanged, and contiguous that way, as our kernel wants it.

    The cache keeps a view with the shape and values that it had, so this copies only what the model's own code made.
    """
    if not states[0].mT.is_contiguous():
        states[0] = states[0].mT.contiguous().mT
    return states[0].mT


def _weights(layer: Layer, x: Projected, norm: Tensor | None) -> KdaWeights[Tensor]:
    return KdaWeights(layer.module.conv1d.weight[:, 0], x.a_log.view(-1), x.dt_bias, layer.module.conv1d.bias, norm)


def _decode(layer: Layer, x: Projected, cache: Any) -> Tensor:
    """The cache has the last four inputs. No convolution reads the oldest again, so it is left as it is."""
    cached, slots = cache.layers[layer.module.layer_idx], torch.arange(len(x.qkv), device=x.qkv.device)
    state = KdaState(_transposed(cached.recurrent_states), _transposed(cached.conv_states)[:, 1:])
    norm = dict(norm_gate=x.norm_gate, norm_eps=x.norm.variance_epsilon)
    return x.decode(x.qkv, x.gate, x.beta, _weights(layer, x, x.norm.weight), state, slots, **norm, **layer.options)[0]


def _prefill(layer: Layer, x: Projected, cache: Any, batch: int, tokens: int) -> Tensor:
    """The kernels get a copy of the window, and the cache then updates its own."""
    index, slots = layer.module.layer_idx, torch.arange(batch + 1, device=x.qkv.device)
    if _goes_on(layer, cache):
        cached = cache.layers[index]
        state = KdaState(
            _transposed(cached.recurrent_states),
            cached.conv_states[0].mT[:, 1:].clone(memory_format=torch.contiguous_format),
        )
    else:
        matrices = x.qkv.new_zeros(batch, x.beta.shape[1], DIM, DIM, dtype=torch.float32)
        state = KdaState(matrices, x.qkv.new_zeros(batch, TAPS, x.qkv.shape[1]))
    out, _ = x.prefill(
        x.qkv, x.gate, x.beta, _weights(layer, x, None), state, slots[:-1], slots * tokens, **layer.options
    )
    if cache is not None:
        cache.update_conv_state(x.qkv.view(batch, tokens, -1)[:, -TAPS - 1 :].mT, index, conv_kernel_size=TAPS + 1)
        cache.update_recurrent_state(state.recurrent.mT, index)
    return x.norm(out, x.norm_gate)


def _forward(
    project: Callable[[Any, Tensor], Projected],
    layer: Layer,
    hidden_states: Tensor,
    cache_params: Any = None,
    attention_mask: Tensor | None = None,
    **kwargs: Any,
) -> Tensor:
    layer.check(hidden_states)
    require(_is_plain(layer, cache_params, kwargs), "unpacked sequences, and a cache that does not record its past")
    require(not torch.is_grad_enabled(), "gradients to be off")
    require((layer.module.conv_kernel_size, layer.module.activation) == (TAPS + 1, "silu"), "4 taps and SiLU")
    require(hidden_states.dtype == torch.bfloat16, "a model in bfloat16")
    batch, tokens, _ = hidden_states.shape
    x = project(layer.module, layer.helper("apply_mask_to_padding_states")(hidden_states, attention_mask).flatten(0, 1))
    is_step = tokens == 1 and _goes_on(layer, cache_params)
    out = _decode(layer, x, cache_params) if is_step else _prefill(layer, x, cache_params, batch, tokens)
    return x.out_proj(out.reshape(batch, tokens, -1))


forward_kda, forward_gdn = (functools.partial(_forward, project) for project in (_kda, _gdn))


def kind(layer: Layer, hidden_states: Tensor, cache_params: Any = None, *_: Any, **kwargs: Any) -> Hashable:
    is_step = hidden_states.shape[1] == 1 and _goes_on(layer, cache_params)
    return layer.kind(hidden_states), is_step, _is_plain(layer, cache_params, kwargs), torch.is_grad_enabled()
