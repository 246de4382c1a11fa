"""The decode step of Kimi-Linear's and GLM-5-Next's KDA layers: convolution to output norm in one kernel."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from pallas_kernels.bridge import api
from pallas_kernels.bridge.hooks import require
from pallas_kernels.bridge.transformers.common import Layer
from pallas_kernels.records import KdaState, KdaWeights


def _is_decode(layer: Layer, hidden_states: Tensor, cache: Any) -> bool:
    """A cache that records its past, for assisted decoding, has convolution states of a changing length."""
    index = layer.module.layer_idx
    is_step = hidden_states.shape[1] == 1 and cache is not None and cache.has_previous_state(index)
    return is_step and not cache.layers[index].record_past


def _transposed(states: dict[int, Tensor]) -> Tensor:
    """The cached state with its last two axes exchanged, and contiguous that way, as our kernel wants it.

    The cache keeps a view with the shape and values that it had, so this copies only after a prefill or a reordering.
    """
    if not states[0].mT.is_contiguous():
        states[0] = states[0].mT.contiguous().mT
    return states[0].mT


def forward(
    layer: Layer, hidden_states: Tensor, cache_params: Any = None, attention_mask: Tensor | None = None, **unused: Any
) -> Tensor:
    layer.check(hidden_states)
    require(_is_decode(layer, hidden_states, cache_params), "one new token, after a cached state")
    require(not torch.is_grad_enabled(), "gradients to be off")
    kda, forget, cached = layer.module, layer.module.forget_gate, cache_params.layers[layer.module.layer_idx]
    require((kda.head_dim, kda.conv_kernel_size, kda.activation) == (128, 4, "silu"), "heads of 128, 4 taps and SiLU")
    require(hidden_states.dtype == torch.bfloat16, "a model in bfloat16")
    x = layer.helper("apply_mask_to_padding_states")(hidden_states, attention_mask)[:, 0]
    by_head = len(x), kda.num_heads, kda.head_dim
    out, _ = api.kda_decode(
        torch.cat([kda.q_proj(x), kda.k_proj(x), kda.v_proj(x)], -1),
        forget.f_b_proj(forget.f_a_proj(x)).view(by_head),
        kda.b_proj(x),
        KdaWeights(kda.conv1d.weight[:, 0], forget.A_log.view(-1), forget.dt_bias, kda.conv1d.bias, kda.o_norm.weight),
        # The cache has the last four inputs. No convolution reads the oldest again, so it is left as it is.
        KdaState(_transposed(cached.recurrent_states), _transposed(cached.conv_states)[:, 1:]),
        torch.arange(len(x), device=x.device),
        lower_bound=getattr(forget, "safe_gate_lower_bound", None),
        norm_gate=kda.g_b_proj(kda.g_a_proj(x)).view(by_head),
        norm_eps=kda.o_norm.variance_epsilon,
        **layer.options,
    )
    return kda.o_proj(out.view(len(x), 1, -1))


def kind(layer: Layer, hidden_states: Tensor, cache_params: Any = None, *_: Any, **__: Any) -> Hashable:
    return layer.kind(hidden_states), _is_decode(layer, hidden_states, cache_params), torch.is_grad_enabled()
