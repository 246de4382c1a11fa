"""SGLang's MiniMax block selector, and the call of its context-parallel class."""

import math
from typing import Any

from torch import Tensor

from pallas_kernels.bridge import api
from pallas_kernels.bridge.sglang.common import KERNELS, gatherer, require, rows_each
from pallas_kernels.records import TokenTable

_MODEL_HEADS = 4


def _scale(sm_scale: float | None, *others: float | None) -> float:
    return math.prod([128**-0.5 if sm_scale is None else sm_scale, *(x for x in others if x is not None)])


# fmt: off


def flash_decode_with_topk_idx(
    q: Tensor, sink: Tensor | None, k_cache: Tensor, v_cache: Tensor | None, req_to_token: Tensor, seq_lens: Tensor,
    max_seqlen: int, slot_ids: Tensor, block_size: int, topk: int, init_blocks: int, local_blocks: int,
    sm_scale: float | None = None, score_type: str = "max", disable_index_value: bool = False,
    use_dense_main_attn: bool = False, page_size: int = 1, q_scale: float | None = None, k_scale: float | None = None,
    v_scale: float | None = None,
) -> tuple[None, Tensor, None]:
    require(disable_index_value and not use_dense_main_attn, "block ids as the only result")
    require(isinstance(k_cache, Tensor), "an index cache of 8 or 16 bits")
    options: dict[str, Any] = dict(score=score_type, scale=_scale(sm_scale, q_scale, k_scale), **KERNELS)
    return None, api.select_blocks(
        q, k_cache, TokenTable(req_to_token[:, :max_seqlen], slot_ids), seq_lens, k=topk, block_size=block_size,
        init_blocks=init_blocks, local_blocks=local_blocks, **options,
    ), None


def indexer_cp_call(
    self: Any, q: Tensor, k_cache: Tensor, req_to_token: Tensor, slot_ids: Tensor, seq_lens: Tensor, max_seqlen: int,
    init_blocks: int, local_blocks: int, sm_scale: float | None = None, q_scale: float | None = None,
    k_scale: float | None = None, packed_queries: int = 1,
) -> Tensor:
    """`MiniMaxIndexerCP.__call__`. It splits only batches that gain by it."""
    require(isinstance(k_cache, Tensor), "an index cache of 8 or 16 bits")
    return api.select_blocks(
        q, k_cache, TokenTable(req_to_token[:, :max_seqlen], slot_ids), seq_lens, init_blocks=init_blocks,
        local_blocks=local_blocks, scale=_scale(sm_scale, q_scale, k_scale),
        rows_per_request=rows_each(len(q), packed_queries), replicas=max(self.world // _MODEL_HEADS, 1),
        **gatherer(self), **KERNELS,
    )
