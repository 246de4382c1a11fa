"""Exact, deterministic GPU kernels for long-context LLM serving. For torch tensors, see `pallas_kernels.bridge`."""

from pallas_kernels.api import (
    best_candidates,
    default_implementation,
    dequantize_fp4,
    fp4_scores,
    kda_commit,
    kda_decode,
    kda_verify,
    quantize_fp4,
    select_and_publish,
    select_dense,
    select_from_candidates,
    store_fp4_keys,
    top_k,
)
from pallas_kernels.blocks.api import block_scores, local_best_blocks, merge_best_blocks, select_blocks
from pallas_kernels.records import KdaRing, KdaSnapshots, KdaState, KdaWeights, PageTable, Selection, TokenTable

__all__ = [
    "KdaRing",
    "KdaSnapshots",
    "KdaState",
    "KdaWeights",
    "PageTable",
    "Selection",
    "TokenTable",
    "best_candidates",
    "block_scores",
    "default_implementation",
    "dequantize_fp4",
    "fp4_scores",
    "kda_commit",
    "kda_decode",
    "kda_verify",
    "local_best_blocks",
    "merge_best_blocks",
    "quantize_fp4",
    "select_and_publish",
    "select_blocks",
    "select_dense",
    "select_from_candidates",
    "store_fp4_keys",
    "top_k",
]
