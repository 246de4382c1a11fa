"""SGLang's attention over a selection: FlashMLA's two kernels for DeepSeek-V3.2 and GLM-5, and MiniMax-M3's two."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from pallas_kernels.attention.latent import LATENT, SCALED_BYTES
from pallas_kernels.bridge import api
from pallas_kernels.bridge.hooks import KERNELS, require
from pallas_kernels.bridge.sglang import minimax
from pallas_kernels.bridge.sglang.common import Server
from pallas_kernels.bridge.sizes import doublings
from pallas_kernels.records import TokenTable

MOST_HEADS = 32
"""With more, FlashMLA is the faster for many rows."""
_WARMED_ROWS = 512
"""More rows need no other kernel."""


def _latent(q: Tensor, cache: Tensor, slots: Tensor, v_head_dim: int, scale: float, sink: Tensor | None) -> Tensor:
    require(q.shape[1] <= MOST_HEADS, f"at most {MOST_HEADS} heads, to be the faster")
    require(v_head_dim == LATENT and len(slots) == len(q), f"values of {LATENT}, and slots for every row")
    return api.sparse_attention(q, cache.flatten(0, -2), slots, scale=scale, sink=sink, **KERNELS)


def _blocks(
    q: Tensor, sink: Any, k: Any, v: Any, table: TokenTable[Tensor], lengths: Tensor, blocks: Tensor, size: int,
    scales: tuple[float | None, ...], v_scale: float | None,
) -> Tensor:  # fmt: skip
    require(sink is None and isinstance(k, Tensor), "no sink, and a cache of 8 or 16 bits")
    options: dict[str, Any] = dict(scale=minimax.scale_of(*scales), value_scale=v_scale or 1.0, block_size=size)
    return api.block_attention(q, k, v, table, lengths, blocks, **options, **KERNELS)


def _warm_up_latent(server: Server, backend: Any) -> None:
    layer = next(x for x in server.modules if type(x).__name__ == "RadixAttention" and x.v_head_dim == LATENT)
    if layer.tp_q_head_num > MOST_HEADS:
        return
    caches = [server.blank(1, layer.head_dim, dtype=torch.bfloat16)]  # An FP8 cache is widened for a long prefill.
    caches += [backend.token_to_kv_pool.get_key_buffer(layer.layer_id)] * backend.dsa_kv_cache_store_fp8
    for cache in (x for x in caches if x.itemsize > 1 or x.shape[-1] == SCALED_BYTES):
        for rows in doublings(_WARMED_ROWS):
            q = server.blank(rows, layer.tp_q_head_num, layer.head_dim, dtype=torch.bfloat16)
            _latent(q, cache, server.blank(rows, backend.dsa_index_topk), LATENT, layer.scaling, None)


def _warm_up_blocks(server: Server, backend: Any) -> None:
    """Layers with other scales have other kernels."""
    layers = [x.attn for x in server.modules if hasattr(x, "num_idx_heads")]
    for (*scales, v_scale), layer in {(x.q_scale_float, x.k_scale_float, x.v_scale_float): x for x in layers}.items():
        k, v = backend.kv_pool.get_kv_buffer(layer.layer_id)
        for rows in doublings(_WARMED_ROWS):
            q = server.blank(rows, layer.tp_q_head_num, layer.head_dim, dtype=torch.bfloat16)
            table = TokenTable(server.req_to_token, server.blank(rows, dtype=torch.int64))
            chosen = server.blank(layer.tp_k_head_num, rows, backend.topk_blocks)
            _blocks(q, None, k, v, table, server.blank(rows), chosen, backend.block_size_k, (None, *scales), v_scale)


def warm_up(server: Server) -> None:
    """Prefill, which runs outside the graphs."""
    if backend := server.backend("DeepseekSparseAttnBackend"):
        _warm_up_latent(server, backend)
    if (backend := server.backend("MiniMaxBF16SparseAttnBackend")) and not backend.fp8_attn_gemm:
        _warm_up_blocks(server, backend)


def heads_kind(self: Any, *, q_all: Tensor, kv_cache: Tensor, page_table_1: Tensor, **rest: Any) -> Hashable:
    """SGLang passes every argument by keyword."""
    return id(self), q_all.shape[1:], kv_cache.dtype, len(page_table_1) == len(q_all), rest.get("dcp_partial")


# fmt: off


def _forward_flashmla_sparse(
    self: Any, q_all: Tensor, kv_cache: Tensor, v_head_dim: int, page_table_1: Tensor, sm_scale: float,
    topk_length: Tensor | None = None, attn_sink: Tensor | None = None, allow_small_heads: bool = False,
) -> Tensor:
    """The slots past `topk_length` are -1."""
    return _latent(q_all, kv_cache, page_table_1, v_head_dim, sm_scale, attn_sink)


def _forward_flashmla_kv(
    self: Any, q_all: Tensor, kv_cache: Tensor, v_head_dim: int, sm_scale: float, layer: Any, metadata: Any,
    page_table_1: Tensor, forward_batch: Any, dcp_partial: bool = False,
) -> Tensor:
    """The heads of `q_all` may be padded already."""
    require(self.dsa_kv_cache_store_fp8 and not dcp_partial, "an FP8 cache, and no context parallelism")
    q = q_all.view(len(q_all), -1, layer.head_dim)[:, : layer.tp_q_head_num]
    return _latent(q, kv_cache, page_table_1, v_head_dim, sm_scale, None)[:, None]


def flash_decode_with_gqa_share_sparse(
    q: Tensor, sink: Tensor | None, k_cache: Any, v_cache: Any, req_to_token: Tensor, seq_lens: Tensor,
    slot_ids: Tensor, block_size: int, topk_idx: Tensor, sm_scale: float | None = None, page_size: int = 0,
    q_scale: float | None = None, k_scale: float | None = None, v_scale: float | None = None,
    hisparse_slots: Tensor | None = None, out_quant: str = "",
) -> Tensor:
    require(hisparse_slots is None, "a cache that is all on the device")
    table, scales = TokenTable(req_to_token, slot_ids), (sm_scale, q_scale, k_scale)
    return _blocks(q, sink, k_cache, v_cache, table, seq_lens, topk_idx, block_size, scales, v_scale)


def flash_prefill_with_gqa_share_sparse(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, sink: Tensor | None, req_to_token: Tensor, slot_ids: Tensor,
    topk_idx: Tensor, block_size_q: int, block_size_k: int, cu_seqlens: Tensor, seq_lens: Tensor, prefix_lens: Tensor,
    max_seqlen_q: int, sm_scale: float | None = None, cu_seqblocks_q: Tensor | None = None,
    max_seqblock_q: int | None = None, q_scale: float | None = None, k_scale: float | None = None,
    v_scale: float | None = None, loc_mapping: Tensor | None = None,
) -> Tensor:
    require(block_size_q == 1 and loc_mapping is None, "a selection for each token, and a cache all on the device")
    requests, lengths = minimax.rows_of(len(q), cu_seqlens, prefix_lens, slot_ids)
    table, scales = TokenTable(req_to_token, requests), (sm_scale, q_scale, k_scale)
    return _blocks(q, sink, k_cache, v_cache, table, lengths, topk_idx, block_size_k, scales, v_scale)
