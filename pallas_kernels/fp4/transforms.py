"""The ops that quantise, under `vmap` and differentiation."""

from typing import Any

import jax
from jax import lax

from pallas_kernels import dispatch
from pallas_kernels.op import Implementation, Op


def run[Call](op: Op[Call], call: Call, implementation: Implementation) -> Any:
    """No gradient flows through rounding. Unless the kernels are asked for by name, `vmap` maps the reference."""
    tree: Any
    leaves, tree = jax.tree.flatten(vars(call))
    traced: dict[int, jax.Array] = {
        i: lax.stop_gradient(x) for i, x in enumerate(leaves) if isinstance(x, jax.core.Tracer)
    }

    def with_traced(traced: dict[int, jax.Array], implementation: Implementation = implementation) -> Any:
        return dispatch.call(op, implementation, **tree.unflatten([traced.get(i, x) for i, x in enumerate(leaves)]))

    if implementation is not None or not traced:
        return with_traced(traced)
    mapped = jax.custom_batching.custom_vmap(lambda traced: with_traced(traced))

    @mapped.def_vmap
    def _(size: int, is_batched: list[dict[int, bool]], traced: dict[int, jax.Array]) -> tuple[object, object]:
        axes = {i: 0 if batched else None for i, batched in is_batched[0].items()}
        results = jax.vmap(lambda traced: with_traced(traced, "xla"), (axes,), axis_size=size)(traced)
        return results, jax.tree.map(lambda _: True, results)

    return mapped(traced)
