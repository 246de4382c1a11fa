"""The ops that quantise, under `vmap` and differentiation."""

from typing import Any

import jax
from jax import lax

from pallas_kernels import dispatch
from pallas_kernels.op import Implementation, Op


def call(op: Op, implementation: Implementation, **arguments: Any) -> Any:
    """No gradient flows through rounding. Unless the kernels are asked for by name, `vmap` maps the reference."""
    tree: Any
    leaves, tree = jax.tree.flatten(arguments)
    traced = {i: lax.stop_gradient(x) for i, x in enumerate(leaves) if isinstance(x, jax.core.Tracer)}

    def run(traced: dict[int, Any], implementation: Implementation = implementation) -> Any:
        return dispatch.call(op, implementation, **tree.unflatten([traced.get(i, x) for i, x in enumerate(leaves)]))

    if implementation is not None or not traced:
        return run(traced)
    mapped = jax.custom_batching.custom_vmap(lambda traced: run(traced))

    @mapped.def_vmap
    def _(size: int, is_batched: list[Any], traced: dict[int, Any]) -> tuple[Any, Any]:
        axes = {i: 0 if batched else None for i, batched in is_batched[0].items()}
        results = jax.vmap(lambda traced: run(traced, "xla"), (axes,), axis_size=size)(traced)
        return results, jax.tree.map(lambda _: True, results)

    return mapped(traced)
