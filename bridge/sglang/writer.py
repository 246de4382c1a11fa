"""SGLang's writer of DeepSeek-V4.1's index keys."""

import torch
from torch import Tensor

from pallas_kernels.bridge import api
from pallas_kernels.bridge.hooks import KERNELS
from pallas_kernels.bridge.sglang.common import Server
from pallas_kernels.bridge.sglang.indexers import indexed_layers
from pallas_kernels.bridge.sizes import doublings
from pallas_kernels.records import RmsNorm, Rope

_PADDING_SLOT = 0


def index_k_norm_rope_pack_store(
    input: Tensor,
    norm_weight: Tensor,
    eps: float,
    freqs_cis: Tensor,
    positions: Tensor,
    loc: Tensor,
    cache: Tensor,
    *,
    ratio: int,
) -> None:
    """A key belongs to the one token that completes its group, so only padding shares a slot."""
    rope, norm = Rope(freqs_cis, positions, ratio), RmsNorm(norm_weight, eps)
    api.store_fp4_keys(cache, input, loc, rope=rope, norm=norm, skip_slot=_PADDING_SLOT, distinct=True, **KERNELS)


def warm_up(server: Server) -> None:
    """Prefill, which runs outside the graphs."""
    for layer in indexed_layers(server):
        if layer.indexer.owns_k:
            norm, angles = layer.indexer.k_norm, torch.view_as_real(layer.freqs_cis).flatten(-2)
            cache = server.backend("DeepseekV4AttnBackend").token_to_kv_pool.get_index_k_with_scale_buffer(
                layer.layer_id
            )
            for rows in doublings(server.most_rows):
                keys, each = server.blank(rows, 128, dtype=torch.bfloat16), server.blank(rows, dtype=torch.int64)
                index_k_norm_rope_pack_store(
                    keys, norm.weight.data, norm.eps, angles, each, each, cache, ratio=layer.compress_ratio
                )
