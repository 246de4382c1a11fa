"""vLLM's indexer over FP8 keys: it stores the new keys, and then selects for the prefills and for the decodes."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pallas_kernels.bridge import api
from pallas_kernels.bridge.hooks import KERNELS, require
from pallas_kernels.bridge.sizes import doublings, pages_for, rows_each, table_widths
from pallas_kernels.bridge.vllm.common import Layout, batch_of, vllm
from pallas_kernels.records import Fp8Cache, PageTable, Selection
from pallas_kernels.scoring.vectors import HEAD_DIM

_INDEXER = "model_executor.layers.sparse_attn_indexer"


class _Layer(NamedTuple):
    q: Tensor
    weights: Tensor
    cache: Tensor
    out: Tensor
    """As wide as a selection."""

    def store(self, keys: Tensor, slots: Tensor, round_scale: bool) -> None:
        cache = Fp8Cache(self.cache[:, :, None])
        api.store_fp8_keys(cache, keys[: len(slots)], slots, round_scale=round_scale, distinct=True, **KERNELS)

    def select(self, rows: slice, pages: Tensor, requests: Tensor | None, lengths: Tensor, **groups: Any) -> None:
        """Scratch stays within what vLLM sets aside for its own logits."""
        api.select_dense(
            self.q[rows],
            self.weights[rows],
            Fp8Cache(self.cache[:, :, None]),
            PageTable(pages, self.cache.shape[1], requests),
            lengths,
            k=self.out.shape[1],
            memory_budget=vllm("envs").VLLM_SPARSE_INDEXER_MAX_LOGITS_MB * 2**20,
            out=Selection(self.out[rows], None),
            **groups,
            **KERNELS,
        )


def _prefill(layer: _Layer, chunk: Any) -> None:
    """The chunk says where each row's keys would lie if they were gathered. We read the pages."""
    firsts, starts = chunk.cu_seqlen_ks, chunk.cu_seq_lens
    layer.select(
        slice(chunk.token_start, chunk.token_end),
        pages_for(chunk.block_table, chunk.max_seqlen_k, layer.cache.shape[1]),
        torch.searchsorted(starts[1:], firsts, right=True, out_int32=True),
        chunk.cu_seqlen_ke - firsts,
        row_starts=torch.searchsorted(firsts, starts, out_int32=True),
    )


def _decode(layer: _Layer, batch: Any) -> None:
    """Drafts have a line of the table for each request, or for each row."""
    decode, rows = batch.decode, batch.num_decode_tokens
    each = rows // len(decode.decode_lens)
    requests = torch.arange(rows, dtype=torch.int32, device=layer.q.device) // each if each > 1 else None
    promised = decode.write_max_decode_len if decode.decode_is_uniform else 1
    lengths = decode.seq_lens.flatten()[:rows]
    layer.select(slice(rows), decode.block_table, requests, lengths, rows_per_request=rows_each(rows, promised))


def _is_even(batch: Any) -> bool:
    decode = batch.decode
    return not decode or not (decode.requires_padding or batch.num_decode_tokens % len(decode.decode_lens))


def _has_all_rows(batch: Any) -> bool:
    return not batch.prefill or batch.prefill.shardq_gather_indices is None


class _Kind(NamedTuple):
    """Of layer."""

    layouts: tuple[Layout, ...]
    keys: Layout | None
    """If it stores them."""
    round_scale: bool
    most_tokens: int


_kinds: dict[str, _Kind] = {}
"""By the name of each layer that has served."""

# fmt: off


