"""The objects that SGLang's two factories make for DeepSeek-V4.1's indexer layers."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pallas_kernels import checks
from pallas_kernels.bridge import api
from pallas_kernels.bridge.sglang.common import KERNELS, gatherer, require, rows_each
from pallas_kernels.records import PageTable, Selection, TokenTable

_PREFILL_BUDGET = 2**29


def _starts(counts: list[int], device: torch.device) -> Tensor:
    """Without waiting for the device."""
    offsets = torch.tensor([0, *itertools.accumulate(counts)], dtype=torch.int32, pin_memory=device.type == "cuda")
    return offsets.to(device, non_blocking=True)


@dataclasses.dataclass(frozen=True)
class Publication:
    """A source layer's candidates, which the engine holds unread."""

    blocks: Tensor
    row_starts: Tensor | None

    def tail(self, rows_per_request: list[int]) -> "Publication":
        assert self.row_starts is not None, "only a prefill's publication has a tail"
        starts = _starts(rows_per_request, self.blocks.device)
        blocks = api.keep_tails(self.blocks, self.row_starts, starts, rows=sum(rows_per_request), **KERNELS)
        return Publication(blocks, starts)


@dataclasses.dataclass(frozen=True)
class _Layers:
    pool: Any
    req_to_token: Tensor

    def _common(self, inputs: Any) -> dict[str, Any]:
        indexer = inputs.indexer
        return dict(
            q=indexer.queries(inputs.q_lora, inputs.freqs_cis, inputs.positions),
            weights=indexer.head_weights(inputs.x),
            cache=self.pool.get_index_k_with_scale_buffer(inputs.layer_id),
            positions=inputs.positions,
            k=indexer.index_topk,
            **KERNELS,
        )

    def _decode(self, inputs: Any) -> dict[str, Any]:
        rows, metadata = len(inputs.positions), inputs.paged_metadata
        require(rows and inputs.index_q is None, "rows, with queries that are not yet packed")
        return self._common(inputs) | dict(
            table=PageTable(metadata.page_table[:rows], metadata.compressed_page_size, None, inputs.compress_ratio),
            rows_per_request=rows_each(rows, metadata.rows_per_request if inputs.is_verify else 1),
            out=Selection(None, inputs.out_page_indices),
        )

    def _prefill(self, inputs: Any) -> dict[str, Any]:
        rows, counts, requests = len(inputs.positions), inputs.rows_per_request, inputs.req_rows
        require(rows and counts and inputs.seq_lens_cpu, "rows, with their counts and lengths on the host")
        row_starts = _starts(counts, inputs.positions.device)
        if requests is None:
            requests = inputs.req_pool_indices.repeat_interleave(row_starts.diff(), output_size=rows)
        return self._common(inputs) | dict(
            table=TokenTable(self.req_to_token[:, : max(inputs.seq_lens_cpu)], requests, inputs.compress_ratio),
            row_starts=row_starts,
            memory_budget=_PREFILL_BUDGET,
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
        try:
            api.select_from_candidates(**arguments(inputs), candidates=published.blocks, is_sorted=True)
        except (ValueError, TypeError) as error:  # SGLang could not read this publication either.
            raise RuntimeError(f"a consumer layer does not match its source: {error}") from error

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
