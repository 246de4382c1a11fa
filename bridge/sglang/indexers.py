"""DeepSeek-V4.1's indexer layers: as objects like those of SGLang's factories, and as methods of its own objects."""

import dataclasses
import itertools
from collections.abc import Callable, Hashable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from pallas_kernels import checks
from pallas_kernels.bridge import api
from pallas_kernels.bridge.hooks import KERNELS, require, too_late_to_hand_back
from pallas_kernels.bridge.sglang.common import PREFILL_BUDGET, Server, gatherer, starts_of
from pallas_kernels.bridge.sizes import rows_each
from pallas_kernels.records import PageTable, Selection, TokenTable

_PAGE_TOKENS = 256
"""SGLang has no other page size for this model."""


def _queries(inputs: Any) -> dict[str, Tensor]:
    """In decode the engine may have projected and packed them already, with a head's four scales in an int32."""
    if packed := getattr(inputs, "index_q", None):
        payload, scales, weights = packed
        return dict(q=payload.view(torch.uint8), q_scales=scales[..., None].view(torch.uint8), weights=weights)
    indexer = inputs.indexer
    return dict(
        q=indexer.queries(inputs.q_lora, inputs.freqs_cis, inputs.positions), weights=indexer.head_weights(inputs.x)
    )


@dataclasses.dataclass(frozen=True)
class Publication:
    """A source layer's candidates, which the engine holds unread."""

    blocks: Tensor
    row_starts: Tensor | None

    def tail(self, rows_per_request: list[int]) -> "Publication":
        assert self.row_starts is not None, "only a prefill's publication has a tail"
        starts = starts_of(rows_per_request, self.blocks.device)
        blocks = api.keep_tails(self.blocks, self.row_starts, starts, rows=sum(rows_per_request), **KERNELS)
        return Publication(blocks, starts)


