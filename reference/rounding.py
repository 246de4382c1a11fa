"""Roundings that survive `jit`, under which XLA would drop a pair of casts or approximate a quotient."""

import jax
import jax.numpy as jnp
from jax import lax

_SIGNIFICAND_BITS = 24


def to_bf16(x: jax.Array) -> jax.Array:
    """Rounds, staying in float32."""
    return lax.reduce_precision(x.astype(jnp.float32), 8, 7)


def rounded(x: jax.Array, dtype: jax.typing.DTypeLike) -> jax.Array:
    """Likewise to either 16-bit type. Only a real cast has float16's subnormals."""
    return to_bf16(x) if dtype == jnp.bfloat16 else lax.optimization_barrier(x.astype(dtype)).astype(jnp.float32)


def divide(a: jax.typing.ArrayLike, b: jax.typing.ArrayLike) -> jax.Array:
    """Of positive float32, rounded to the nearest. On a GPU, XLA's own quotient can be two steps off.

    So its significand is corrected by the remainder, which is small enough to survive int32's wrapping.
    """
    a, b = jnp.asarray(a, jnp.float32), jnp.asarray(b, jnp.float32)
    (top, top_exponent), (bottom, bottom_exponent) = jnp.frexp(a), jnp.frexp(b)
    shift = _SIGNIFICAND_BITS - (top >= bottom).astype(jnp.int32)
    rough = (top / bottom * (1 << shift)).astype(jnp.int32)
    top, bottom = ((x * 2**_SIGNIFICAND_BITS).astype(jnp.int32) for x in (top, bottom))
    nearest = rough + ((top << shift) - rough * bottom + bottom // 2) // bottom
    exact = lax.bitcast_convert_type(nearest.astype(jnp.float32), jnp.int32)
    exact += top_exponent - bottom_exponent - shift << _SIGNIFICAND_BITS - 1
    return jnp.where(jnp.isinf(a) | jnp.isinf(b), a / b, lax.bitcast_convert_type(exact, jnp.float32))


def widen(x: jax.Array) -> jax.Array:
    """To float32, with the rounding of its own type even if XLA has fused away the cast that produced it."""
    return lax.reduce_precision(x.astype(jnp.float32), 8, jnp.finfo(x.dtype).nmant)
