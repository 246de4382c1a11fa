"""The indexers over FP8 keys, as methods of SGLang's own objects. Its kernels still make the queries and the keys."""

import itertools
import pkgutil
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from pallas_kernels import checks
from pallas_kernels.bridge import api
from pallas_kernels.bridge.hooks import KERNELS, require, too_late_to_hand_back
from pallas_kernels.bridge.sglang.common import PREFILL_BUDGET, Server, starts_of
from pallas_kernels.bridge.sizes import pages_for, rows_each, table_widths
from pallas_kernels.records import Fp8Cache, PageTable, Selection
from pallas_kernels.scoring.op import MAX_HEADS
from pallas_kernels.scoring.vectors import HEAD_DIM

_PAGE = 64
"""SGLang has no other page size for these caches on an NVIDIA GPU."""
_TOKENS_PER_KEY = 4
"""In DeepSeek-V4."""


def _sglang(name: str) -> Any:
    return pkgutil.resolve_name(f"sglang.srt.{name}")


# ---- DeepSeek-V3.2 and GLM-5. `self` is an `Indexer`.


def _common(self: Any, layer_id: int) -> dict[str, Any]:
    pool = _sglang("model_executor.forward_context:get_token_to_kv_pool")()
    require(not self.fp4_index_k and pool.index_page_size == _PAGE, f"FP8 keys in pages of {_PAGE}")
    require(not _sglang("layers.dcp.layout:dsa_shards_index_k")(), "all of a request's keys on this rank")
    cache = Fp8Cache(self._get_index_k_read_buffer(pool, layer_id))
    return dict(cache=cache, k=self.index_topk, keep_first=self.num_init_tokens, keep_last=self.num_local_tokens)


def _wants_positions(metadata: Any) -> bool:
    """Otherwise attention takes slots, or in some prefills places in its gathered keys."""
    require(metadata.indexer_page_table is None, "one page table for the keys and for attention")
    return bool(metadata.force_unfused_topk or not _sglang("environ:envs").SGLANG_DSA_FUSE_TOPK.get())


def get_topk_paged(
    self: Any, forward_batch: Any, layer_id: int, q_fp8: Tensor, weights: Tensor, metadata: Any
) -> Tensor:
    """The queries may end in padding, whose rows get -1."""
    rows, pages = sum(metadata.get_dsa_extend_len_cpu()), metadata.get_page_table_64()
    require(len(pages) == rows, "a line of the page table for each row")
    each = rows // max(len(metadata.get_seqlens_int32()), 1) if forward_batch.forward_mode.is_target_verify() else 1
    out = pages.new_empty(len(q_fp8), self.index_topk)
    api.select_dense(
        q_fp8[:rows],
        weights[:rows],
        table=PageTable(pages, _PAGE),
        lengths=metadata.get_seqlens_expanded(),
        rows_per_request=rows_each(rows, each),
        out=Selection(out, None) if _wants_positions(metadata) else Selection(None, out),
        **_common(self, layer_id),
        **KERNELS,
    )
    return out


