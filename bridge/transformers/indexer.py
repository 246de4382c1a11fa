"""The indexers of DeepSeek-V3.2, GLM-5 and DeepSeek-V4, over their own BF16 keys.

The models' own code holds a float32 score for every query, head and key, and ours one for every query and key. Their
masks may be anything, so those are applied as they are, between our scores and our top-k.
"""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from pallas_kernels import checks
from pallas_kernels.bridge import api, dispatch
from pallas_kernels.bridge.hooks import require, too_late_to_hand_back
from pallas_kernels.bridge.transformers import top_k
from pallas_kernels.bridge.transformers.common import Layer
from pallas_kernels.records import Keys, Span
from pallas_kernels.scoring.op import MAX_HEADS
from pallas_kernels.scoring.vectors import HEAD_DIM

LEAST_DECODE_KEYS = 2**16
"""Over the batch. Our calls cost the host 50 to 120 us more than the model's own, which pays once it awaits the GPU."""
_ROPES = {"DeepseekV32Indexer": "apply_rotary_pos_emb", "GlmMoeDsaIndexer": "apply_rotary_pos_emb_interleave"}


def _check(layer: Layer, hidden_states: Tensor, heads: int, head_dim: int, keys: int) -> None:
    layer.check(hidden_states)
    is_bf16 = hidden_states.dtype == torch.bfloat16 and not torch.is_autocast_enabled()
    require(is_bf16, "a model in bfloat16, without autocast")
    require(heads <= MAX_HEADS and head_dim == HEAD_DIM, f"at most {MAX_HEADS} index heads of {HEAD_DIM}")
    require(_are_scorable(keys), f"from 1 to {checks.MAX_WIDTH} keys")
    require(_repays(hidden_states, keys), f"{LEAST_DECODE_KEYS} keys in a decode step: with fewer the host bounds it")


def _are_scorable(keys: int) -> bool:
    return 0 < keys <= checks.MAX_WIDTH


def _repays(hidden_states: Tensor, keys: int) -> bool:
    batch, tokens = hidden_states.shape[:2]
    is_capturing = hidden_states.is_cuda and torch.cuda.is_current_stream_capturing()
    return tokens > 1 or batch * keys >= LEAST_DECODE_KEYS or is_capturing


def _kind(layer: Layer, hidden_states: Tensor, keys: int) -> Hashable:
    return layer.kind(hidden_states), _are_scorable(keys), _repays(hidden_states, keys)


def _scores(layer: Layer, q: Tensor, weights: Tensor, keys: Tensor) -> Tensor:
    """`[batch, tokens, keys]`, from `q` `[batch, tokens, heads, 128]` and `keys` `[batch, keys, 128]`."""
    (batch, tokens), length = q.shape[:2], keys.shape[1]
    starts = torch.arange(0, batch * length, length, device=q.device)[:, None].expand(-1, tokens).flatten()
    given = q.flatten(0, 1), weights.flatten(0, 1), Keys(keys.reshape(-1, HEAD_DIM)), Span(starts, length)
    with dispatch.coarsely():
        scores = api.index_scores(
            *given, torch.full_like(starts, length), fill=False, rows_per_request=tokens, **layer.options
        )
    return scores.view(batch, tokens, length)


@torch.no_grad()
def forward(
    layer: Layer,
    hidden_states: Tensor,
    q_resid: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    attention_mask: Tensor,
    position_ids: Tensor,
    past_key_values: Any = None,
) -> Tensor:
    indexer = layer.module
    _check(layer, hidden_states, indexer.n_heads, indexer.head_dim, attention_mask.shape[-1])
    require(indexer.index_topk <= checks.MAX_K, f"an index_topk of at most {checks.MAX_K}")
    q = indexer.wq_b(q_resid).unflatten(-1, (-1, HEAD_DIM))
    keys = indexer.k_norm(indexer.wk(hidden_states))
    turned = q[..., : indexer.qk_rope_head_dim], keys[:, :, None, : indexer.qk_rope_head_dim]
    rope = layer.helper(_ROPES[type(indexer).__name__])
    for part, new in zip(turned, rope(*turned, *position_embeddings, unsqueeze_dim=2), strict=True):
        part.copy_(new)
    weights = indexer.weights_proj(hidden_states.to(indexer.weights_proj.weight.dtype)).float()
    weights *= indexer.n_heads**-0.5 * indexer.softmax_scale
    if past_key_values is not None:
        keys = past_key_values.update_indexer(keys, indexer.layer_idx)
    with too_late_to_hand_back("the patched indexer"):
        scores = _scores(layer, q, weights, keys)
        is_boolean = attention_mask.dtype == torch.bool
        scores = scores.where(attention_mask, -torch.inf) if is_boolean else scores + attention_mask
        return top_k.best(scores, min(indexer.index_topk, keys.shape[1]), layer.options)


def kind(
    layer: Layer,
    hidden_states: Tensor,
    q_resid: Any,
    position_embeddings: Any,
    attention_mask: Tensor,
    *_: Any,
    **__: Any,
) -> Hashable:
    return _kind(layer, hidden_states, attention_mask.shape[-1])


def score_compressed(layer: Layer, q: Tensor, compressed_kv: Tensor, hidden_states: Tensor) -> Tensor:
    """DeepSeek-V4's scorer. The scores take over the mark that `top_k` may have put on the weights."""
    scorer = layer.module
    _check(layer, hidden_states, q.shape[2], q.shape[3], compressed_kv.shape[1])
    marked = scorer.weights_proj(hidden_states)
    with torch.no_grad():
        weights = marked.as_subclass(Tensor).float() * (scorer.weights_scaling * scorer.softmax_scale)
        return _scores(layer, q, weights, compressed_kv).as_subclass(type(marked))


def compressed_kind(layer: Layer, q: Tensor, compressed_kv: Tensor, hidden_states: Tensor) -> Hashable:
    return _kind(layer, hidden_states, compressed_kv.shape[1])
