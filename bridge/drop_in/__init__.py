"""Functions with the signatures and results of other libraries', which they call wherever our kernels do not apply."""

from pallas_kernels.bridge.drop_in.top_k import topk

__all__ = ["topk"]
