"""`top_k` under `vmap` and differentiation."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels import dispatch
from pallas_kernels.op import Implementation
from pallas_kernels.topk.op import TOP_K, Result, TopK

type _Arrays = dict[str, Any]
"""The members of a `TopK` that JAX may trace."""


def _batched(k: int, return_values: bool, implementation: Implementation, arrays: _Arrays) -> Result[jax.Array]:
    """Folds a mapped axis into the rows, so that one launch is shaped for all of them."""

    def run(arrays: _Arrays) -> Result[jax.Array]:
        return dispatch.run(TOP_K, TopK(k=k, return_values=return_values, **arrays), implementation)

    if arrays["table"] is not None:
        return run(arrays)  # Pallas's own rule maps over tables.
    mapped = jax.custom_batching.custom_vmap(run)

    @mapped.def_vmap
    def _(size: int, is_batched: list[dict[str, bool]], arrays: _Arrays) -> tuple[Result[jax.Array], Result[bool]]:
        def fold(x: jax.Array, batched: bool) -> jax.Array:
            x = x if batched else jnp.broadcast_to(x, (size, *x.shape))
            return x.reshape(size * x.shape[1], *x.shape[2:])

        rows = arrays["scores"].shape[-2]
        results = mapped(jax.tree.map(fold, arrays, is_batched[0]))
        return jax.tree.map(lambda x: x.reshape(size, rows, k), results), jax.tree.map(lambda _: True, results)

    return mapped(arrays)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def _differentiable(k: int, return_values: bool, implementation: Implementation, arrays: _Arrays) -> Any:
    return _batched(k, return_values, implementation, arrays)


@_differentiable.defjvp
def _(
    k: int, return_values: bool, implementation: Implementation, primals: tuple[_Arrays], tangents: tuple[_Arrays]
) -> tuple[Result[jax.Array], Result[jax.Array]]:
    (arrays,), (tangent,) = primals, tangents
    result = _differentiable(k, return_values, implementation, arrays)
    picks = result[1] if return_values else result
    constant = jax.tree.map(lambda x: np.zeros(x.shape, jax.dtypes.float0), picks)
    if not return_values:
        return result, constant
    if arrays["offsets"] is not None:
        picks = _differentiable(k, False, implementation, arrays | {"offsets": None})
    columns = picks if arrays["table"] is None else picks.positions
    starts = 0 if arrays["starts"] is None else jnp.clip(arrays["starts"], 0, arrays["scores"].shape[1]).reshape(-1, 1)
    return result, (jnp.where(columns >= 0, jnp.take_along_axis(tangent["scores"], columns + starts, 1), 0), constant)


def top_k(call: TopK[jax.Array], implementation: Implementation) -> Result[jax.Array]:
    is_static = not any(isinstance(x, jax.Array) for x in (call.k, call.return_values))
    if not (is_static and isinstance(call.scores, jax.core.Tracer)):
        return dispatch.run(TOP_K, call, implementation)
    arrays = {name: x for name, x in vars(call).items() if name not in ("k", "return_values")}
    dispatch.check_kinds(TOP_K, arrays)
    return _differentiable(call.k, call.return_values, implementation, arrays)
