"""Functions with the signatures of SGLang 1.0.1's, and the plugin that installs them. None imports SGLang.

Before it writes anything, an adapter raises `ValueError` or `TypeError` for whatever our kernels do not support.
"""

from pallas_kernels.bridge.sglang.indexers import make_candidate_indexer, make_full_topk_indexer
from pallas_kernels.bridge.sglang.kda import (
    commit_kda_replayssm_after_verify,
    fused_kda_conv_gating_verify,
    fused_kda_decode_mtp_dspark,
    scatter_mamba_states_after_mtp_verify,
)
from pallas_kernels.bridge.sglang.minimax import (
    flash_decode_with_topk_idx,
    flash_prefill_with_topk_index,
    indexer_cp_call,
    verify_topk_idx,
)
from pallas_kernels.bridge.sglang.selection import (
    fp4_index_logits_paged,
    topk_from_pooled_history_logits,
    topk_page_transform,
    topk_transform_packed_v2,
    topk_transform_paged_v2,
    topk_transform_ragged_v2,
)
from pallas_kernels.bridge.sglang.writer import index_k_norm_rope_pack_store

__all__ = [
    "commit_kda_replayssm_after_verify",
    "flash_decode_with_topk_idx",
    "flash_prefill_with_topk_index",
    "fp4_index_logits_paged",
    "fused_kda_conv_gating_verify",
    "fused_kda_decode_mtp_dspark",
    "index_k_norm_rope_pack_store",
    "indexer_cp_call",
    "make_candidate_indexer",
    "make_full_topk_indexer",
    "scatter_mamba_states_after_mtp_verify",
    "topk_from_pooled_history_logits",
    "topk_page_transform",
    "topk_transform_packed_v2",
    "topk_transform_paged_v2",
    "topk_transform_ragged_v2",
    "verify_topk_idx",
]
