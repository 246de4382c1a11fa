"""Per-thread control flow, integer arithmetic, warp collectives and barriers."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpu.devices import traced_for
from pallas_kernels.gpu.machine import Machine
from pallas_kernels.gpu.ptx import Value, int_op, ptx, signed

INT_MIN, INT_MAX = -(2**31), 2**31 - 1

type Reduction = Literal["add", "max", "or"]
REDUCTIONS: dict[str, tuple[str, np.ufunc]] = {
    "add": ("add.u32", np.add),
    "max": ("max.s32", np.maximum),
    "or": ("or.b32", np.bitwise_or),
}

# ---- Control flow. Unlike `jnp`'s, these trace to one equation each, which halves compile time.


def i32(x: Value) -> Value:
    return np.int32(signed(x)) if isinstance(x, int) else x


def pick(condition: Value, a: Value, b: Value) -> Value:
    if isinstance(condition, bool):
        return a if condition else b
    return lax.select(condition, i32(a), i32(b))


def least(a: Value, b: Value) -> Value:
    return min(a, b) if isinstance(a, int) and isinstance(b, int) else lax.min(i32(a), i32(b))


def greatest(a: Value, b: Value) -> Value:
    return max(a, b) if isinstance(a, int) and isinstance(b, int) else lax.max(i32(a), i32(b))


def largest(values: Sequence[Value]) -> Value:
    return functools.reduce(greatest, values)


def clamp(x: Value, low: Value, high: Value) -> Value:
    return least(greatest(x, low), high)


def repeat[T](start: Value, stop: Value, step: Value, body: Callable[[Value, T], T], carry: T) -> T:
    """`for i in range(start, stop, step): carry = body(i, carry)`, with each thread's own bounds."""
    return lax.while_loop(lambda s: s[0] < stop, lambda s: (s[0] + step, body(*s)), (i32(start), carry))[1]


def for_each(start: Value, stop: Value, step: Value = 1) -> Callable[[Callable[[Value], None]], None]:
    """`repeat` without a carry, as a decorator."""
    return lambda body: repeat(start, stop, step, lambda i, _: body(i), None)


# ---- Integers


def thread_index() -> Value:
    return int_op("mov.u32 $0, %tid.x;", twin=lambda m: m.thread_index)


def shift_right(x: Value, bits: Value) -> Value:
    """Shifts in zeros, where `>>` copies the sign."""
    return lax.shift_right_logical(i32(x), i32(bits))


def _unsigned(x: Value) -> Value:
    """A conversion, because Mosaic drops a bitcast between integer types and would go on comparing as signed."""
    return np.uint32(x % 2**32) if isinstance(x, int) else lax.convert_element_type(x, jnp.uint32)


def below(x: Value, limit: Value) -> Value:
    """`x < limit` as unsigned numbers: `0 <= x < limit` in one comparison."""
    return lax.lt(_unsigned(x), _unsigned(limit))


def least_unsigned(a: Value, b: Value) -> Value:
    return lax.convert_element_type(lax.min(_unsigned(a), _unsigned(b)), jnp.int32)


def divide(x: Value, by: Value) -> Value:
    """`x // by` for `x >= 0`."""
    if isinstance(x, int) and isinstance(by, int):
        return x // by
    if isinstance(by, int) and by.bit_count() == 1:
        return x >> (by.bit_length() - 1) if by > 1 else x
    return lax.convert_element_type(lax.div(_unsigned(x), _unsigned(by)), jnp.int32)


def divide_up(x: Value, by: Value) -> Value:
    return divide(x + (by - 1), by)


def count_bits(x: Value) -> Value:
    return int_op("popc.b32 $0, $1;", x, twin=lambda _, x: np.bitwise_count(x.view(np.uint32)))


def highest_bit(x: Value) -> Value:
    """The position of the highest set bit; -1 for zero."""
    return int_op("bfind.u32 $0, $1;", x, twin=lambda _, x: np.frexp(x.view(np.uint32).astype(np.float64))[1] - 1)


def magnitude(x: Value) -> Value:
    """`abs(x)`, leaving INT_MIN as it is."""
    return int_op("abs.s32 $0, $1;", x, twin=lambda _, x: np.abs(x))


def merge_bits(mask: int, ones: Value, zeros: Value) -> Value:
    """Bits of `ones` where `mask` is set and of `zeros` elsewhere, in one instruction."""
    return int_op("lop3.b32 $0, $1, $2, $3, 0xE4;", ones, zeros, mask, twin=lambda _, a, b, m: a & m | b & ~m)


