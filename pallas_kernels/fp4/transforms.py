"""The ops that quantise, under differentiation."""

from typing import Any

import jax
from jax import lax

from pallas_kernels import dispatch
from pallas_kernels.op import Implementation, Op


def run[Call](op: Op[Call], call: Call, implementation: Implementation) -> Any:
    """No gradient flows through rounding."""
    given = jax.tree.map(lambda x: lax.stop_gradient(x) if isinstance(x, jax.core.Tracer) else x, vars(call))
    return dispatch.call(op, implementation, **given)
