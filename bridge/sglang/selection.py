"""SGLang's paged FP4 scorer and its top-k functions. Ours always break ties by index, and list winners in order."""

import torch
from torch import Tensor

from pallas_kernels import checks
from pallas_kernels.bridge import api, dispatch
from pallas_kernels.bridge.hooks import KERNELS, require
from pallas_kernels.bridge.sglang.common import Server
from pallas_kernels.bridge.sizes import rows_each
from pallas_kernels.records import PageTable, Selection, TokenTable
from pallas_kernels.topk import coarse

_ROW_ALIGNMENT = 256
"""In scores; enough for each of SGLang's selectors."""


def warm_up(server: Server) -> None:
    """Every coarse kernel that the model's indexer can need."""
    sparse, v4 = server.backend("DeepseekSparseAttnBackend"), server.backend("DeepseekV4AttnBackend")
    if not (sparse or (v4 and v4.has_c4)):
        return
    k, page, context = server.config.index_topk, 64, server.req_to_token.shape[1] // (4 if v4 else 1)
    is_ragged = sparse and (sparse.dsa_kv_cache_store_fp8 or sparse.dsa_prefill_impl == "flashmla_sparse_q8")
    for rows in coarse.COARSE_ROWS:
        each, (out, raw) = server.blank(rows), server.req_to_token.new_empty(2, rows, k)
        for width in coarse.widths_up_to(min(-(-context // page) * page, checks.MAX_WIDTH)):
            scores, pages = server.blank(rows, width, dtype=torch.float32), server.blank(rows, width // page)
            for also in (None, raw) if v4 else (None,):
                topk_transform_paged_v2(scores, each, pages, out, page, each, also)
            if sparse and not is_ragged:
                topk_transform_packed_v2(scores, each, pages, out, page, row_starts=each, row_to_batch=each)
        for width in coarse.widths_up_to(min(server.most_tokens, checks.MAX_WIDTH) // 4 * 4) if is_ragged else ():
            scores = server.blank(rows, width, dtype=torch.float32)
            topk_transform_ragged_v2(scores, each, out_offsets=each, out_indices=out, row_starts=each)


# fmt: off


def fp4_index_logits_paged(
    q: Tensor, weights: Tensor, req: Tensor, req_table: Tensor, lens: Tensor, table: Tensor, page_size: int,
    max_len: int, ratio: int, candidate_mask: Tensor | None = None, *, rows_per_request: int = 1,
) -> Tensor:
    require(candidate_mask is None, "block ids, not a candidate_mask")
    require(table.shape[-1] == 68 * page_size, "pages of 68 * page_size bytes")
    out = q.new_empty(len(q), -(-max_len // _ROW_ALIGNMENT) * _ROW_ALIGNMENT, dtype=torch.float32)[:, :max_len]
    return api.fp4_scores(
        q, weights, table, TokenTable(req_table[:, : max_len * ratio], req, ratio), lens, fill=False,
        rows_per_request=rows_each(len(q), rows_per_request), out=out, **KERNELS,
    )


def topk_transform_paged_v2(
    scores: Tensor, seq_lens: Tensor, page_tables: Tensor | None, out_page_indices: Tensor, page_size: int,
    metadata: Tensor, out_raw_indices: Tensor | None = None, *, deterministic: bool = False,
    trigger_at_entry: bool = False,
) -> None:
    k = out_page_indices.shape[1]
    if page_tables is None:
        require(out_raw_indices is None, "page_tables with out_raw_indices")
        api.top_k(scores, k, seq_lens, out=out_page_indices, **KERNELS)
    else:
        out = Selection(out_raw_indices, out_page_indices)
        api.top_k(scores, k, seq_lens, table=PageTable(page_tables, page_size), out=out, **KERNELS)


@dispatch.coarsely()
def topk_transform_ragged_v2(
    scores: Tensor, seq_lens: Tensor, *, out_offsets: Tensor, out_indices: Tensor, row_starts: Tensor | None = None,
    deterministic: bool = False,
) -> None:
    k = out_indices.shape[1]
    api.top_k(scores, k, seq_lens, starts=row_starts, offsets=out_offsets, out=out_indices, **KERNELS)


@dispatch.coarsely()
def topk_transform_packed_v2(
    scores: Tensor, seq_lens: Tensor, page_tables: Tensor, out_page_indices: Tensor, page_size: int, *,
    row_starts: Tensor, row_to_batch: Tensor | None = None, deterministic: bool = False,
) -> None:
    table, out = PageTable(page_tables, page_size, row_to_batch), Selection(None, out_page_indices)
    api.top_k(scores, out_page_indices.shape[1], seq_lens, starts=row_starts, table=table, out=out, **KERNELS)


def topk_page_transform(
    input: Tensor, topk: int, *, page_table: Tensor, page_size: int, end: Tensor | None = None,
    sorted_index: bool = False, output_idx: Tensor | None = None, idx_oob_fill_value: int = -1,
    abort_when_nan_found: bool = False,
) -> Tensor:
    require(idx_oob_fill_value == -1 and not abort_when_nan_found, "-1 as padding, and no abort on NaN")
    slots = page_table.new_empty(len(input), topk) if output_idx is None else output_idx[:, :topk]
    api.top_k(input, topk, end, table=PageTable(page_table, page_size), out=Selection(None, slots), **KERNELS)
    return slots


def topk_from_pooled_history_logits(
    logits: Tensor, group_lengths: Tensor, kpool: int, topk: int, page_table: Tensor | None = None,
    topk_offsets: Tensor | None = None, seq_lens: Tensor | None = None, row_starts: Tensor | None = None,
    out_rows: int | None = None, page_table_row_index: Tensor | None = None, topk_v2_plan: Tensor | None = None,
) -> Tensor:
    """GLM-5-Next's. It takes two kernels to SGLang's one, so the plugin does not hook it."""
    require(seq_lens is not None and topk % kpool == 0, "seq_lens, and a topk of whole pools")
    assert seq_lens is not None
    picks = api.top_k(logits, topk // kpool, group_lengths, starts=row_starts, **KERNELS)
    table = None if page_table is None else TokenTable(page_table, page_table_row_index)
    out = picks.new_empty(out_rows or len(picks), topk + kpool - 1)
    return api.expand_pooled(picks, seq_lens, pool_size=kpool, table=table, offsets=topk_offsets, out=out, **KERNELS)
