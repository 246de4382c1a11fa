"""Functions with the signatures and results of JAX's own, which they call if our kernels do not apply or would lose."""

from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from pallas_kernels import dispatch
from pallas_kernels.topk import like, transforms

__all__ = ["top_k"]


def _applies(operand: object, k: object, axis: object) -> bool:
    if not (isinstance(operand, jax.Array | np.ndarray) and isinstance(k, int | np.integer) and isinstance(axis, int)):
        return False
    if not -operand.ndim <= axis < operand.ndim or any(map(jax.export.is_symbolic_dim, operand.shape)):
        return False
    return like.applies("jax", jax.typeof(operand).dtype.name, operand.size, operand.shape[axis], int(k))


def top_k(operand: ArrayLike, k: int, *, axis: int = -1, is_stable: bool = True) -> tuple[jax.Array, jax.Array]:
    """`jax.lax.top_k`: the largest `k` values along an axis, in descending order, and their indices.

    Equal values come in order of index, even if `is_stable` is false. Floats are in IEEE's total order, in which -0 is
    below +0 and a NaN lies beyond the infinity of its sign.
    """
    if not _applies(operand, k, axis):
        return lax.top_k(operand, k, axis=axis, is_stable=is_stable)
    scores = jnp.moveaxis(operand, axis, -1)
    is_traced = transforms.needs_derivative(scores)
    call = like.TopKLike(lax.stop_gradient(scores) if is_traced else scores, int(k), "jax")
    values, indices = dispatch.run(like.TOP_K_LIKE, call, None)
    if is_traced:
        values = transforms.taken_from(jnp.asarray, scores, values, indices)
    # Whatever its annotation says, the original returns a list, and a pytree's structure tells the two apart.
    return cast(tuple[jax.Array, jax.Array], [jnp.moveaxis(x, -1, axis) for x in (values, indices)])
