"""The public names, which the package imports from here when one is first used."""

from pallas_kernels import drop_in as drop_in
from pallas_kernels.attention.api import block_attention, sparse_attention
from pallas_kernels.blocks.api import block_scores, local_best_blocks, merge_best_blocks, select_blocks
from pallas_kernels.delta.shapes import DeltaPools
from pallas_kernels.dispatch import default_implementation
from pallas_kernels.fp4.api import dequantize_fp4, fp4_scores, prepare_fp4_queries, quantize_fp4, store_fp4_keys
from pallas_kernels.fp8.api import prepare_fp8_queries, store_fp8_keys
from pallas_kernels.gdn.api import gdn_decode, gdn_prefill, gdn_verify
from pallas_kernels.indexer.api import (
    best_candidates,
    expand_pooled,
    index_scores,
    keep_tails,
    scratch_bytes,
    select_and_publish,
    select_dense,
    select_from_candidates,
)
from pallas_kernels.kda.api import kda_commit, kda_decode, kda_prefill, kda_verify
from pallas_kernels.records import (
    Fp8Cache,
    KdaRing,
    KdaSnapshots,
    KdaState,
    KdaWeights,
    Keys,
    LayerNorm,
    LeadingRope,
    PageTable,
    RmsNorm,
    Rope,
    Selection,
    SlotList,
    Span,
    TokenTable,
)
from pallas_kernels.topk.api import top_k

__all__ = [
    "DeltaPools",
    "Fp8Cache",
    "KdaRing",
    "KdaSnapshots",
    "KdaState",
    "KdaWeights",
    "Keys",
    "LayerNorm",
    "LeadingRope",
    "PageTable",
    "RmsNorm",
    "Rope",
    "Selection",
    "SlotList",
    "Span",
    "TokenTable",
    "best_candidates",
    "block_attention",
    "block_scores",
    "default_implementation",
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
    "scratch_bytes",
    "select_and_publish",
    "select_blocks",
    "select_dense",
    "select_from_candidates",
    "sparse_attention",
    "store_fp4_keys",
    "store_fp8_keys",
    "top_k",
]
