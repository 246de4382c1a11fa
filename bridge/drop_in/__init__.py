"""Other libraries' signatures and results. Where our kernels do not apply, these functions use plain torch."""

from pallas_kernels.bridge.drop_in.logits import fp8_mqa_logits, fp8_paged_mqa_logits
from pallas_kernels.bridge.drop_in.top_k import topk

__all__ = ["fp8_mqa_logits", "fp8_paged_mqa_logits", "topk"]
