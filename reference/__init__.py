"""Plain XLA versions of every op: the specification of the kernels, and the fallback without a supported GPU.

They take the public functions' arguments, less `implementation`, and do not check them.
"""

from pallas_kernels.reference.attention import block_attention, sparse_attention
from pallas_kernels.reference.blocks import block_scores, local_best_blocks, merge_best_blocks, select_blocks
from pallas_kernels.reference.fp4 import dequantize_fp4
from pallas_kernels.reference.fp8 import prepare_fp8_queries, store_fp8_keys
from pallas_kernels.reference.gdn import gdn_decode, gdn_prefill, gdn_verify
from pallas_kernels.reference.indexer import (
    best_candidates,
    expand_pooled,
    fp4_scores,
    index_scores,
    keep_tails,
    select_and_publish,
    select_dense,
    select_from_candidates,
)
from pallas_kernels.reference.kda import kda_commit, kda_decode, kda_prefill, kda_verify
from pallas_kernels.reference.topk import top_k
from pallas_kernels.reference.writer import prepare_fp4_queries, quantize_fp4, store_fp4_keys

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
