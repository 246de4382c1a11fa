"""The torch functions of attention. Each takes its full docstring from `pallas_kernels.attention.api`."""

from typing import Any

from torch import Tensor

from pallas_kernels.attention import api, op
from pallas_kernels.bridge import dispatch
from pallas_kernels.bridge.functions import mirrors
from pallas_kernels.op import Implementation
from pallas_kernels.records import Table


@mirrors(api.sparse_attention, op.SPARSE_ATTENTION, results=2)
def sparse_attention(
    q: Tensor,
    cache: Tensor,
    slots: Tensor,
    *,
    scale: float,
    sink: Tensor | None = None,
    extra_cache: Tensor | None = None,
    extra_slots: Tensor | None = None,
    return_lse: bool = False,
    implementation: Implementation = None,
    out: Tensor | tuple[Tensor, Tensor] | None = None,
    copy: bool = False,
) -> Any:
    """Latent attention over each row's slots."""
    call = op.SparseAttention(q, scale, sink, return_lse, cache, slots, extra_cache, extra_slots)
    return dispatch.run(op.SPARSE_ATTENTION, call, out, implementation, copy)


@mirrors(api.block_attention, op.BLOCK_ATTENTION, results=2)
def block_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    table: Table[Tensor],
    lengths: Tensor,
    blocks: Tensor,
    *,
    scale: float | None = None,
    sink: Tensor | None = None,
    block_size: int = 128,
    value_scale: float = 1.0,
    return_lse: bool = False,
    implementation: Implementation = None,
    out: Tensor | tuple[Tensor, Tensor] | None = None,
    copy: bool = False,
) -> Any:
    """Softmax attention over the visible positions of each row's blocks."""
    call = op.BlockAttention(q, scale, sink, return_lse, k, v, table, lengths, blocks, block_size, value_scale)
    return dispatch.run(op.BLOCK_ATTENTION, call, out, implementation, copy)
