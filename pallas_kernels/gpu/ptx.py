"""Inline PTX as a traceable operation that carries its own twin."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm

from pallas_kernels.gpu import unstable

type Value = Any
"""One thread's int32, float32 or bool: a traced scalar, or a Python number known at compile time."""

type Twin = Callable[..., Any]
"""`twin(machine, *operands)`: what the operation does, on NumPy arrays with one element per thread."""

_SCALAR = plgpu.Layout.WG_SPLAT(())
_CONSTRAINTS = {"i1": "b", "i32": "r", "i64": "l", "f32": "f"}


@dataclasses.dataclass(frozen=True, eq=False)
class Instruction:
    """The callback given to `inline_mgpu`. The interpreter finds the twin on it."""

    emit: Callable[..., Sequence[ir.Value]]
    twin: Twin
    asm: str = ""

    def __call__(self, _: object, *operands: Any) -> tuple[mgpu.FragmentedArray, ...]:
        registers = [x.registers.item() if isinstance(x, mgpu.FragmentedArray) else x for x in operands]
        return tuple(
            mgpu.FragmentedArray.splat(x, (), is_signed=True if isinstance(x.type, ir.IntegerType) else None)
            for x in self.emit(*registers)
        )


def _bind(instruction: Instruction, operands: Sequence[Any], types: Sequence[Any], outs: Sequence[Any]) -> list[Value]:
    results = tuple(plgpu.ShapeDtypeStruct((), dtype, layout=_SCALAR) for dtype in outs)
    return list(plgpu.inline_mgpu(arg_types=tuple(types), return_type=results)(instruction)(*operands))


def _typed(x: Value) -> Value:
    if isinstance(x, bool):
        return np.bool_(x)
    if isinstance(x, int):
        return np.int32(signed(x))
    return np.float32(x) if isinstance(x, float) else x


def signed(bits: int) -> int:
    """The int32 with the same low 32 bits."""
    return (bits + 2**31) % 2**32 - 2**31


def _assembly(asm: str, registers: Sequence[ir.Value], outs: Sequence[Any], pure: bool) -> list[ir.Value]:
    types = [unstable.ir_type(dtype) for dtype in outs]
    constraints = ["=" + _CONSTRAINTS[str(t)] for t in types] + [_CONSTRAINTS[str(x.type)] for x in registers]
    packed = llvm.StructType.get_literal(types) if len(types) > 1 else (*types, ir.Type.parse("!llvm.void"))[0]
    result = llvm.inline_asm(
        packed, registers, asm, ",".join(constraints), has_side_effects=not pure, convergent=not pure
    )
    if len(types) > 1:
        return [llvm.extractvalue(t, result, [i]) for i, t in enumerate(types)]
    return [result] if types else []


def ptx(asm: str, *operands: Value, outs: Sequence[Any] = (), twin: Twin, pure: bool = False) -> list[Value]:
    """Runs `asm` in every active thread. `$0...` name the results, then the operands.

    Unless `pure`, the statement keeps its place among the other impure ones and is never speculated.
    """
    emit = lambda *registers: _assembly(asm, registers, outs, pure)  # noqa: E731
    return _bind(Instruction(emit, twin, asm), [_typed(x) for x in operands], [_SCALAR] * len(operands), outs)


def int_op(asm: str, *operands: Value, twin: Twin, pure: bool = True) -> Value:
    """`ptx` for the usual case of one int32 result."""
    return ptx(asm, *operands, outs=[jnp.int32], twin=twin, pure=pure)[0]


def address_of(ref: jax.Ref, *, writes: bool) -> list[Value]:
    """The low and high words of a ref's address. For shared memory the low word is the whole address."""

    def emit(memref: ir.Value) -> list[ir.Value]:
        # Mosaic declares every argument aligned to 256 bytes. Splitting in assembly keeps LLVM from believing it.
        address = llvm.ptrtoint(ir.IntegerType.get_signless(64), unstable.memref_pointer(memref))
        return _assembly("mov.b64 {$0, $1}, $2;", [address], [jnp.int32] * 2, pure=True)

    def twin(_: object, address: int) -> tuple[np.int32, np.int32]:
        return np.int32(signed(address)), np.int32(address >> 32)

    return _bind(Instruction(emit, twin), [ref], [unstable.ref_type(writes)], [jnp.int32] * 2)
