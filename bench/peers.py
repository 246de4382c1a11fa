"""SGLang 1.0.1's kernels and DeepGEMM's, called as SGLang does on Hopper. Every function imports what it needs."""

import functools
import importlib
import importlib.util
from typing import Any

import torch

from bench.inputs import CANDIDATES, PAGE, K, Layer

PACKAGES = (
    *("triton", "sglang", "sgl-deep-gemm", "sgl-flash-mla", "nvidia-cutlass-dsl"),
    *("flashinfer-python", "fla-core", "tokenspeed-flashkda", "flash-qla"),
)
"""Whose versions the results record."""


def available() -> bool:
    return importlib.util.find_spec("sglang") is not None


def can_run(contender: str) -> bool:
    needs = {"sglang": "sglang", "CuTe": "cutlass", "DeepGEMM": "deep_gemm", "FlashInfer": "flashinfer"}
    needs |= {"FLA": "fla", "FlashKDA": "flash_kda", "FlashQLA": "flash_qla", "FlashMLA": "flash_mla"}
    return all(importlib.util.find_spec(package) for word, package in needs.items() if word in contender)


def module(name: str, family: str = "attention") -> Any:
    return importlib.import_module(f"sglang.kernels.ops.{family}.{name}")


@functools.cache
def deep_gemm() -> Any:
    """With dependent launch on. Some of its wheels do not export the switch."""
    package = importlib.import_module("deep_gemm")
    package._C.set_pdl(True)
    return package


def scores(x: Layer, mask: torch.Tensor | None = None, rows_each: int = 1) -> Any:
    table = x.tokens
    return module("dsv4.fp4_indexer").fp4_index_logits_paged(
        x.q, x.weights, table.requests, table.slots, x.lengths, x.cache, PAGE, x.capacity, table.ratio, mask,
        rows_per_request=rows_each,
    )  # fmt: skip


def slot_scores(x: Layer, slots: torch.Tensor, counts: torch.Tensor) -> Any:
    """Its unpaged scorer, given the candidates' slots ready-made."""
    return module("dsv4.fp4_indexer").fp4_index_logits_decode(x.q, x.weights, slots, counts, x.cache, PAGE)


def bf16_candidate_scores(x: Layer, keys: torch.Tensor, blocks: torch.Tensor) -> Any:
    """Its prefill scorer, given one request's keys already in BF16."""
    return module("dsv4.candidate_scores").candidate_scores(x.q, keys, x.weights, blocks, x.lengths, 8)


def block_mask(blocks: torch.Tensor, capacity: int) -> Any:
    return module("dsv4.candidate_blocks").candidate_block_mask(blocks, capacity, 8)


def plan(lengths: torch.Tensor) -> Any:
    return module("dsv4.topk").plan_topk_v2(lengths)


def top_k_v2(values: Any, lengths: Any, k: int, planned: Any, pages: Any = None, deterministic: bool = False) -> Any:
    out = torch.empty(len(values), k, dtype=torch.int32, device=values.device)
    page_size = 1 if pages is None else PAGE
    module("dsv4.topk").topk_transform_paged_v2(
        values, lengths, pages, out, page_size, planned, deterministic=deterministic
    )
    return out


def deep_select(values: Any, lengths: Any, k: int) -> Any:
    return module("deep_select").topk(values, k, end=lengths, idx_oob_fill_value=-1)[1]


def dense_layer_deep_select(x: Layer) -> Any:
    return module("deep_select").topk_page_transform(
        scores(x), K, page_table=x.row_pages, page_size=PAGE, end=x.lengths
    )


def dense_layer_v2(x: Layer) -> Any:
    planned = plan(x.lengths)
    return top_k_v2(scores(x), x.lengths, K, planned, x.row_pages)


def _sorted_slots(x: Layer, values: Any, planned: Any, masked: bool) -> Any:
    picks = top_k_v2(values, x.lengths, K, planned)
    slots, table = torch.empty_like(picks), x.tokens
    finish = module("dsv4.fp4_indexer").finish_paged_indexer_topk
    finish(picks, values, x.lengths, table.requests, table.slots, slots, None, table.ratio, masked)
    return slots


def source_layer(x: Layer) -> tuple[Any, Any]:
    planned, values = plan(x.lengths), scores(x)
    blocks = module("dsv4.candidate_blocks").amax_topk_blocks(values, x.lengths, (x.lengths + 7) // 8, CANDIDATES)
    mask = block_mask(blocks, x.capacity)
    return _sorted_slots(x, values, planned, masked=False), mask


def consumer_layer(x: Layer, mask: Any) -> Any:
    planned = plan(x.lengths)
    return _sorted_slots(x, scores(x, mask), planned, masked=True)


def step(layers: list[Layer], dense_layer: Any) -> list[Any]:
    slots = [dense_layer(x) for x in layers[:3]]
    source, mask = source_layer(layers[3])
    return [*slots, source, *(consumer_layer(x, mask) for x in layers[4:])]