def get_topk_ragged(
    self: Any,
    forward_batch: Any,
    layer_id: int,
    q_fp8: Tensor,
    weights: Tensor,
    metadata: Any,
    topk_result: Tensor | None = None,
    x: Tensor | None = None,
) -> Tensor:
    """It reads the pages, where SGLang first gathers the keys. Tensor-parallel ranks may each take some of the rows."""
    batch, common, pages = metadata.attn_metadata, _common(self, layer_id), metadata.get_page_table_64()
    require(len(pages), "requests")
    require(self.linear_gate is None, "all heads of the queries")
    require(not batch.prefill_cp_sharded and batch.indexer_logical_page_table is None, "no context parallelism")
    lengths, wants_positions = metadata.get_seqlens_expanded(), _wants_positions(metadata)
    offsets = None if wants_positions or metadata.topk_transform_method.name != "RAGGED" else batch.topk_indices_offset
    split = self._indexer_tp_split(forward_batch, len(lengths), batch.shard_q_bounds)
    mine = slice(split.row_lo, split.row_hi) if split else slice(0, len(lengths))
    if topk_result is None:
        shape = len(q_fp8), self.index_topk
        topk_result = pages.new_full(shape, -1) if split else pages.new_empty(shape)
    out = topk_result if not split else torch.empty_like(topk_result[mine]) if split.gather else topk_result[mine]
    pages = pages_for(pages, int(metadata.get_indexer_seq_len_cpu().max()), _PAGE)
    api.select_dense(
        q_fp8[mine],
        weights[mine],
        table=PageTable(pages, _PAGE, metadata.get_token_to_batch_idx()[mine]),
        lengths=lengths[mine],
        row_starts=(batch.cu_seqlens_q - mine.start).clamp_min(0) if split else batch.cu_seqlens_q,
        offsets=None if offsets is None else offsets[mine],
        memory_budget=PREFILL_BUDGET,
        out=Selection(out, None) if wants_positions or offsets is not None else Selection(None, out),
        **common,
        **KERNELS,
    )
    if split and split.gather:
        split.group.all_gatherv(out, sizes=split.rows_per_rank, output=topk_result[: len(lengths)])
    return topk_result


def layer_kind(
    self: Any, forward_batch: Any, layer_id: int, q_fp8: Tensor, weights: Tensor, metadata: Any, *_: Any, **__: Any
) -> Hashable:
    pages, batch = metadata.get_page_table_64(), metadata.attn_metadata
    sizes = not len(pages), len(pages) == sum(metadata.get_dsa_extend_len_cpu()), pages.shape[1].bit_length()
    return id(self), forward_batch.forward_mode, sizes, batch.prefill_cp_sharded, batch.indexer_page_table is None


# ---- DeepSeek-V4. `self` is its attention back end.


