"""The values of a top-k under differentiation. Their derivative is a gather, so nothing is ranked a second time."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels import dispatch
from pallas_kernels.op import Implementation
from pallas_kernels.records import Selection
from pallas_kernels.topk.op import TOP_K, Result, TopK


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def taken_from(columns: Callable[[Any], jax.Array], scores: jax.Array, values: jax.Array, known: Any) -> jax.Array:
    """`values`, with the derivative of the scores at `columns(known)`; with none where that is negative."""
    return values


@taken_from.defjvp
def _(columns: Callable[[Any], jax.Array], primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    at = columns(primals[2])
    return taken_from(columns, *primals), jnp.where(at >= 0, jnp.take_along_axis(tangents[0], at, -1), 0)


def needs_derivative(scores: object) -> bool:
    return isinstance(scores, jax.core.Tracer) and jnp.issubdtype(scores.dtype, jnp.floating)


def top_k(call: TopK[jax.Array], implementation: Implementation) -> Result[jax.Array]:
    if not needs_derivative(call.scores):
        return dispatch.run(TOP_K, call, implementation)
    fixed = dataclasses.replace(call, scores=lax.stop_gradient(call.scores))
    result = dispatch.run(TOP_K, fixed, implementation)
    if not call.return_values:
        return result
    (values, picks), k, order, shape = result, call.k, call.order, call.scores.shape

    def columns(known: tuple[Any, dict[str, Any]]) -> jax.Array:
        picks, arrays = known
        if arrays["offsets"] is not None:  # They may have made a pick -1.
            plain = TopK(**arrays | {"offsets": None}, k=k, return_values=False, order=order)
            picks = dispatch.run(TOP_K, plain, implementation)
        indices = picks.positions if isinstance(picks, Selection) else picks
        first = 0 if arrays["starts"] is None else jnp.clip(arrays["starts"], 0, shape[-1]).reshape(*shape[:-1], 1)
        return jnp.where(indices >= 0, indices + first, -1)

    arrays = {name: getattr(fixed, name) for name in ("scores", "lengths", "starts", "offsets", "table")}
    return taken_from(columns, call.scores, values, (picks, arrays)), picks
