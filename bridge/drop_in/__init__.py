"""Other libraries' signatures and results. Where our kernels do not apply, these functions use plain torch or XLA."""

from pallas_kernels.bridge.drop_in.chunks import chunk_gated_delta_rule, chunk_kda
from pallas_kernels.bridge.drop_in.logits import fp8_mqa_logits, fp8_paged_mqa_logits
from pallas_kernels.bridge.drop_in.top_k import topk

__all__ = ["chunk_gated_delta_rule", "chunk_kda", "fp8_mqa_logits", "fp8_paged_mqa_logits", "topk"]
