"""Runs a kernel on the CPU: the jaxpr that is lowered for the GPU, evaluated in NumPy with one element per thread."""

import math
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.extend import core

from pallas_kernels.gpu import tile_interpreter
from pallas_kernels.gpu.kernel import CLUSTER_AXIS, Kernel
from pallas_kernels.gpu.machine import Machine, Region
from pallas_kernels.gpu.tiles import TileKernel

_THREADS_AT_ONCE = 1 << 15
_tracing = threading.Lock()
"""Under `shard_map` every device asks for a kernel at once, and only the first need trace it."""


def _shift(ufunc: np.ufunc, dtype: type) -> Callable[..., np.ndarray]:
    return lambda x, bits: ufunc(x.view(dtype), bits.view(dtype)).view(x.dtype)


_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative,
    "div": lambda a, b: a // np.maximum(b, 1),  # Kernels divide unsigned numbers only.
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert,
    "min": np.minimum, "max": np.maximum,
    "eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal,
    "shift_left": _shift(np.left_shift, np.uint32),
    "shift_right_logical": _shift(np.right_shift, np.uint32),
    "shift_right_arithmetic": _shift(np.right_shift, np.int32),
    "select_n": lambda which, a, b: np.where(which, b, a),
}  # fmt: skip


class _Evaluator:
    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.shared_bytes = 0

    def run(self, jaxpr: Any, arguments: Sequence[Any]) -> list[Any]:
        variables = [*jaxpr.constvars, *jaxpr.invars]
        values = dict(zip(variables, [*jaxpr.consts, *arguments][-len(variables) :], strict=False))

        def read(atom: Any) -> Any:
            return atom.aval.dtype.type(atom.val) if hasattr(atom, "val") else values[atom]

        for eqn in jaxpr.eqns:
            operands, name = [read(atom) for atom in eqn.invars], eqn.primitive.name.removesuffix("_p")
            if name in _ELEMENTWISE:
                values[eqn.outvars[0]] = _ELEMENTWISE[name](*operands)
            else:
                values.update(zip(eqn.outvars, getattr(self, "_" + name)(eqn, operands), strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def _masked(
        self, mask: np.ndarray, jaxpr: Any, arguments: Sequence[Any], otherwise: Sequence[Any] | None
    ) -> list[Any]:
        outer, self.machine.active = self.machine.active, mask
        results = self.run(jaxpr, arguments)
        self.machine.active = outer
        return results if otherwise is None else [np.where(mask, *xs) for xs in zip(results, otherwise, strict=True)]

    def _cond(self, eqn: core.JaxprEqn, operands: list[Any]) -> list[Any]:
        results: Any = None
        for i, branch in enumerate(eqn.params["branches"]):
            if (mask := self.machine.active & (operands[0] == i)).any():
                results = self._masked(mask, branch, operands[1:], results)
        return list(results)

    def _while(self, eqn: core.JaxprEqn, operands: list[Any]) -> list[Any]:
        first, second = eqn.params["cond_nconsts"], eqn.params["cond_nconsts"] + eqn.params["body_nconsts"]
        carry, mask = operands[second:], self.machine.active
        while (mask := mask & self._masked(mask, eqn.params["cond_jaxpr"], operands[:first] + carry, None)[0]).any():
            carry = self._masked(mask, eqn.params["body_jaxpr"], operands[first:second] + carry, carry)
        return carry

    def _inline_mgpu(self, eqn: Any, operands: list[Any]) -> list[Any]:
        shape = self.machine.active.shape
        operands = [x if isinstance(x, int) or x.shape else np.full(shape, x) for x in operands]
        results = eqn.params["mgpu_fn"].twin(self.machine, *operands)
        results = [] if results is None else results if isinstance(results, list | tuple) else [results]
        return [x.astype(var.aval.dtype, copy=False) for x, var in zip(results, eqn.outvars, strict=True)]

    def _run_scoped(self, eqn: core.JaxprEqn, operands: list[Any]) -> list[Any]:
        for var in [*eqn.params["jaxpr"].constvars, *eqn.params["jaxpr"].invars][len(operands) :]:
            operands.append(self.shared_bytes)
            self.shared_bytes += 4 * math.prod(var.aval.shape)
        return self.run(eqn.params["jaxpr"], operands)

    def _axis_index(self, eqn: core.JaxprEqn, _: list[Any]) -> list[Any]:
        cluster, member = divmod(self.machine.cta_index, np.int32(self.machine.cluster))
        return [member if eqn.params["axis_name"] == CLUSTER_AXIS else cluster]

    def _jit(self, eqn: core.JaxprEqn, operands: list[Any]) -> list[Any]:
        return self.run(eqn.params["jaxpr"], operands)

    def _convert_element_type(self, eqn: core.JaxprEqn, operands: list[Any]) -> list[Any]:
        return [operands[0].astype(eqn.params["new_dtype"])]

    def _bitcast_convert_type(self, eqn: core.JaxprEqn, operands: list[Any]) -> list[Any]:
        return [operands[0].view(eqn.params["new_dtype"])]

    def _griddepcontrol_wait(self, *_: object) -> list[Any]:
        return []

    _griddepcontrol_launch_dependents = _griddepcontrol_wait


def _body_of(jaxpr: Any) -> Any:
    """The kernel's own jaxpr, inside the calls that Pallas wraps round it."""
    (eqn,) = jaxpr.eqns
    return eqn.params["jaxprs"][0] if "jaxprs" in eqn.params else _body_of(next(core.jaxprs_in_params(eqn.params)))


def interpret(kernel: Kernel, grid: int, sizes: Sequence[int], regions: Sequence[Region]) -> None:
    """Runs a kernel of either kind over host memory. `sizes` are as a direct launch passes them."""
    if isinstance(kernel, TileKernel):
        return tile_interpreter.interpret(kernel, grid, sizes, regions)
    arguments = [*sizes, *(region.address for region in regions)]
    with _tracing:
        body = _body_of(kernel.trace().jaxpr)
    total = grid * kernel.cluster
    at_once = max(_THREADS_AT_ONCE // (kernel.threads * kernel.cluster), 1) * kernel.cluster
    shared_words = sum(words for _, words in kernel.shared)
    with np.errstate(all="ignore"):
        for first in range(0, total, at_once):
            ctas = range(first, min(first + at_once, total))
            machine = Machine(ctas, kernel.threads, kernel.cluster, shared_words, regions)
            _Evaluator(machine).run(body, list(arguments))
            machine.shared.check_exit()
