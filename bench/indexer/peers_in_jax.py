"""What a JAX user could build without us: SGLang's Triton scorer through jax-triton, and `lax.top_k`."""

import importlib
import os
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
from jax import lax

from bench import peers
from bench.inputs import CANDIDATES, PAGE, K, Layer


def scores(x: Layer, mask: jax.Array | None = None) -> Any:
    """Launched as SGLang launches it, except that its sizes are compile-time constants."""
    rows, heads, _ = x.q.shape
    table = x.tokens
    with mock.patch.dict(os.environ):  # The import blanks TRITON_CACHE_DIR, without which Triton cannot compile.
        jax_triton = importlib.import_module("jax_triton")
    return jax_triton.triton_call(
        x.q, x.weights, table.requests, table.slots, x.lengths, x.cache, x.lengths if mask is None else mask,
        kernel=peers.module("dsv4.fp4_indexer")._fp4_index_logits_paged_balanced_kernel,
        out_shape=jax.ShapeDtypeStruct((rows, x.capacity), jnp.float32),
        grid=8 * jax.devices()[0].core_count, num_warps=4, num_stages=3,
        B=rows, L=x.capacity, page_size=PAGE, row_stride=x.cache.shape[1], req_stride=table.slots.shape[1],
        mask_stride=x.capacity, out_stride=x.capacity, stride_qb=heads * 128, stride_qh=128, stride_wb=heads,
        H=heads, HALF_D=64, RATIO=table.ratio, HAS_MASK=mask is not None, BLOCK_L=128,
        BLOCK_B=1 << (rows - 1).bit_length(),
    )  # fmt: skip


def _candidate_mask(values: jax.Array, lengths: jax.Array) -> jax.Array:
    row = jnp.arange(len(values))
    maxima = values.reshape(len(values), -1, 8).max(2).at[row, (lengths - 1) // 8].set(jnp.inf)
    return jnp.zeros(maxima.shape, bool).at[row[:, None], lax.top_k(maxima, CANDIDATES)[1]].set(True).repeat(8, 1)


def step(layers: list[Layer]) -> list[jax.Array]:
    slots, mask = [], None
    for i, x in enumerate(layers):
        values = jnp.where(jnp.arange(x.capacity) < x.lengths[:, None], scores(x, mask), -jnp.inf)
        if i == 3:
            mask = _candidate_mask(values, x.lengths)
        table = x.tokens
        slots.append(table.slots[x.requests[:, None], lax.top_k(values, K)[1] * table.ratio] // table.ratio)
    return slots
