"""SGLang's MiniMax block selectors for decode, verify and prefill, and the call of its context-parallel class."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from pallas_kernels.blocks.shard import DIM
from pallas_kernels.bridge import api
from pallas_kernels.bridge.hooks import KERNELS, require
from pallas_kernels.bridge.sglang.common import Server, gatherer
from pallas_kernels.bridge.sizes import rows_each
from pallas_kernels.records import PagedTokenTable, TokenTable
from pallas_kernels.topk import coarse

_MODEL_HEADS = 4
_rows_of_batches = WeakTensorKeyDictionary()
"""By `cu_seqlens`, which SGLang makes once for a batch and gives to every layer."""


def scale_of(sm_scale: float | None, *others: float | None) -> float:
    return math.prod([DIM**-0.5 if sm_scale is None else sm_scale, *(x for x in others if x is not None)])


def _select(
    q: Tensor, k_cache: Any, tokens: Tensor, requests: Tensor, lengths: Tensor, page_size: int, **options: Any
) -> Tensor:
    require(isinstance(k_cache, Tensor), "an index cache of 8 or 16 bits")
    table = PagedTokenTable(tokens, requests, page_size=page_size)
    return api.select_blocks(q, k_cache, table, lengths, **options, **KERNELS)


def rows_of(count: int, cu_seqlens: Tensor, prefix_lens: Tensor, slot_ids: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's line of the table, and how many keys it sees."""
    if cu_seqlens not in _rows_of_batches:
        ends = torch.arange(1, count + 1, dtype=torch.int32, device=cu_seqlens.device)
        request = torch.searchsorted(cu_seqlens[1:-1], ends)
        _rows_of_batches[cu_seqlens] = slot_ids[request].long(), (ends + (prefix_lens - cu_seqlens[:-1])[request]).int()
    return _rows_of_batches[cu_seqlens]


def verify_num_draft(self: Any, forward_batch: Any) -> int | None:
    """For the back end. On CUDA it answers None, and so selects for each draft apart, without `verify_topk_idx`."""
    return self.speculative_num_draft_tokens if forward_batch.forward_mode.is_target_verify() else None


def warm_up(server: Server) -> None:
    """Prefill, which runs outside the graphs."""
    if (backend := server.backend("MiniMaxBF16SparseAttnBackend")) is None:
        return
    layer = next(
        x for x in server.modules if hasattr(x, "num_idx_heads") and x.attn.layer_id in backend.disable_value_layer_ids
    )
    keys, size = backend.kv_pool.get_index_k_buffer(layer.attn.layer_id), backend.block_size_k
    dtype = keys.dtype if backend.fp8_attn_gemm else torch.bfloat16
    for rows in coarse.COARSE_ROWS:
        for blocks in coarse.widths_up_to(-(-backend.max_kv_len // size)):
            request, cu_seqlens = server.blank(1), server.blank(2)
            flash_prefill_with_topk_index(
                server.blank(rows, layer.num_idx_heads, DIM, dtype=dtype), keys, None, None, server.req_to_token,
                request, cu_seqlens, request, request, rows, blocks * size, 1, size, backend.topk_blocks,
                score_type=backend.score_type, disable_index_value=True, page_size=backend.page_size,
            )  # fmt: skip


# fmt: off


def flash_decode_with_topk_idx(
    q: Tensor, sink: Tensor | None, k_cache: Tensor, v_cache: Tensor | None, req_to_token: Tensor, seq_lens: Tensor,
    max_seqlen: int, slot_ids: Tensor, block_size: int, topk: int, init_blocks: int, local_blocks: int,
    sm_scale: float | None = None, score_type: str = "max", disable_index_value: bool = False,
    use_dense_main_attn: bool = False, page_size: int = 1, q_scale: float | None = None, k_scale: float | None = None,
    v_scale: float | None = None,
) -> tuple[None, Tensor, None]:
    require(disable_index_value and not use_dense_main_attn, "block ids as the only result")
    # The whole table gives every call the kernels that the graphs have. The time follows the lengths.
    return None, _select(
        q, k_cache, req_to_token, slot_ids, seq_lens, page_size, k=topk, block_size=block_size, init_blocks=init_blocks,
        local_blocks=local_blocks, score=score_type, scale=scale_of(sm_scale, q_scale, k_scale),
    ), None


def verify_topk_idx(
    *, q: Tensor, k_cache: Tensor, req_to_token: Tensor, seq_lens: Tensor, max_seqlen: int, slot_ids: Tensor,
    num_draft: int, block_size: int, topk: int, init_blocks: int, local_blocks: int, sm_scale: float | None,
    q_scale: float | None, k_scale: float | None, topk_idx_out: Tensor | None = None, page_size: int = 1,
) -> Tensor:
    return _select(
        q, k_cache, req_to_token, slot_ids, seq_lens, page_size, k=topk, block_size=block_size, init_blocks=init_blocks,
        local_blocks=local_blocks, scale=scale_of(sm_scale, q_scale, k_scale), rows_per_request=num_draft,
        out=topk_idx_out,
    )


def flash_prefill_with_topk_index(
    q: Tensor, k_cache: Tensor, v_cache: Tensor | None, sink: Tensor | None, req_to_token: Tensor, slot_ids: Tensor,
    cu_seqlens: Tensor, seq_lens: Tensor, prefix_lens: Tensor, max_seqlen_q: int, max_seqlen_k: int, block_size_q: int,
    block_size_k: int, topk: int, init_blocks: int = 1, local_blocks: int = 2, sm_scale: float | None = None,
    score_type: str = "max", disable_index_value: bool = False, cu_seqblocks_q: Tensor | None = None,
    max_seqblock_q: int | None = None, all_seqblock_q: int | None = None, q_scale: float | None = None,
    k_scale: float | None = None, v_scale: float | None = None, page_size: int = 1,
) -> tuple[None, Tensor]:
    require(disable_index_value, "block ids as the only result")
    require(block_size_q == 1, "a selection for each token")
    width = -(-max_seqlen_k // block_size_k) * block_size_k
    return None, _select(
        q, k_cache, req_to_token[:, :width], *rows_of(len(q), cu_seqlens, prefix_lens, slot_ids), page_size, k=topk,
        block_size=block_size_k, init_blocks=init_blocks, local_blocks=local_blocks, score=score_type,
        scale=scale_of(sm_scale, q_scale, k_scale), row_starts=cu_seqlens,
    )


def indexer_cp_call(
    self: Any, q: Tensor, k_cache: Tensor, req_to_token: Tensor, slot_ids: Tensor, seq_lens: Tensor, max_seqlen: int,
    init_blocks: int, local_blocks: int, sm_scale: float | None = None, q_scale: float | None = None,
    k_scale: float | None = None, packed_queries: int = 1,
) -> Tensor:
    """`MiniMaxIndexerCP.__call__`. It splits only batches that gain by it."""
    require(isinstance(k_cache, Tensor), "an index cache of 8 or 16 bits")
    return api.select_blocks(
        q, k_cache, TokenTable(req_to_token[:, :max_seqlen], slot_ids), seq_lens, init_blocks=init_blocks,
        local_blocks=local_blocks, scale=scale_of(sm_scale, q_scale, k_scale),
        rows_per_request=rows_each(len(q), packed_queries), replicas=max(self.world // _MODEL_HEADS, 1),
        **gatherer(self), **KERNELS,
    )
