"""The attention layers of DeepSeek-V3.2, GLM-5 and MiniMax-M3. Their own code turns a selection into a dense mask.

A mask may be anything that keeps or drops: a boolean one, or an additive one, which keeps where it is 0.
"""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from pallas_kernels import checks
from pallas_kernels.attention import blocks
from pallas_kernels.attention.latent import LATENT, ROPE
from pallas_kernels.bridge import api
from pallas_kernels.bridge.hooks import require, too_late_to_hand_back
from pallas_kernels.bridge.transformers.common import Layer
from pallas_kernels.records import Span, Table, TokenTable

_SLAB = 2048
"""Tokens at a time. Absorbed queries, and tables for each token, would otherwise be larger than the cache."""


def _cached(layer: Layer, cache: Any) -> Any:
    """The layer's part of a cache, once that holds something."""
    index = layer.module.layer_idx
    return cache.layers[index] if cache is not None and cache.get_seq_length(index) else None


def _grows(cache: Any) -> bool:
    return cache is None or not (cache.is_compileable or cache.offloading)


def _check(layer: Layer, hidden_states: Tensor, cache: Any) -> None:
    layer.check(hidden_states)
    require(not torch.is_grad_enabled(), "gradients to be off")
    require(hidden_states.dtype == torch.bfloat16 and not torch.is_autocast_enabled(), "bfloat16, without autocast")
    require(layer.module.config._attn_implementation == "sdpa", "sdpa as the model's attention: we return no weights")
    require(_grows(cache), "a cache that is neither static nor offloaded")


def _kind(layer: Layer, hidden_states: Tensor, cache: Any) -> Hashable:
    return layer.kind(hidden_states), torch.is_grad_enabled(), layer.module.config._attn_implementation, _grows(cache)


def _kept(mask: Tensor) -> Tensor:
    return mask if mask.dtype == torch.bool else mask == 0


# The latent cache.


def _is_expanded(layer: Layer, cache: Any) -> bool:
    return (cached := _cached(layer, cache)) is not None and cached.values.shape[1::2] != (1, ROPE)


def expand_cache(layer: Layer, *_: Any, past_key_values: Any = None, **__: Any) -> None:
    """Before the model's own code goes on from our cache, if that keeps every head's keys and values."""
    if (cached := _cached(layer, past_key_values)) is not None and cached.keys.shape[1::2] == (1, LATENT):
        cached.keys, cached.values = layer.module.expand_kv(cached.keys, cached.values)