def _prefill_options(batch: Any, pages: Tensor) -> dict[str, Any]:
    """The host's counts tell which rows share their keys, unless the rows are only this rank's, or a graph's."""
    counts = batch.extend_seq_lens_cpu
    is_capturing = pages.is_cuda and torch.cuda.is_current_stream_capturing()
    if not counts or sum(counts) > len(pages) or batch.attn_cp_metadata is not None or is_capturing:
        return dict(table=PageTable(pages, _PAGE))
    pages = pages_for(pages, int(batch.seq_lens_cpu.max()) // _TOKENS_PER_KEY, _PAGE)
    return dict(table=PageTable(pages, _PAGE), row_starts=starts_of(counts, pages.device))


def forward_c4_indexer(
    self: Any,
    x: Tensor,
    q_lora: Tensor,
    c4_indexer: Any,
    forward_batch: Any,
    alt_streams: Any = None,
    enable_multi_stream: bool = False,
    q_lora_ready: Any = None,
    skip_compressor: bool = False,
    q_lora_quant: Any = None,
) -> None:
    if forward_batch.forward_mode.is_idle():
        return
    metadata, core = self.forward_metadata.indexer_metadata, self.forward_metadata.core_metadata
    slots, positions = core.c4_sparse_page_indices, core.c4_sparse_raw_indices
    is_watched = _sglang("layers.attention.dsv4.indexer:get_global_indexer_capturer")() is not None
    require(not c4_indexer.use_fp4_indexer and self.hisparse_coordinator is None, "FP8 keys, all on the GPU")
    require(not is_watched, "that the selections are not recorded")
    fits = c4_indexer.n_local_heads <= MAX_HEADS and c4_indexer.head_dim == HEAD_DIM and slots.shape[1] <= checks.MAX_K
    require(fits and metadata.max_compressed_seq_len <= checks.MAX_WIDTH, "heads, a k and a context within its limits")

    # From here on the compressor has run, and the call cannot be handed back.
    rows = min(len(x), len(q_lora), len(core.positions))
    given = x[:rows], q_lora[:rows], c4_indexer, core.positions[:rows], forward_batch
    if enable_multi_stream:
        q, weights = self._forward_prepare_multi_stream(*given, alt_streams, q_lora_ready)
    else:
        q, weights = self._forward_prepare_normal(
            *given, skip_compressor, q_lora_quant if len(q_lora) == rows else None
        )
    rows = min(rows, len(metadata.page_table), len(slots))
    pages, mode = metadata.page_table[:rows], forward_batch.forward_mode
    options: dict[str, Any]
    if mode.is_extend_without_speculative():
        options = _prefill_options(forward_batch, pages) | dict(memory_budget=PREFILL_BUDGET)
    else:
        options = dict(table=PageTable(pages, _PAGE), rows_per_request=rows_each(rows, metadata.rows_per_request))
    cache = Fp8Cache(self.token_to_kv_pool.get_index_k_with_scale_buffer(layer_id=c4_indexer.layer_id))
    out = Selection(None if positions is None else positions[:rows], slots[:rows])
    lengths = metadata.compressed_seq_lens[:rows]
    with too_late_to_hand_back("the indexer"):
        api.select_dense(
            q[:rows], weights[:rows], cache, lengths=lengths, k=slots.shape[1], out=out, **options, **KERNELS
        )


def compressed_kind(self: Any, x: Tensor, q_lora: Tensor, c4_indexer: Any, forward_batch: Any, **_: Any) -> Hashable:
    metadata = None if forward_batch.forward_mode.is_idle() else self.forward_metadata.indexer_metadata
    return id(c4_indexer), metadata and metadata.max_compressed_seq_len > checks.MAX_WIDTH


# ---- Warming up


def _warm_up_layer(server: Server, heads: int, k: int, kinds: list[dict[str, Any]], **common: Any) -> None:
    rows = len(kinds[0]["lengths"])
    q = server.blank(rows, heads, HEAD_DIM, dtype=torch.float8_e4m3fn).contiguous()
    weights = server.blank(rows, heads, dtype=torch.float32).contiguous()
    for width, kind in itertools.product(table_widths(server.req_to_token.shape[1]), kinds):
        options = dict(kind)
        table = PageTable(server.blank(rows, width // _PAGE), _PAGE, options.pop("requests", None))
        api.select_dense(q, weights, table=table, k=k, **options, **common, **KERNELS)


def warm_up(server: Server) -> None:
    """Prefill, and decode outside the graphs."""
    sparse, v4 = server.backend("DeepseekSparseAttnBackend"), server.backend("DeepseekV4AttnBackend")
    indexer = next((x for x in server.modules if type(x).__name__ in ("Indexer", "C4Indexer")), None)
    if indexer is None or not (sparse or v4):
        return
    drafts = (sparse or v4).speculative_num_draft_tokens or 1
    each, (out, more) = server.blank(2 * drafts), server.req_to_token.new_empty(2, 2 * drafts, indexer.index_topk)
    phases: list[dict[str, Any]] = [dict(rows_per_request=n) for n in {1, drafts}]
    pool = (sparse or v4).token_to_kv_pool
    common: dict[str, Any] = dict(cache=Fp8Cache(pool.get_index_k_with_scale_buffer(layer_id=indexer.layer_id)))
    if v4:
        phases.append(dict(row_starts=each))
        kinds = [phase | dict(out=Selection(raw, out)) for phase in phases for raw in (None, more)]
    else:
        common |= dict(keep_first=indexer.num_init_tokens, keep_last=indexer.num_local_tokens)
        phases.append(prefill := dict(row_starts=each, requests=each))
        kinds = [
            phase | dict(out=Selection(None, out) if sparse.use_fused_topk else Selection(out, None))
            for phase in phases
        ]
        if sparse.dsa_kv_cache_store_fp8 or sparse.dsa_prefill_impl == "flashmla_sparse_q8":
            kinds.append(prefill | dict(offsets=each, out=Selection(out, None)))
    _warm_up_layer(server, indexer.n_heads, indexer.index_topk, [x | dict(lengths=each) for x in kinds], **common)
