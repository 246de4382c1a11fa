"""Attention over a selection."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.records import Table
from pallas_kernels.reference import tables

_LATENT = 512


def _attend(q: jax.Array, keys: jax.Array, values: jax.Array, exist: jax.Array, scale: float, sink: Any) -> Any:
    """For heads that share their keys. Returns the result in float32, and the logarithm of the denominator."""
    keys, values = (jnp.where(exist[:, None], x.astype(jnp.float32), 0) for x in (keys, values))
    logits = jnp.where(exist, scale * jnp.dot(q.astype(jnp.float32), keys.T, precision="highest"), -jnp.inf)
    lse = jax.nn.logsumexp(logits if sink is None else jnp.hstack([logits, sink[:, None]]), axis=1)
    weights = jnp.exp(logits - jnp.where(lse == -jnp.inf, 0, lse)[:, None])
    return jnp.dot(weights, values, precision="highest"), lse


def _viewed(raw: jax.Array, dtype: Any) -> jax.Array:
    """Rows of bytes, as float32."""
    return raw.view(dtype).astype(jnp.float32)


def _rounded(x: jax.Array) -> jax.Array:
    """XLA may skip a conversion to bfloat16 and back."""
    return lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7)


def _latents(cache: jax.Array, slots: jax.Array) -> tuple[jax.Array, jax.Array]:
    """What the slots hold, and which of them exist."""
    exist = (slots >= 0) & (slots < cache.size // cache.shape[-1])
    slots = jnp.where(exist, slots, 0).astype(jnp.int32)
    if cache.dtype == jnp.bfloat16:
        return cache.reshape(len(cache), -1)[slots].astype(jnp.float32), exist
    flat = cache.reshape(len(cache), -1)
    if cache.shape[-1] == 656:
        codes, scales, rest = jnp.split(flat[slots].view(jnp.uint8), [_LATENT, _LATENT + 16], axis=1)
        scales = scales.view(jnp.float32).repeat(128, axis=1)
    else:
        size = cache.shape[1]
        page, within = (x[:, None] for x in jnp.divmod(slots, size))
        codes, rest = jnp.split(flat[page, within * 576 + jnp.arange(576)].view(jnp.uint8), [448], axis=1)
        exponents = flat[page, size * 576 + within * 8 + jnp.arange(7)].view(jnp.uint8)
        scales = (exponents.astype(jnp.int32) << 23).view(jnp.float32).repeat(64, axis=1)
    return jnp.hstack([_rounded(_viewed(codes, jnp.float8_e4m3fn) * scales), _viewed(rest, jnp.bfloat16)]), exist


def _returned(attended: jax.Array, lse: jax.Array, return_lse: bool) -> Any:
    return (attended.astype(jnp.bfloat16), lse) if return_lse else attended.astype(jnp.bfloat16)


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
) -> Any:
    caches = [jnp.asarray(x) for x in (cache, extra_cache) if x is not None]
    lists = [jnp.asarray(x) for x in (slots, extra_slots) if x is not None]

    def row(given: tuple[jax.Array, ...]) -> Any:
        found, exist = map(jnp.concatenate, zip(*map(_latents, caches, given[1:]), strict=True))
        return _attend(given[0], found, found[:, :_LATENT], exist, scale, sink)

    attended, lse = tables.map_rows(row, (jnp.asarray(q), *lists), 16 * sum(x.shape[1] for x in lists))
    return _returned(attended, lse, return_lse)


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
) -> Any:
    (rows, heads, dim), kv_heads, k, v = q.shape, k.shape[1], jnp.asarray(k), jnp.asarray(v)
    sinks = None if sink is None else jnp.reshape(sink, (kv_heads, -1))

    def row(given: tuple[jax.Array, ...]) -> Any:
        queries, ids, length, number = given
        is_used = (ids >= 0) & (ids < -(-length // block_size))
        positions = (jnp.where(is_used, ids, -1)[..., None] * block_size + jnp.arange(block_size)).reshape(1, -1)
        positions = jnp.where(positions < length, positions, -1)
        slots = tables.slots_of(tables.of_rows(table, number[None]), positions).reshape(kv_heads, -1)
        keys, values = (x[slots, jnp.arange(kv_heads)[:, None]] for x in (k, v))
        attend = jax.vmap(lambda q, k, v, exist, sink: _attend(q, k, v, exist, scale or dim**-0.5, sink))
        return attend(queries.reshape(kv_heads, -1, dim), keys, values, (slots >= 0) & (slots < len(k)), sinks)

    arrays = jnp.asarray(q), jnp.moveaxis(blocks, 1, 0), tables.visible_keys(table, lengths, None), jnp.arange(rows)
    attended, lse = tables.map_rows(row, arrays, 8 * kv_heads * blocks.shape[2] * block_size)
    return _returned(attended.reshape(q.shape) * value_scale, lse.reshape(rows, heads), return_lse)
