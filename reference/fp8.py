"""FP8 and BF16 keys: their score, and how keys and queries are quantised."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.records import Fp8Cache, Keys, LayerNorm, LeadingRope, RmsNorm, Rope
from pallas_kernels.reference import pages, tables
from pallas_kernels.reference.rounding import divide, to_bf16, widen

type AnyRope = LeadingRope[jax.Array] | Rope[jax.Array]

_E4M3 = jnp.float8_e4m3fn
_SYLVESTER = (-1.0) ** np.bitwise_count(np.arange(128)[:, None] & np.arange(128))


def _keys_at(
    cache: Fp8Cache[jax.Array] | Keys[jax.Array], slots: jax.Array, layer: int | jax.Array | None
) -> tuple[jax.Array, jax.Array | float, jax.Array]:
    """Their values, their scales, and which exist."""
    if isinstance(cache, Keys):
        exists, at = pages.locate_plain(cache.values, slots, layer)
        return jnp.asarray(cache.values)[at], 1.0 if cache.scales is None else jnp.asarray(cache.scales)[at], exists
    words, exists, payload_at, scales_at = pages.locate(cache.pages, 128, slots, layer)
    return words[payload_at].reshape(-1, 128).view(_E4M3), lax.bitcast_convert_type(words[scales_at], "f4"), exists


def scores_at(
    q: jax.Array,
    weights: jax.Array,
    cache: Fp8Cache[jax.Array] | Keys[jax.Array],
    slots: jax.Array,
    layer: int | jax.Array | None,
) -> tuple[jax.Array, jax.Array]:
    """As `fp4.scores_at`."""

    def row(arguments: tuple[jax.Array, jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        q, weights, slots = arguments
        keys, scales, exists = _keys_at(cache, slots, layer)
        dots = jnp.einsum("nd,hd->nh", keys.astype(jnp.bfloat16), q, preferred_element_type=jnp.float32)
        return jnp.where(exists, (jnp.maximum(dots, 0) * weights).sum(-1) * scales, -jnp.inf), exists

    return tables.map_rows(row, (to_bf16(widen(q)).astype(jnp.bfloat16), widen(weights), slots), slots.shape[1])


def _normalise(x: jax.Array, norm: LayerNorm[jax.Array] | RmsNorm[jax.Array]) -> jax.Array:
    if isinstance(norm, LayerNorm):
        x -= x.mean(-1, keepdims=True)
    x = widen(norm.weight) * (x * lax.rsqrt((x * x).mean(-1, keepdims=True) + norm.eps))
    return x + widen(norm.bias) if isinstance(norm, LayerNorm) and norm.bias is not None else x


def _turn(x: jax.Array, rope: AnyRope) -> jax.Array:
    """The half of `[tokens, heads, 128]` that is turned."""
    angles = pages.angles(rope)
    if isinstance(rope, Rope):
        x, cos, sin = x[..., 64:], angles[..., ::2], angles[..., 1::2]
    else:
        x, cos, sin = x[..., :64], angles[..., :32], angles[..., 32:]
    is_adjacent = isinstance(rope, Rope) or rope.interleaved
    a, b = (x[..., ::2], x[..., 1::2]) if is_adjacent else (x[..., :32], x[..., 32:])
    return jnp.stack([a * cos - b * sin, a * sin + b * cos], -1 if is_adjacent else -2).reshape(x.shape)


def _transform(x: jax.Array, rope: AnyRope | None, hadamard: bool, fused: bool) -> jax.Array:
    after_step = (lambda x: x) if fused else to_bf16
    if rope is not None:
        turned = after_step(_turn(x, rope))
        x = jnp.concatenate([x[..., :64], turned] if isinstance(rope, Rope) else [turned, x[..., 64:]], -1)
    if hadamard:
        x = after_step(jnp.matmul(x, _SYLVESTER.astype(np.float32), precision="highest") * np.float32(128**-0.5))
    return x


def _quantise(x: jax.Array, round_scale: bool) -> tuple[jax.Array, jax.Array]:
    x = lax.optimization_barrier(x)  # XLA would merge the Hadamard transform's factor with the scale's.
    largest = jnp.maximum(jnp.where(jnp.isnan(x), 0, jnp.abs(x)).max(-1), np.float32(1e-4))
    scales = divide(largest, 448)
    if round_scale:  # Any bit of the mantissa carries into the exponent.
        scales = lax.bitcast_convert_type(lax.bitcast_convert_type(scales, jnp.int32) + 0x7FFFFF & 0x7F800000, "f4")
    factors = divide(1, scales)
    return jnp.clip(x * factors[..., None], -448, 448).astype(_E4M3), scales


def store_fp8_keys(
    cache: Fp8Cache[jax.Array] | Keys[jax.Array],
    keys: jax.Array,
    slots: jax.Array,
    *,
    rope: AnyRope | None = None,
    norm: LayerNorm[jax.Array] | RmsNorm[jax.Array] | None = None,
    hadamard: bool = False,
    round_scale: bool = True,
    fused: bool = False,
    skip_slot: int | None = None,
    distinct: bool = False,
    layer: int | jax.Array | None = None,
) -> Fp8Cache[jax.Array] | Keys[jax.Array]:
    keys, slots = widen(keys), pages.written(slots, skip_slot)
    if norm is not None:
        keys = _normalise(keys, norm) if fused else to_bf16(_normalise(keys, norm))
    keys = _transform(keys[:, None], rope, hadamard, fused)[:, 0]
    values, scales = _quantise(to_bf16(keys) if fused else keys, round_scale)
    if isinstance(cache, Fp8Cache):
        return Fp8Cache(
            pages.write(cache.pages, slots, layer, values.view("u1"), lax.bitcast_convert_type(scales, "u1"))
        )
    _, at = pages.locate_plain(cache.values, slots, layer)
    return Keys(
        *(jnp.asarray(x).at[at].set(new, mode="drop") for x, new in ((cache.values, values), (cache.scales, scales)))
    )


def prepare_fp8_queries(
    q: jax.Array,
    weights: jax.Array,
    *,
    weight_scale: float,
    rope: AnyRope | None = None,
    hadamard: bool = False,
    round_scale: bool = True,
    fused: bool = False,
) -> tuple[jax.Array, jax.Array]:
    values, scales = _quantise(_transform(widen(q), rope, hadamard, fused), round_scale)
    return values, widen(weights) * np.float32(weight_scale) * scales
