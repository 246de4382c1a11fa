"""Roundings that survive `jit`, under which XLA would drop a pair of casts."""

import jax
import jax.numpy as jnp
from jax import lax


def to_bf16(x: jax.Array) -> jax.Array:
    """Rounds, staying in float32."""
    return lax.reduce_precision(x.astype(jnp.float32), 8, 7)


def rounded(x: jax.Array, dtype: jax.typing.DTypeLike) -> jax.Array:
    """Likewise to either 16-bit type. Only a real cast has float16's subnormals."""
    return to_bf16(x) if dtype == jnp.bfloat16 else lax.optimization_barrier(x.astype(dtype)).astype(jnp.float32)


def widen(x: jax.Array) -> jax.Array:
    """To float32, with the rounding of its own type even if XLA has fused away the cast that produced it."""
    return lax.reduce_precision(x.astype(jnp.float32), 8, jnp.finfo(x.dtype).nmant)