def permute_bytes(a: Value, b: Value, selector: Value) -> Value:
    """Byte `i` of the result is the byte of `b:a` named by nibble `i`; a nibble from 8 up spreads that byte's sign."""

    def twin(_: Machine, a: Any, b: Any, selector: Any) -> Any:
        source = a.view(np.uint32).astype(np.int64) | b.astype(np.int64) << 32
        result = 0
        for i in range(4):
            nibble = selector >> 4 * i
            byte = source >> 8 * (nibble & 7) & 255
            result = result | np.where(nibble & 8, (byte >> 7) * 255, byte) << 8 * i
        return result

    return int_op("prmt.b32 $0, $1, $2, $3;", a, b, selector, twin=twin)


def mask_above(values: Sequence[Value], bar: Value, first_bit: int, mask: Value) -> Value:
    """Sets bit `first_bit + i` of `mask`, which must be clear, where `values[i] > bar`. Two instructions a value."""
    steps = "".join(f"setp.gt.s32 p, ${i + 3}, $1; @p add.u32 m, m, {1 << first_bit + i};" for i in range(len(values)))

    def twin(_: Machine, bar: Any, mask: Any, *values: Any) -> Any:
        return mask + sum((x > bar).astype(np.int64) << first_bit + i for i, x in enumerate(values))

    asm = f"{{.reg .pred p; .reg .b32 m; mov.b32 m, $2; {steps} mov.b32 $0, m;}}"
    return int_op(asm, bar, mask, *values, twin=twin)


# ---- Warp collectives. All 32 threads of a warp must reach them together.


def shuffle(x: Value, lane: Value) -> Value:
    """`x` of the given lane, taken modulo 32."""

    def twin(m: Machine, x: Any, lane: Any) -> Any:
        return np.take_along_axis(m.by_warp(x), m.by_warp(lane & 31), 1).ravel()

    return int_op("shfl.sync.idx.b32 $0, $1, $2, 31, -1;", x, lane, twin=twin, pure=False)


def warp_index(thread: Value) -> Value:
    """Passed through a shuffle, which shows the assembler that branches on it do not split a warp."""
    return shuffle(thread >> 5, 0)


def shuffle_xor(x: Value, distance: int) -> Value:
    """`x` of lane `lane ^ distance`."""
    asm = f"shfl.sync.bfly.b32 $0, $1, {distance}, 31, -1;"
    return int_op(asm, x, twin=lambda m, x: m.by_warp(x)[:, np.arange(32) ^ distance].ravel(), pure=False)


def warp_reduce(operation: Reduction, x: Value) -> Value:
    """Keep it out of short branches: ptxas 13.0 may turn one into a predicate, and give this the wrong predicate."""
    name, ufunc = REDUCTIONS[operation]
    asm = f"redux.sync.{name} $0, $1, -1;"
    return int_op(asm, x, twin=lambda m, x: ufunc.reduce(m.by_warp(x), 1).repeat(32), pure=False)


def warp_count(condition: Value) -> Value:
    """How many lanes hold true."""
    asm = "{.reg .b32 v; vote.sync.ballot.b32 v, $1, -1; popc.b32 $0, v;}"
    return int_op(asm, condition, twin=lambda m, x: m.by_warp(x).sum(1).repeat(32), pure=False)


def warp_ballot(condition: Value) -> Value:
    """A bit for each lane that holds true."""

    def twin(m: Machine, x: Any) -> Any:
        return (m.by_warp(x) @ (1 << np.arange(32))).repeat(32)

    return int_op("vote.sync.ballot.b32 $0, $1, -1;", condition, twin=twin, pure=False)


def warp_scan(x: Value) -> Value:
    """The sum of `x` over this lane and all lower ones."""
    steps = "".join(f"shfl.sync.up.b32 t|p, s, {1 << i}, 0, -1; @p add.s32 s, s, t;" for i in range(5))
    asm = f"{{.reg .pred p; .reg .b32 s, t; mov.b32 s, $1; {steps} mov.b32 $0, s;}}"
    return int_op(asm, x, twin=lambda m, x: m.by_warp(x).cumsum(1).ravel(), pure=False)


# ---- Barriers


def sync_warp() -> None:
    ptx("bar.warp.sync -1;", twin=Machine.sync_warp)


def sync_block() -> None:
    ptx("bar.sync 0;", twin=Machine.sync_block)


def sync_cluster() -> None:
    """A barrier after which blocks may read what the others wrote to their own shared memory.

    The restricted fences spare it the wait for global stores that a releasing barrier has.
    """
    ptx(
        "fence.release.sync_restrict::shared::cta.cluster; barrier.cluster.arrive.relaxed.aligned;"
        "barrier.cluster.wait.aligned;",
        twin=Machine.sync_cluster,
    )


def await_previous_kernel() -> None:
    """A kernel may start while its predecessor runs, and until it calls this may use global memory only for hints.

    Once every block has passed it or ended, the next kernel may start in turn.
    """
    if traced_for.get() >= (9, 0):
        plgpu.griddepcontrol_wait()
        plgpu.griddepcontrol_launch_dependents()
