"""MiniMax-M3's indexer. The model's own holds a float32 score for every query, head and key; ours, for every block."""

import math
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from pallas_kernels import checks
from pallas_kernels.blocks import config, shard
from pallas_kernels.bridge import api
from pallas_kernels.bridge.hooks import require, too_late_to_hand_back
from pallas_kernels.bridge.transformers.common import Layer
from pallas_kernels.records import TokenTable

_UNSCALED = math.log(2)
"""Our scores are in base 2, so this leaves them the plain products that the model ranks."""


def _fits(layer: Layer, hidden_states: Tensor, cache: Any) -> bool:
    """Whether our limits hold. Once the new keys are in the cache, it is too late to hand the call back."""
    indexer = layer.module
    cached = None if cache is None else cache.layers[indexer.layer_idx].idx_keys
    keys = hidden_states.shape[1] + (0 if cached is None else cached.shape[2])
    heads_fit = indexer.num_heads <= config.MAX_QUERIES and indexer.head_dim == shard.DIM
    blocks_fit = indexer.block_size <= shard.MAX_BLOCK_SIZE and indexer.topk_blocks <= checks.MAX_K
    return heads_fit and blocks_fit and keys <= min(checks.MAX_WIDTH, shard.MAX_BLOCKS * indexer.block_size)


@torch.no_grad()
def forward(
    layer: Layer,
    hidden_states: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    past_key_values: Any,
    position_ids: Tensor,
) -> Tensor:
    """Like the model's own, it counts blocks from the first cached token, padding or not."""
    layer.check(hidden_states)
    is_narrow = hidden_states.dtype in (torch.bfloat16, torch.float16) and not torch.is_autocast_enabled()
    require(is_narrow, "a model in bfloat16 or float16, without autocast")
    require(_fits(layer, hidden_states, past_key_values), "index heads of 128, and at most 16,384 blocks")
    indexer, (batch, tokens, _), device = layer.module, hidden_states.shape, hidden_states.device
    q = indexer.q_norm(indexer.q_proj(hidden_states).view(batch, tokens, -1, shard.DIM))
    keys = indexer.k_norm(indexer.k_proj(hidden_states).view(batch, tokens, 1, shard.DIM))
    angles = (x[..., : shard.DIM] for x in position_embeddings)
    q, keys = layer.helper("apply_rotary_pos_emb")(q, keys, *angles, unsqueeze_dim=2)
    keys = keys.transpose(1, 2)
    if past_key_values is not None:
        keys = past_key_values.layers[indexer.layer_idx].update_index(keys)
    length, row_starts = keys.shape[2], None
    table = TokenTable(torch.arange(batch * length, dtype=torch.int32, device=device).view(batch, length))
    if tokens > 1:
        table = TokenTable(table.slots, torch.arange(batch * tokens, device=device) // tokens)
        row_starts = torch.arange(0, batch * tokens + 1, tokens, device=device)
    with too_late_to_hand_back("the patched indexer"):
        ids = api.select_blocks(
            q.flatten(0, 1),
            keys.reshape(-1, shard.DIM),
            table,
            (position_ids + 1).flatten(),
            k=indexer.topk_blocks,
            block_size=indexer.block_size,
            local_blocks=indexer.local_blocks,
            scale=_UNSCALED,
            row_starts=row_starts,
            **layer.options,
        )
    ids = ids.unflatten(1, (batch, tokens)).transpose(0, 1)[..., : -(-length // indexer.block_size)]
    return ids.to(torch.int64, memory_format=torch.contiguous_format)


def kind(
    layer: Layer, hidden_states: Tensor, position_embeddings: Any, past_key_values: Any, position_ids: Any
) -> Hashable:
    return layer.kind(hidden_states), _fits(layer, hidden_states, past_key_values)
