"""The public torch functions, in a module for each family."""

from pallas_kernels.bridge.api.attention import block_attention, sparse_attention
from pallas_kernels.bridge.api.blocks import block_scores, local_best_blocks, merge_best_blocks, select_blocks
from pallas_kernels.bridge.api.fp4 import dequantize_fp4, fp4_scores, prepare_fp4_queries, quantize_fp4, store_fp4_keys
from pallas_kernels.bridge.api.fp8 import prepare_fp8_queries, store_fp8_keys
from pallas_kernels.bridge.api.gdn import gdn_decode, gdn_prefill, gdn_verify
from pallas_kernels.bridge.api.indexer import (
    best_candidates,
    expand_pooled,
    index_scores,
    keep_tails,
    select_and_publish,
    select_dense,
    select_from_candidates,
)
from pallas_kernels.bridge.api.kda import kda_commit, kda_decode, kda_prefill, kda_verify
from pallas_kernels.bridge.api.topk import top_k

__all__ = [
    "best_candidates",
    "block_attention",
    "block_scores",
    "dequantize_fp4",
    "expand_pooled",
    "fp4_scores",
    "gdn_decode",
    "gdn_prefill",
    "gdn_verify",
    "index_scores",
    "kda_commit",
    "kda_decode",
    "kda_prefill",
    "kda_verify",
    "keep_tails",
    "local_best_blocks",
    "merge_best_blocks",
    "prepare_fp4_queries",
    "prepare_fp8_queries",
    "quantize_fp4",
    "select_and_publish",
    "select_blocks",
    "select_dense",
    "select_from_candidates",
    "sparse_attention",
    "store_fp4_keys",
    "store_fp8_keys",
    "top_k",
]