def sparse_attn_indexer(
    hidden_states: Tensor, k_cache_prefix: Any, kv_cache: Tensor, q_quant: Tensor, q_scale: Tensor | None,
    k: Tensor | None, weights: Tensor, quant_block_size: int, scale_fmt: str | None, topk_tokens: int, head_dim: int,
    max_model_len: int, total_seq_lens: int, topk_indices_buffer: Tensor, skip_k_cache_insert: bool, use_pcp: bool,
    pcp_shard_decode_requests: bool, dense_mha_metadata_layer_name: Any, use_fp4_cache: bool = False, dcp_rank: int = 0,
    dcp_world_size: int = 1, cp_kv_cache_interleave_size: int = 1, skip_topk_buffer_clear: bool = False,
    candidate_blocks: Tensor | None = None, candidate_block_size: int = 0, candidate_write: bool = False,
    topk_backend: str = "auto", logits_dtype: torch.dtype = torch.float32, dcp_direct_topk_max_rows: int = 0,
) -> Tensor:
    """vLLM's own code would write again whatever this has, so a call can be handed back at any point."""
    theirs, batch = vllm(_INDEXER), batch_of(name := _name(k_cache_prefix))
    is_plain = not use_fp4_cache and head_dim == quant_block_size == HEAD_DIM and not theirs.mqa_logits_use_mx_scales()
    require(is_plain, "FP8 keys, with a float32 scale each")
    require(not use_pcp and dcp_world_size == 1 and _has_all_rows(batch), "no context parallelism")
    require(candidate_blocks is None, "a layer without candidate blocks")
    require(_is_even(batch), "equally many drafts for each request, unless each has a line of the table")
    layer = _Layer(q_quant, weights, kv_cache, topk_indices_buffer[:, :topk_tokens])
    keys, round_scale = None if skip_k_cache_insert else k, scale_fmt == "ue8m0"
    if keys is not None:
        layer.store(keys, batch.slot_mapping, round_scale)
    mode = theirs.get_forward_context().cudagraph_runtime_mode
    if not theirs.should_skip_indexer_scoring(batch_of(_name(dense_mha_metadata_layer_name)), mode):
        if not skip_topk_buffer_clear:
            topk_indices_buffer[: len(hidden_states)] = -1
        for chunk in batch.prefill.chunks if batch.prefill else ():
            _prefill(layer, chunk)
        if batch.num_decode_tokens:
            _decode(layer, batch)
    if name not in _kinds:
        stored = None if keys is None else Layout.of(keys)
        _kinds[name] = _Kind(tuple(map(Layout.of, layer)), stored, round_scale, max_model_len)
    return topk_indices_buffer


# fmt: on


def _name(given: Any) -> str:
    return str(vllm(_INDEXER)._resolve_layer_name(given))


def has_batch(hidden_states: Tensor, k_cache_prefix: Any, *_: Any, **__: Any) -> bool:
    return batch_of(_name(k_cache_prefix)) is not None


def layer_kind(hidden_states: Tensor, k_cache_prefix: Any, *_: Any, **__: Any) -> Hashable:
    batch = batch_of(name := _name(k_cache_prefix))
    return name, _is_even(batch), _has_all_rows(batch)


def _warm_up_kind(kind: _Kind, config: Any) -> None:
    most_drafts = 1 + config.num_speculative_tokens
    layer = _Layer(*(x.blank(2 * most_drafts) for x in kind.layouts))
    for width in table_widths(kind.most_tokens):
        for each in range(1, most_drafts + 1):
            by_row = layer.out.new_zeros(2 * each)
            pages = layer.out.new_zeros(2 * each, -(-width // layer.cache.shape[1]))
            for requests in None, by_row:
                layer.select(slice(2 * each), pages, requests, by_row, rows_per_request=each)
        layer.select(slice(len(by_row)), pages, by_row, by_row, row_starts=by_row)
    for count in doublings(config.scheduler_config.max_num_batched_tokens) if kind.keys else ():
        assert kind.keys
        layer.store(kind.keys.blank(count), layer.out.new_zeros(count, dtype=torch.int64), kind.round_scale)


def warm_up(config: Any) -> None:
    """The calls that run outside the full graphs."""
    for kind in set(_kinds.values()):
        _warm_up_kind(kind, config)
