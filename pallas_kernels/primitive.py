"""Every op is one JAX primitive, whose parameter is a `FlatCall`. Here are its rules.

Nothing is traced for a GPU until the call is lowered for one, so the platform decides between kernels and reference.
"""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir
from jax.interpreters import batching as jax_batching

from pallas_kernels import batching, partitioning
from pallas_kernels.flat_call import Arrays, FlatCall
from pallas_kernels.gpu import unstable
from pallas_kernels.gpu.devices import H100
from pallas_kernels.op import choose
from pallas_kernels.targets import Target, target_of

_OP = Primitive("pallas_kernels")
_OP.multiple_results = True


def _varying_alike(arrays: Arrays, others: Arrays) -> Arrays:
    """Under `shard_map`, results differ between devices along every axis that an operand does."""
    varying = frozenset().union(*(jax.typeof(x).manual_axis_type.varying for x in others))
    missing = [tuple(varying - jax.typeof(x).manual_axis_type.varying) for x in arrays]
    return [lax.pcast(x, names, to="varying") if names else x for x, names in zip(arrays, missing, strict=True)]


def bind(call: FlatCall, operands: Arrays) -> Arrays:
    return list(_OP.bind(*_varying_alike(operands, operands), call=call))


_OP.def_impl(jax.jit(_OP.bind, static_argnames="call"))


@_OP.def_abstract_eval
def _types(*operands: Any, call: FlatCall) -> list[Any]:
    like = functools.partial(operands[0].update, weak_type=False, sharding=operands[0].sharding.update(spec=jax.P()))
    return [like(shape=x.shape, dtype=x.dtype) for x in call.result_types(operands)]


def _mapped(operands: Arrays, axes: Sequence[int | None], *, call: FlatCall) -> tuple[Arrays, list[int]]:
    moved = [x if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in zip(operands, axes, strict=True)]
    results = bind(dataclasses.replace(call, mapped=(tuple(x is not None for x in axes), *call.mapped)), moved)
    return results, [0] * len(results)


def _with_tangents(operands: Arrays, tangents: Sequence[Any], *, call: FlatCall) -> tuple[Arrays, list[Any]]:
    """The results are the kernels' own. Their derivatives are the reference's, and indices have none."""
    results, moving = bind(call, operands), {i: x for i, x in enumerate(tangents) if not isinstance(x, ad.Zero)}
    derivatives: list[Any] = [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in results]
    floats = [i for i, x in enumerate(results) if jnp.issubdtype(x.dtype, jnp.floating)]

    def float_results(moved: dict[int, jax.Array]) -> Arrays:
        every = call.reference([moved.get(i, x) for i, x in enumerate(operands)])
        return _varying_alike([every[i] for i in floats], operands)

    if floats and moving:
        for i, x in zip(floats, jax.jvp(float_results, ({i: operands[i] for i in moving},), (moving,))[1], strict=True):
            derivatives[i] = x
    return results, derivatives


jax_batching.primitive_batchers[_OP] = _mapped
ad.primitive_jvps[_OP] = _with_tangents


def _target(context: Any, call: FlatCall, is_cuda: bool) -> tuple[Target | None, str | None]:
    """A host without a GPU that lowers for one, as in `jax.export`, is taken to mean a Hopper."""
    target = call.target
    if target and (obstacle := call.op.obstacle_on(target.device)):
        return None, obstacle
    if not is_cuda and not (target and target.interpreted):
        platform = (context.platforms or context.module_context.platforms)[0]
        return None, f"the kernels need an NVIDIA GPU, and JAX is using {platform}"
    if target is None:
        gpus = [x for x in unstable.lowering_devices(context) if x.platform == "gpu"]
        target = (gpus and target_of(gpus[0])[0]) or Target(H100)
    return target, call.op.obstacle_on(target.device)


def _kernels_target(context: Any, call: FlatCall, is_cuda: bool) -> Target | None:
    """None if the reference is to run."""
    target, obstacle = _target(context, call, is_cuda)
    if choose(call.op, call.implementation, obstacle) == "xla":
        return None
    if obstacle := batching.obstacle(call, context.avals_in):
        choose(call.op, call.implementation, obstacle)
        warnings.warn(f"{obstacle}, so it uses XLA and not the kernels", stacklevel=1)
        return None
    would_copy_pools = call.mapped and call.op.updates  # A loop cannot update its slices in place.
    return None if would_copy_pools and call.implementation is None else target


def _lower(is_cuda: bool, context: Any, *values: Any, call: FlatCall) -> Any:
    target = _kernels_target(context, call, is_cuda)
    run: Callable[[Arrays], Arrays] = functools.partial(batching.launch, call, target) if target else call.reference
    context = unstable.without_varying(context)
    has_free_axes, is_interpreted = call.rows or call.mapped, target and target.interpreted
    # The partitioner compiles apart, where the interpreter's callbacks are unknown.
    if has_free_axes and not is_interpreted and (partitioned := unstable.for_partitioner(context)):
        context, run = partitioned, functools.partial(partitioning.by_compiler, call, run)
    with contextlib.ExitStack() as stack:
        if target and unstable.is_for_export(context):
            stack.enter_context(unstable.lowering_for(target.device.capability, target.device.shared_bytes))
        return mlir.lower_fun(lambda *operands: run(operands))(context, *values)


mlir.register_lowering(_OP, functools.partial(_lower, False))
mlir.register_lowering(_OP, functools.partial(_lower, True), platform="cuda")