def _slots(picks: Tensor, mask: Tensor, pool: int) -> Tensor:
    """In a pool that has the requests one after another. One request's decode step is bound by the number of calls."""
    if (batch := len(picks)) == 1:
        return picks.where(_kept(mask.gather(2, picks)), -1)
    starts = torch.arange(0, pool, pool // batch, device=picks.device).view(-1, 1, 1)
    return (starts + picks).where(_kept(mask.expand(batch, -1, -1).gather(2, picks)), -1)


def _attend_absorbed(layer: Layer, q: Tensor, q_rope: Tensor, latents: Tensor, slots: Tensor) -> Tensor:
    """The matrices that would expand every key and value are applied to the queries and the results instead."""
    attention = layer.module
    by_head = attention.kv_b_proj.weight.view(attention.num_heads, -1, LATENT)
    to_keys, to_values = by_head.split([attention.qk_nope_head_dim, attention.v_head_dim], 1)
    absorbed = q.new_empty(attention.num_heads, len(q), LATENT + ROPE)
    latent_part, rope_part = absorbed.split_with_sizes([LATENT, ROPE], 2)
    torch.bmm(q.transpose(0, 1), to_keys, out=latent_part)
    rope_part.copy_(q_rope.transpose(0, 1))
    out = api.sparse_attention(absorbed.transpose(0, 1), latents, slots, scale=attention.scaling, **layer.options)
    return attention.o_proj(torch.bmm(out.transpose(0, 1), to_values.mT).transpose(0, 1).flatten(1))


def forward_latent(
    layer: Layer,
    hidden_states: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    attention_mask: Tensor,
    past_key_values: Any = None,
    position_ids: Tensor | None = None,
    prev_topk_indices: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor | None, ...]:
    """The cache gets the latents as its keys and their RoPE as its values, as from Transformers 5.18 on."""
    x, (batch, tokens, _width) = layer.module, hidden_states.shape
    _check(layer, hidden_states, past_key_values)
    require((x.kv_lora_rank, x.qk_rope_head_dim) == (LATENT, ROPE), f"latents of {LATENT}, and {ROPE} of RoPE")
    is_plain = type(x.kv_b_proj) is torch.nn.Linear and x.kv_b_proj.weight.device == hidden_states.device
    require(is_plain, "a kv_b_proj that is not quantised, adapted or offloaded")
    require(not _is_expanded(layer, past_key_values), "a cache of latents")
    require(attention_mask.shape[1] == 1, "one mask for all heads")

    q_resid = x.q_a_layernorm(x.q_a_proj(hidden_states))
    q, q_rope = x.q_b_proj(q_resid).view(batch, tokens, x.num_heads, -1).split([x.qk_nope_head_dim, ROPE], -1)
    latents, ropes = x.kv_a_proj_with_mqa(hidden_states)[:, None].split([LATENT, ROPE], -1)
    q_rope, ropes = layer.helper("apply_rotary_pos_emb_interleave")(q_rope.transpose(1, 2), ropes, *position_embeddings)
    kept = x.kv_a_layernorm(latents), ropes
    if past_key_values is not None:
        kept = past_key_values.update(*kept, x.layer_idx)
    with too_late_to_hand_back("the patched attention"):
        mask, picks = attention_mask[:, 0], prev_topk_indices
        if x.indexer is not None:
            picks = x.indexer(hidden_states, q_resid, position_embeddings, mask, position_ids, past_key_values)
        assert picks is not None, "a layer without an indexer needs an earlier one's picks"
        cache = torch.cat(kept, -1).view(-1, LATENT + ROPE)
        rows = [y.flatten(0, 1) for y in (q, q_rope.transpose(1, 2), _slots(picks, mask, len(cache)))]
        parts = zip(*(y.split(_SLAB) for y in rows), strict=True) if batch * tokens > _SLAB else [rows]
        slabs = [_attend_absorbed(layer, a, b, cache, c) for a, b, c in parts]
    out = (torch.cat(slabs) if len(slabs) > 1 else slabs[0]).view(batch, tokens, -1)
    return (out, None, picks) if hasattr(x, "skip_topk") else (out, None)


def latent_kind(
    layer: Layer, hidden_states: Tensor, position_embeddings: Any, attention_mask: Tensor, past_key_values: Any = None,
    *_: Any, **__: Any,
) -> Hashable:  # fmt: skip
    return _kind(layer, hidden_states, past_key_values), _is_expanded(layer, past_key_values), attention_mask.shape[1]


# Blocks.


def _as_pool(x: Tensor) -> Tensor:
    """`[batch, heads, length, 128]` as `[slots, heads, 128]`, with a request at every `heads * length` slots."""
    batch, heads, length, dim = x.shape
    return x.contiguous().as_strided((((batch - 1) * heads + 1) * length, heads, dim), (dim, length * dim, 1))


def _attend_blocks(
    layer: Layer, q: Tensor, k: Tensor, v: Tensor, ids: Tensor, positions: Tensor, mask: Tensor | None
) -> Tensor:
    """Under a mask each token has its own line of the table, with -1 for what it must not see."""
    batch, heads, length, _ = k.shape
    table: Table[Tensor]
    starts = torch.arange(0, batch * heads * length, heads * length, dtype=torch.int32, device=q.device)[:, None]
    if mask is None:
        table, lengths = Span(starts.expand(positions.shape).flatten(), length), (positions + 1).flatten()
    else:
        slots = starts[..., None] + torch.arange(length, dtype=torch.int32, device=q.device)
        table = TokenTable(slots.where(_kept(mask[:, 0, :, :length]), -1).flatten(0, 1))
        lengths = starts.new_full([positions.numel()], length)
    options = dict(scale=layer.module.scaling, block_size=layer.module.indexer.block_size, **layer.options)
    given = q.flatten(0, 1), _as_pool(k), _as_pool(v), table, lengths, ids.transpose(0, 1).flatten(1, 2)
    return api.block_attention(*given, **options).view(*positions.shape, -1)


def forward_blocks(
    layer: Layer,
    hidden_states: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    attention_mask: Tensor | None,
    past_key_values: Any = None,
    position_ids: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    x, (batch, tokens, _width) = layer.module, hidden_states.shape
    _check(layer, hidden_states, past_key_values)
    require(x.head_dim == blocks.DIM, f"heads of {blocks.DIM}")
    require(x.indexer.num_heads == x.config.num_key_value_heads, "an index head for each KV head")
    require(
        _fits(layer, hidden_states, attention_mask, past_key_values), "one mask for all heads, and 2^21 keys at most"
    )

    q, k, v = (y(hidden_states).view(batch, tokens, -1, blocks.DIM) for y in (x.q_proj, x.k_proj, x.v_proj))
    q, k = layer.helper("apply_rotary_pos_emb")(x.q_norm(q), x.k_norm(k), *position_embeddings, unsqueeze_dim=2)
    k, v = k.transpose(1, 2), v.transpose(1, 2)
    if past_key_values is not None:
        k, v = past_key_values.update(k, v, x.layer_idx)
    if position_ids is None:
        position_ids = torch.arange(k.shape[2] - tokens, k.shape[2], device=q.device)
    positions, outputs = position_ids.expand(batch, tokens), []
    with too_late_to_hand_back("the patched attention"):
        ids = x.indexer(hidden_states, position_embeddings, past_key_values, positions)
        for first in range(0, tokens, step := tokens if attention_mask is None else max(_SLAB // batch, 1)):
            part = slice(first, first + step)
            mask = None if attention_mask is None else attention_mask[:, :, part]
            outputs.append(_attend_blocks(layer, q[:, part], k, v, ids[:, :, part], positions[:, part], mask))
    return x.o_proj(torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0]), None


def _fits(layer: Layer, hidden_states: Tensor, mask: Tensor | None, cache: Any) -> bool:
    keys = hidden_states.shape[1] + (0 if cache is None else cache.get_seq_length(layer.module.layer_idx))
    return bool(keys <= checks.MAX_WIDTH and (mask is None or mask.shape[1:3] == (1, hidden_states.shape[1])))


def blocks_kind(
    layer: Layer, hidden_states: Tensor, position_embeddings: Any, attention_mask: Any, past_key_values: Any = None,
    *_: Any, **__: Any,
) -> Hashable:  # fmt: skip
    return _kind(layer, hidden_states, past_key_values), _fits(layer, hidden_states, attention_mask, past_key_values)
