"""The ops for torch tensors, and sharing of memory between torch and JAX.

Importing this starts neither a JAX back end nor a CUDA context.
"""

from pallas_kernels.bridge import drop_in
from pallas_kernels.bridge.api import (
    best_candidates,
    block_scores,
    dequantize_fp4,
    fp4_scores,
    kda_commit,
    kda_decode,
    kda_verify,
    keep_tails,
    local_best_blocks,
    merge_best_blocks,
    prepare_fp4_queries,
    quantize_fp4,
    select_and_publish,
    select_blocks,
    select_dense,
    select_from_candidates,
    store_fp4_keys,
    top_k,
)
from pallas_kernels.bridge.dlpack import to_jax, to_torch, wrap
from pallas_kernels.bridge.warm import warm_up
from pallas_kernels.indexer.api import scratch_bytes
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
    "dequantize_fp4",
    "drop_in",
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
    "to_jax",
    "to_torch",
    "top_k",
    "warm_up",
    "wrap",
]
