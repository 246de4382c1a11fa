"""Runs an op on JAX arrays: checks it, and leaves the rest to `primitive`."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any, Literal

import jax
import numpy as np

from pallas_kernels import axes, partitioning, primitive, ranks
from pallas_kernels.flat_call import FlatCall
from pallas_kernels.gpu.buffer import Buffer
from pallas_kernels.op import Implementation, Op, choose
from pallas_kernels.targets import Target as Target
from pallas_kernels.targets import find_target as find_target
from pallas_kernels.targets import forced_target as forced_target
from pallas_kernels.targets import targeting as targeting


def default_implementation() -> tuple[Literal["pallas", "xla"], str]:
    """What `implementation=None` runs on JAX's default device for an op that has kernels, and why."""
    target, obstacle = find_target()
    if obstacle or target is None:
        return "xla", obstacle or ""
    return "pallas", f"{target.device.name} is {target.device.architecture}"


def _is_array(x: object) -> bool:
    return isinstance(x, jax.Array | np.ndarray)


def _plain(x: object) -> Any:
    """JAX would narrow an int64 by wrapping, and so could turn a bad index into a good one."""
    if isinstance(x, np.ndarray) and x.dtype == np.int64 and not jax.config.jax_enable_x64:
        return np.asarray(x.clip(-(2**31), 2**31 - 1), np.int32)
    return x.item() if isinstance(x, np.generic) else x


def _is_placed(x: object) -> bool:
    return isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer) and x.committed


def _run(
    op: Op,
    choice: tuple[Implementation, Target | None],
    tree: Any,
    statics: tuple[Any, ...],
    updated: Any,
    arrays: list[Any],
) -> Any:
    """`statics` has the leaves of the arguments' `tree`, with None for each of `arrays`."""
    remaining = iter(arrays)
    given = tree.unflatten([next(remaining) if x is None else x[1] for x in statics])
    flat, operands, results = FlatCall.checked(op, *choice, given | ({} if updated is None else {op.updates: updated}))
    return results.unflatten(partitioning.by_types(flat, operands, primitive.bind))


def _swap(results: Any) -> Any:
    return results[::-1] if isinstance(results, tuple) else results


_run_keeping = jax.jit(_run, static_argnums=(0, 1, 2, 3))
# Donated memory goes to the first results of its shape, so what is updated must come first.
_run_donating = jax.jit(lambda *xs: _swap(_run(*xs)), static_argnums=(0, 1, 2, 3), donate_argnums=4)


def check_kinds(op: Op, arguments: dict[str, Any]) -> None:
    for name, x in arguments.items():
        if isinstance(x, list | tuple):
            raise TypeError(f"{name} must not be a {type(x).__name__}; make it an array with jnp.asarray")
        if any(type(leaf).__module__.startswith("torch") for leaf in jax.tree.leaves(x)):
            raise TypeError(f"{name} holds a torch tensor; use pallas_kernels.bridge.{op.name} for those")


def call(op: Op, /, implementation: Implementation, donate: bool = False, **arguments: Any) -> Any:
    """`run`, with the arguments by keyword.

    `donate` gives up the argument that the op updates, so that even a call outside `jit` works in place.
    """
    check_kinds(op, arguments)
    members = jax.tree.leaves(arguments[op.updates]) if op.updates else []
    updated = arguments.pop(op.updates) if op.updates and members and all(map(_is_array, members)) else None
    leaves, tree = jax.tree.flatten(arguments)
    leaves = list(map(_plain, leaves))
    arrays = [x for x in leaves if _is_array(x)]
    statics = tuple(None if _is_array(x) else (type(x), x) for x in leaves)
    target, _ = find_target(next(filter(_is_placed, arrays), None))
    choose(op, implementation, None)  # Whether the kernels can run is known only once the platform is.
    given = op, (implementation, target), tree, statics, updated, arrays
    return _swap(_run_donating(*given)) if donate else _run_keeping(*given)


def run[Call](op: Op[Call], arguments: Call, implementation: Implementation) -> Any:
    return call(op, implementation, **vars(arguments))


def run_without_gradient[Call](op: Op[Call], arguments: Call, implementation: Implementation) -> Any:
    """For an op that quantises, since no gradient flows through rounding."""
    given = jax.tree.map(lambda x: jax.lax.stop_gradient(x) if isinstance(x, jax.core.Tracer) else x, vars(arguments))
    return call(op, implementation, **given)


@dataclasses.dataclass(frozen=True)
class Frontend:
    """JAX's `op.Frontend`."""

    implementation: Implementation

    def run[Call](self, op: Op[Call], record: Call, out: None = None, /) -> Any:
        return run(op, record, self.implementation)

    def call(self, op: Op, /, **arguments: Any) -> Any:
        del arguments["out"]
        return call(op, self.implementation, **arguments)

    def describe(self, op: Op, arguments: dict[str, Any]) -> dict[str, Any]:
        check_kinds(op, arguments)
        buffers = jax.tree.map(lambda x: Buffer.dense(x.shape, x.dtype) if _is_array(x) else _plain(x), arguments)
        return axes.merge(op.axes, buffers)

    def deliver(self, out: None, results: Any) -> Any:
        return results


def across_ranks(
    steps: Callable[..., Any], op: Op, /, implementation: Implementation, axis_name: Hashable | None, **arguments: Any
) -> Any:
    """Calls `steps(frontend, op, ranks, **arguments)`, which runs ops with collectives between them."""
    return steps(Frontend(implementation), op, ranks.along(axis_name), out=None, **arguments)
