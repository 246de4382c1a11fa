"""Inline PTX as a traceable operation that carries its own twin.

A statement names its operands, and its twin takes them by the same names:

    int_op("abs.s32 $out, $x;", x=x, twin=lambda machine, x: np.abs(x))

    $x       the operand `x`; if that is a list, all its members as a vector, `{a, b}`
    $x[1]    one member of a list
    $out     the results, which are a list too

Every statement has a scope of its own, so it may declare registers.
"""

import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Sequence
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm

from pallas_kernels.gpu import unstable

type Value = jax.Array | int
"""One thread's int32, float32 or bool: a traced scalar, or a Python number known at compile time."""

type Twin = Callable[..., np.ndarray | Sequence[np.ndarray] | None]
"""`twin(machine, operands...)`: what the operation does, on NumPy arrays with one element per thread."""

type _Places = dict[str, int | slice]
"""Where each name's operand, or list of them, lies among all operands."""

_SCALAR = plgpu.Layout.WG_SPLAT(())
_CONSTRAINTS = {"i1": "b", "i32": "r", "i64": "l", "f32": "f"}
_NAME = re.compile(r"\$(\w+)(?:\[(\d+)\])?")


@dataclasses.dataclass(frozen=True, eq=False)
class Instruction:
    """The callback given to `inline_mgpu`. The interpreter finds the twin on it, which takes operands in order."""

    emit: Callable[..., Sequence[ir.Value]]
    twin: Twin
    asm: str = ""

    def __call__(self, _: object, *operands: mgpu.FragmentedArray | ir.Value) -> tuple[mgpu.FragmentedArray, ...]:
        registers = [x.registers.item() if isinstance(x, mgpu.FragmentedArray) else x for x in operands]
        return tuple(
            mgpu.FragmentedArray.splat(x, (), is_signed=True if isinstance(x.type, ir.IntegerType) else None)
            for x in self.emit(*registers)
        )


def _bind(
    instruction: Instruction, operands: Sequence[object], types: Sequence[object], outs: Sequence[DTypeLike]
) -> list[Value]:
    results = tuple(plgpu.ShapeDtypeStruct((), np.dtype(dtype), layout=_SCALAR) for dtype in outs)
    return list(plgpu.inline_mgpu(arg_types=tuple(types), return_type=results)(instruction)(*operands))


def signed(bits: int) -> int:
    """The int32 with the same low 32 bits."""
    return (bits + 2**31) % 2**32 - 2**31


def i32(x: Value) -> jax.Array:
    """Gives a constant its type, as a loop's first carry or a branch's result needs."""
    return cast(jax.Array, np.int32(signed(x))) if isinstance(x, int) else x


def _assembly(asm: str, registers: Sequence[ir.Value], outs: Sequence[DTypeLike], pure: bool) -> list[ir.Value]:
    types = [unstable.ir_type(dtype) for dtype in outs]
    constraints = ["=" + _CONSTRAINTS[str(t)] for t in types] + [_CONSTRAINTS[str(x.type)] for x in registers]
    packed = llvm.StructType.get_literal(types) if len(types) > 1 else (*types, ir.Type.parse("!llvm.void"))[0]
    result = llvm.inline_asm(
        packed, registers, asm, ",".join(constraints), has_side_effects=not pure, convergent=not pure
    )
    if len(types) > 1:
        return [llvm.extractvalue(t, result, [i]) for i, t in enumerate(types)]
    return [result] if types else []


def numbered(asm: str, operands: Sequence[Value], outs: Sequence[DTypeLike], twin: Twin, pure: bool) -> list[Value]:
    """`ptx` in the compiler's own notation, in which `$0...` are the results and then the operands."""
    typed = [np.bool_(x) if isinstance(x, bool) else i32(x) for x in operands]
    instruction = Instruction(lambda *registers: _assembly(asm, registers, outs, pure), twin, asm)
    return _bind(instruction, typed, [_SCALAR] * len(operands), outs)


@functools.cache
def _number(asm: str, results: int, counts: tuple[tuple[str, int | None], ...]) -> tuple[str, _Places]:
    """Replaces the names in `asm`. `counts` has the length of each operand that is a list."""
    starts = itertools.accumulate((1 if count is None else count for _, count in counts), initial=0)
    places: _Places = {}
    numbers = {"out": range(results)}
    for (name, count), (start, stop) in zip(counts, itertools.pairwise(starts), strict=True):
        places[name] = start if count is None else slice(start, stop)
        numbers[name] = range(results + start, results + stop)

    def replace(match: re.Match[str]) -> str:
        name, index = match.groups()
        registers = [f"${number}" for number in numbers[name]]
        return registers[int(index or 0)] if index or len(registers) == 1 else vector(registers)

    return f"{{{_NAME.sub(replace, asm)}}}", places


def vector(registers: Sequence[str]) -> str:
    return f"{{{', '.join(registers)}}}"


def ptx(
    asm: str, /, *, twin: Twin, outs: Sequence[DTypeLike] = (), pure: bool = False, **operands: Value | Sequence[Value]
) -> list[Value]:
    """Runs `asm` in every active thread, and returns a result of each type in `outs`.

    Unless `pure`, the statement keeps its place among the other impure ones and is never speculated.
    """
    counts = tuple((name, len(x) if isinstance(x, list | tuple) else None) for name, x in operands.items())
    text, places = _number(asm, len(outs), counts)

    def twin_in_order(machine: object, *arrays: np.ndarray) -> np.ndarray | Sequence[np.ndarray] | None:
        return twin(machine, **{name: arrays[place] for name, place in places.items()})

    return numbered(text, jax.tree.leaves(list(operands.values())), outs, twin_in_order, pure)


def int_op(asm: str, /, *, twin: Twin, pure: bool = True, **operands: Value | Sequence[Value]) -> Value:
    """`ptx` for the usual case of one int32 result."""
    return ptx(asm, twin=twin, outs=[jnp.int32], pure=pure, **operands)[0]


def address_of(ref: jax.Ref, *, writes: bool) -> list[Value]:
    """The low and high words of a ref's address. For shared memory the low word is the whole address."""

    def emit(memref: ir.Value) -> list[ir.Value]:
        # Mosaic declares every argument aligned to 256 bytes. Splitting in assembly keeps LLVM from believing it.
        address = llvm.ptrtoint(ir.IntegerType.get_signless(64), unstable.memref_pointer(memref))
        text, _ = _number("mov.b64 $out, $address;", 2, (("address", None),))
        return _assembly(text, [address], [jnp.int32] * 2, pure=True)

    def twin(_: object, address: int) -> list[np.ndarray]:
        return [np.array(signed(address), np.int32), np.array(address >> 32, np.int32)]

    return _bind(Instruction(emit, twin), [ref], [unstable.ref_type(writes)], [jnp.int32] * 2)