@dataclasses.dataclass(frozen=True)
class _Layers:
    pool: Any
    req_to_token: Tensor | None

    def _common(self, inputs: Any) -> dict[str, Any]:
        return _queries(inputs) | dict(
            cache=self.pool.get_index_k_with_scale_buffer(inputs.layer_id),
            positions=inputs.positions,
            k=inputs.indexer.index_topk,
            **KERNELS,
        )

    def _decode(self, inputs: Any) -> dict[str, Any]:
        rows, metadata = len(inputs.positions), inputs.paged_metadata
        require(rows, "rows")
        return self._common(inputs) | dict(
            table=PageTable(metadata.page_table[:rows], metadata.compressed_page_size, None, inputs.compress_ratio),
            rows_per_request=rows_each(rows, metadata.rows_per_request if inputs.is_verify else 1),
            out=Selection(None, inputs.out_page_indices),
        )

    def _prefill_table(self, inputs: Any, row_starts: Tensor) -> PageTable | TokenTable:
        """A page table is faster. Under context parallelism the rows are a rank's, and have none."""
        rows, longest, ratio = len(inputs.positions), max(inputs.seq_lens_cpu), inputs.compress_ratio
        if inputs.req_rows is not None and inputs.kv_page_table is not None:
            return PageTable(
                inputs.kv_page_table[:rows, : -(-longest // _PAGE_TOKENS)], _PAGE_TOKENS // ratio, None, ratio
            )
        require(self.req_to_token is not None, "a table")
        assert self.req_to_token is not None
        requests = inputs.req_rows
        if requests is None:
            requests = inputs.req_pool_indices.repeat_interleave(row_starts.diff(), output_size=rows)
        return TokenTable(self.req_to_token[:, :longest], requests, ratio)

    def _prefill(self, inputs: Any) -> dict[str, Any]:
        rows, counts = len(inputs.positions), inputs.rows_per_request
        require(rows and counts and inputs.seq_lens_cpu, "rows, with their counts and lengths on the host")
        row_starts = starts_of(counts, inputs.positions.device)
        table = self._prefill_table(inputs, row_starts)
        return self._common(inputs) | dict(
            table=table,
            row_starts=row_starts,
            memory_budget=PREFILL_BUDGET,
            out=Selection(inputs.out_raw_indices, inputs.out_page_indices),
        )


class FullTopKIndexer(_Layers):
    use_deep_gemm_decode = False
    """Tells the engine not to pack the queries."""

    def topk_decode(self, inputs: Any) -> None:
        api.select_dense(**self._decode(inputs))

    def topk_prefill(self, inputs: Any) -> None:
        api.select_dense(**self._prefill(inputs), **gatherer(inputs.row_shard) if inputs.row_shard else {})


@dataclasses.dataclass(frozen=True)
class CandidateIndexer(_Layers):
    num_candidates: int

    def _publish(self, arguments: dict[str, Any]) -> Publication:
        blocks = arguments["q"].new_empty(len(arguments["q"]), self.num_candidates, dtype=torch.int32)
        arguments["out"] = arguments["out"], blocks
        api.select_and_publish(**arguments, num_candidates=self.num_candidates)
        return Publication(blocks, arguments.get("row_starts"))

    def _consume(self, arguments: Callable[[Any], dict[str, Any]], inputs: Any, published: Any) -> None:
        require(isinstance(published, Publication), "a publication of its own")
        with too_late_to_hand_back("a consumer layer"):  # SGLang could not read this publication.
            api.select_from_candidates(**arguments(inputs), candidates=published.blocks, is_sorted=True)

    def publish_decode(self, inputs: Any) -> Publication:
        return self._publish(self._decode(inputs))

    def publish_prefill(self, inputs: Any) -> Publication:
        return self._publish(self._prefill(inputs))

    def consume_decode(self, inputs: Any, published: Any) -> None:
        self._consume(self._decode, inputs, published)

    def consume_prefill(self, inputs: Any, published: Any) -> None:
        if isinstance(published, Publication) and not len(inputs.positions):  # A rank's tail may have no rows.
            inputs.reset_outputs()
        else:
            self._consume(self._prefill, inputs, published)


def make_full_topk_indexer(
    *, token_to_kv_pool: Any, req_to_token: Tensor, index_heads: int, index_topk: int, selector: Any
) -> FullTopKIndexer:
    return FullTopKIndexer(token_to_kv_pool, req_to_token)


def make_candidate_indexer(
    *,
    token_to_kv_pool: Any,
    req_to_token: Tensor,
    page_size: int,
    candidate_topk_blocks: int,
    candidate_block_size: int,
    selector: Any,
) -> tuple[CandidateIndexer, CandidateIndexer]:
    require(candidate_block_size == 8 and 0 < candidate_topk_blocks <= checks.MAX_K, "up to 4096 blocks of 8")
    return (CandidateIndexer(token_to_kv_pool, req_to_token, candidate_topk_blocks),) * 2


# Hooking methods leaves the engine its own objects, whose classes it asks about. `self` is one of them.


def _dense(self: Any) -> FullTopKIndexer:
    return FullTopKIndexer(self.token_to_kv_pool, self.req_to_token)


def _candidates(self: Any) -> CandidateIndexer:
    """Blackwell's `SparseTableBackend` has no token table, and no other block size."""
    return make_candidate_indexer(
        token_to_kv_pool=self.token_to_kv_pool,
        req_to_token=getattr(self, "req_to_token", None),  # type: ignore[arg-type]
        page_size=_PAGE_TOKENS,
        candidate_topk_blocks=self.topk_blocks,
        candidate_block_size=getattr(self, "block_size", 8),
        selector=None,
    )[0]


def topk_decode(self: Any, inputs: Any) -> None:
    _dense(self).topk_decode(inputs)


def topk_prefill(self: Any, inputs: Any) -> None:
    _dense(self).topk_prefill(inputs)


def publish_decode(self: Any, inputs: Any) -> Publication:
    return _candidates(self).publish_decode(inputs)


def publish_prefill(self: Any, inputs: Any) -> Publication:
    return _candidates(self).publish_prefill(inputs)


def consume_decode(self: Any, inputs: Any, published: Any) -> None:
    _candidates(self).consume_decode(inputs, published)


def consume_prefill(self: Any, inputs: Any, published: Any) -> None:
    _candidates(self).consume_prefill(inputs, published)


def layer_kind(self: Any, inputs: Any, published: Any = None) -> Hashable:
    longest = max(getattr(inputs, "seq_lens_cpu", None) or [0])
    return id(inputs.indexer), not len(inputs.positions), longest.bit_length(), isinstance(published, Publication)


def indexed_layers(server: Server) -> list[Any]:
    """The attention layers that have an indexer."""
    return [x for x in server.modules if type(getattr(x, "indexer", None)).__name__ == "DeepseekV41Indexer"]


def warm_up(server: Server) -> None:
    """Prefill, which runs outside the graphs. Its kernels do not depend on the rows or the context."""
    backend, published, rows = server.backend("DeepseekV4AttnBackend"), None, 8
    for wants_slots, layer in itertools.product((False, True), indexed_layers(server)):
        indexer, each = layer.indexer, server.blank(rows, dtype=torch.int64)
        positions, slots = server.req_to_token.new_empty(2, rows, indexer.index_topk)
        inputs = SimpleNamespace(
            indexer=indexer,
            layer_id=layer.layer_id,
            compress_ratio=layer.compress_ratio,
            freqs_cis=layer.freqs_cis,
            x=server.blank(rows, server.config.hidden_size, dtype=torch.bfloat16).contiguous(),
            q_lora=server.blank(rows, server.config.q_lora_rank, dtype=torch.bfloat16).contiguous(),
            positions=each,
            req_rows=each,
            kv_page_table=server.blank(rows, 4),
            seq_lens_cpu=[4 * _PAGE_TOKENS],
            rows_per_request=[rows],
            out_raw_indices=positions,
            out_page_indices=slots if wants_slots else None,
            row_shard=None,
        )
        if indexer.is_candidate_source:
            published = publish_prefill(backend.prefill_candidates, inputs)
        elif indexer.uses_candidates:
            consume_prefill(backend.prefill_candidates, inputs, published)
        else:
            for inputs.row_shard in (None, backend._indexer_row_shard(layer, num_rows=server.most_rows)):
                topk_prefill(backend.full_topk_indexer, inputs)
