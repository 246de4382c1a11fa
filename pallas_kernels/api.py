"""The public names, which the package imports from here when one is first used."""

from pallas_kernels import drop_in as drop_in
from pallas_kernels.blocks.api import block_scores, local_best_blocks, merge_best_blocks, select_blocks
from pallas_kernels.dispatch import default_implementation
from pallas_kernels.fp4.api import dequantize_fp4, fp4_scores, prepare_fp4_queries, quantize_fp4, store_fp4_keys
from pallas_kernels.indexer.api import (
    best_candidates,
    keep_tails,
    scratch_bytes,
    select_and_publish,
    select_dense,
    select_from_candidates,
)
from pallas_kernels.kda.api import kda_commit, kda_decode, kda_verify
from pallas_kernels.records import (
    KdaRing,
    KdaSnapshots,
    KdaState,
    KdaWeights,
    PageTable,
    RmsNorm,
    Rope,
    Selection,
    SlotList,
    TokenTable,
)
from pallas_kernels.topk.api import top_k

__all__ = [
    "KdaRing",
    "KdaSnapshots",
    "KdaState",
    "KdaWeights",
    "PageTable",
    "RmsNorm",
    "Rope",
    "Selection",
    "SlotList",
    "TokenTable",
    "best_candidates",
    "block_scores",
    "default_implementation",
    "dequantize_fp4",
    "fp4_scores",
    "kda_commit",
    "kda_decode",
    "kda_verify",
    "keep_tails",
    "local_best_blocks",
    "merge_best_blocks",
    "prepare_fp4_queries",
    "quantize_fp4",
    "scratch_bytes",
    "select_and_publish",
    "select_blocks",
    "select_dense",
    "select_from_candidates",
    "store_fp4_keys",
    "top_k",
]
