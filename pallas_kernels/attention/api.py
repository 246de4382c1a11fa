"""Attention's public JAX functions. Docstrings are the contracts, for `bridge` and `reference` too."""

from typing import Any

import jax

from pallas_kernels import dispatch
from pallas_kernels.attention import op
from pallas_kernels.op import Implementation
from pallas_kernels.records import Table


def sparse_attention(
    q: jax.Array,
    cache: jax.Array,
    slots: jax.Array,
    *,
    scale: float,
    sink: jax.Array | None = None,
    extra_cache: jax.Array | None = None,
    extra_slots: jax.Array | None = None,
    return_lse: bool = False,
    implementation: Implementation = None,
) -> Any:
    """Latent attention over each row's slots: `softmax(scale * q . c) @ c[:, :512]`, where `c` is what they hold.

    A slot outside the cache, such as -1, is left out, and nothing else is. One that is listed twice counts twice. A row
    with none gives zeros. FP8 values are multiplied by their scales, and rounded to bfloat16.

    Args:
        q: bfloat16 `[rows, heads, 576]`: 512 absorbed channels, and 64 of RoPE. Or `[rows, heads, 512]`.
        cache: bfloat16 `[slots, width of q]`; or DeepSeek-V3.2's bytes, `[slots, 656]`, for a `q` of 576. Either may
            have an axis of 1 in the middle. Or DeepSeek-V4's bytes, `[pages, page size, 584]`, for a `q` of 512.
        slots: `[rows, k]`, for all heads, such as a `Selection`'s.
        sink: float32 `[heads]`: one more logit, which is not scaled, and whose value is zero.
        extra_cache: A second cache of the same format, whose `extra_slots` join the same softmax.
        return_lse: Also return float32 `[rows, heads]`: the natural logarithm of the softmax's denominator, with the
            sink. It is -inf for nothing.

    Returns:
        bfloat16 `[rows, heads, 512]`, or a pair of that and the logarithm.
    """
    call = op.SparseAttention(q, scale, sink, return_lse, cache, slots, extra_cache, extra_slots)
    return dispatch.run(op.SPARSE_ATTENTION, call, implementation)


def block_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    table: Table[jax.Array],
    lengths: jax.Array,
    blocks: jax.Array,
    *,
    scale: float | None = None,
    sink: jax.Array | None = None,
    block_size: int = 128,
    value_scale: float = 1.0,
    return_lse: bool = False,
    implementation: Implementation = None,
) -> Any:
    """Softmax attention over the visible positions of each row's blocks.

    A position is visible if it is below the row's length, and the table gives it a slot within `k`. A block that is
    listed twice counts twice. A row that sees nothing gives zeros.

    Args:
        q: bfloat16 `[rows, heads, 128]`. Equal runs of consecutive heads share a KV head.
        k: bfloat16 or float8_e4m3fn `[slots, KV heads, 128]`, as is `v`.
        table: Maps each row's positions to slots.
        lengths: `[rows]`, cut to the table's capacity. In a prefill, a row's position plus 1.
        blocks: `[KV heads, rows, count]`, as `select_blocks` returns them. A negative one is left out.
        scale: The product of the softmax, query and key scales; by default `128 ** -0.5`.
        sink: As in `sparse_attention`, as is `return_lse`.
        value_scale: What `v` is to be multiplied by.

    Returns:
        bfloat16 `[rows, heads, 128]`, or a pair of that and the logarithm.
    """
    call = op.BlockAttention(q, scale, sink, return_lse, k, v, table, lengths, blocks, block_size, value_scale)
    return dispatch.run(op.BLOCK_ATTENTION, call, implementation)
