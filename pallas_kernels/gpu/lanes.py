"""Per-thread control flow, integer arithmetic, warp collectives and barriers."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Literal, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpu.devices import traced_for
from pallas_kernels.gpu.machine import Machine
from pallas_kernels.gpu.ptx import Value, int_op, ptx
from pallas_kernels.gpu.ptx import i32 as i32

INT_MIN, INT_MAX = -(2**31), 2**31 - 1
ZERO: Value = i32(0)
"""With its type, as the first carry of a loop needs."""

LOW_HALVES, HIGH_HALVES = 0x5410, 0x7632
"""Selectors for `permute_bytes(a, b, ...)`, with which the result is that half of `a`, and above it that of `b`."""

type Reduction = Literal["add", "max", "or"]
REDUCTIONS: dict[str, tuple[str, np.ufunc]] = {
    "add": ("add.u32", np.add),
    "max": ("max.s32", np.maximum),
    "or": ("or.b32", np.bitwise_or),
}

_WHOLE_WARP = -1
"""The mask of the lanes that take part in a collective."""
_LAST_LANE = 31

# ---- Control flow. Unlike `jnp`'s, these trace to one equation each, which halves compile time.


def pick(condition: Value, a: Value, b: Value) -> Value:
    """`a if condition else b`. Both are computed."""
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

    def turn(state: tuple[jax.Array, T]) -> tuple[jax.Array, T]:
        i, carry = state
        return i + step, body(i, carry)

    _, last = lax.while_loop(lambda state: state[0] < stop, turn, (i32(start), carry))
    return last


def for_each(start: Value, stop: Value, step: Value = 1) -> Callable[[Callable[[Value], None]], None]:
    """`repeat` without a carry, as a decorator."""
    return lambda body: repeat(start, stop, step, lambda i, _: body(i), None)


# ---- Integers


def thread_index() -> Value:
    return int_op("mov.u32 $out, %tid.x;", twin=lambda machine: machine.thread_index)


def shift_right(x: Value, bits: Value) -> Value:
    """Shifts in zeros, where `>>` copies the sign."""
    return lax.shift_right_logical(i32(x), i32(bits))


def high_half(x: Value) -> Value:
    """`shift_right(x, 16)` as a dot product, for code that keeps the unit for shifts and logic busy."""
    return int_op("dp2a.lo.u32.u32 $out, $x, 0x0100, 0;", x=x, twin=lambda _, x: x.view(np.uint32) >> 16)


def _unsigned(x: Value) -> jax.Array:
    """A conversion, because Mosaic drops a bitcast between integer types and would go on comparing as signed."""
    return cast(jax.Array, np.uint32(x % 2**32)) if isinstance(x, int) else lax.convert_element_type(x, jnp.uint32)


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
    return int_op("popc.b32 $out, $x;", x=x, twin=lambda _, x: np.bitwise_count(x.view(np.uint32)))


def highest_bit(x: Value) -> Value:
    """The position of the highest set bit; -1 for zero."""

    def twin(_: Machine, x: np.ndarray) -> np.ndarray:
        return np.frexp(x.view(np.uint32).astype(np.float64))[1] - 1

    return int_op("bfind.u32 $out, $x;", x=x, twin=twin)


def magnitude(x: Value) -> Value:
    """`abs(x)`, leaving INT_MIN as it is."""
    return int_op("abs.s32 $out, $x;", x=x, twin=lambda _, x: np.abs(x))


def merge_bits(mask: int, ones: Value, zeros: Value) -> Value:
    """Bits of `ones` where `mask` is set and of `zeros` elsewhere, in one instruction."""

    def merged[T: (int, np.ndarray)](_: object, ones: T, zeros: T, mask: T) -> T:
        return ones & mask | zeros & ~mask

    # `lop3` takes a truth table, which is the function of three bytes that hold every combination of three bits.
    table = merged(None, 0b11110000, 0b11001100, 0b10101010)
    return int_op(f"lop3.b32 $out, $ones, $zeros, $mask, {table};", ones=ones, zeros=zeros, mask=mask, twin=merged)


def permute_bytes(a: Value, b: Value, selector: Value) -> Value:
    """Byte `i` of the result is the byte named by nibble `i` of `selector`. A nibble from 8 up spreads its sign.

    bytes of b     bytes of a          selector 0x5410
    7  6  5  4     3  2  1  0    ->    5  4  1  0
    """

    def twin(_: Machine, a: np.ndarray, b: np.ndarray, selector: np.ndarray) -> np.ndarray:
        source = a.view(np.uint32).astype(np.int64) | b.astype(np.int64) << 32
        result = np.zeros_like(source)
        for i in range(4):
            nibble = selector >> 4 * i
            byte = source >> 8 * (nibble & 7) & 255
            result |= np.where(nibble & 8, (byte >> 7) * 255, byte) << 8 * i
        return result

    return int_op("prmt.b32 $out, $a, $b, $selector;", a=a, b=b, selector=selector, twin=twin)


def mask_above(values: Sequence[Value], bar: Value, first_bit: int, mask: Value) -> Value:
    """Sets bit `first_bit + i` of `mask`, which must be clear, where `values[i] > bar`. Two instructions a value."""
    asm = ".reg .pred above; .reg .b32 bits; mov.b32 bits, $mask;"
    for i in range(len(values)):
        asm += f"setp.gt.s32 above, $values[{i}], $bar; @above add.u32 bits, bits, {1 << first_bit + i};"
    asm += "mov.b32 $out, bits;"

    def twin(_: Machine, bar: np.ndarray, mask: np.ndarray, values: Sequence[np.ndarray]) -> np.ndarray:
        return mask + sum((x > bar).astype(np.int64) << first_bit + i for i, x in enumerate(values))

    return int_op(asm, bar=bar, mask=mask, values=values, twin=twin)


# ---- Warp collectives. All 32 threads of a warp must reach them together.


def shuffle(x: Value, lane: Value) -> Value:
    """`x` of the given lane, taken modulo 32."""

    def twin(machine: Machine, x: np.ndarray, lane: np.ndarray) -> np.ndarray:
        return np.take_along_axis(machine.by_warp(x), machine.by_warp(lane & 31), 1).ravel()

    asm = f"shfl.sync.idx.b32 $out, $x, $lane, {_LAST_LANE}, {_WHOLE_WARP};"
    return int_op(asm, x=x, lane=lane, twin=twin, pure=False)


def warp_index(thread: Value) -> Value:
    """Passed through a shuffle, which shows the assembler that branches on it do not split a warp."""
    return shuffle(thread >> 5, 0)


def shuffle_xor(x: Value, distance: int) -> Value:
    """`x` of lane `lane ^ distance`."""

    def twin(machine: Machine, x: np.ndarray) -> np.ndarray:
        return machine.by_warp(x)[:, np.arange(32) ^ distance].ravel()

    return int_op(f"shfl.sync.bfly.b32 $out, $x, {distance}, {_LAST_LANE}, {_WHOLE_WARP};", x=x, twin=twin, pure=False)


def among(count: int) -> list[int]:
    """The distances at which each `count` neighbouring lanes meet."""
    return [1 << bit for bit in range(count.bit_length() - 1)]


WITHIN_QUADS, BETWEEN_QUADS = (1, 2), (4, 8, 16)


def across(distances: Iterable[int], combine: Callable[[Value, Value], Value], x: Value) -> Value:
    """Combines `x` with that of the lane at each distance in turn, so that all those lanes have the result."""
    for distance in distances:
        x = combine(x, shuffle_xor(x, distance))
    return x


def warp_reduce(operation: Reduction, x: Value) -> Value:
    """Keep it out of short branches: ptxas 13.0 may turn one into a predicate, and give this the wrong predicate."""
    name, ufunc = REDUCTIONS[operation]

    def twin(machine: Machine, x: np.ndarray) -> np.ndarray:
        return ufunc.reduce(machine.by_warp(x), 1).repeat(32)

    return int_op(f"redux.sync.{name} $out, $x, {_WHOLE_WARP};", x=x, twin=twin, pure=False)


def warp_count(condition: Value) -> Value:
    """How many lanes hold true."""

    def twin(machine: Machine, condition: np.ndarray) -> np.ndarray:
        return machine.by_warp(condition).sum(1).repeat(32)

    asm = f".reg .b32 votes; vote.sync.ballot.b32 votes, $condition, {_WHOLE_WARP}; popc.b32 $out, votes;"
    return int_op(asm, condition=condition, twin=twin, pure=False)


def warp_ballot(condition: Value) -> Value:
    """A bit for each lane that holds true."""

    def twin(machine: Machine, condition: np.ndarray) -> np.ndarray:
        return (machine.by_warp(condition) @ (1 << np.arange(32))).repeat(32)

    return int_op(f"vote.sync.ballot.b32 $out, $condition, {_WHOLE_WARP};", condition=condition, twin=twin, pure=False)


def warp_scan(x: Value) -> Value:
    """The sum of `x` over this lane and all lower ones."""
    asm = ".reg .pred exists; .reg .b32 sum, lower; mov.b32 sum, $x;"
    for distance in (1, 2, 4, 8, 16):
        asm += f"shfl.sync.up.b32 lower|exists, sum, {distance}, 0, {_WHOLE_WARP}; @exists add.s32 sum, sum, lower;"
    asm += "mov.b32 $out, sum;"
    return int_op(asm, x=x, twin=lambda machine, x: machine.by_warp(x).cumsum(1).ravel(), pure=False)


# ---- Barriers


def sync_warp() -> None:
    ptx(f"bar.warp.sync {_WHOLE_WARP};", twin=Machine.sync_warp)


def sync_cta() -> None:
    ptx("bar.sync 0;", twin=Machine.sync_cta)


sync_block = sync_cta
"""Its name in the first release."""


def all_of(threads: int, barrier: Value, condition: Value) -> Value:
    """A barrier of so many consecutive threads, which says whether all of them hold true.

    A CTA has 16 barriers, and `sync_cta` uses number 0. Groups that may meet at the same time need one each.
    """

    def twin(machine: Machine, barrier: np.ndarray, condition: np.ndarray) -> np.ndarray:
        machine.sync(threads)
        return condition.reshape(-1, threads).all(1).repeat(threads)

    # The vote changes nothing, but shows the assembler that branches on the result do not split a warp.
    asm = f".reg .pred all; bar.red.and.pred all, $barrier, {threads}, $condition;"
    asm += f"vote.sync.all.pred $out, all, {_WHOLE_WARP};"
    return ptx(asm, barrier=barrier, condition=condition, outs=[jnp.bool_], twin=twin)[0]


def sync_cluster() -> None:
    """A barrier after which CTAs may read what the others wrote to their own shared memory.

    The restricted fences spare it the wait for global stores that a releasing barrier has.
    """
    ptx(
        "fence.release.sync_restrict::shared::cta.cluster; barrier.cluster.arrive.relaxed.aligned;"
        "barrier.cluster.wait.aligned;",
        twin=Machine.sync_cluster,
    )


def leave_cluster() -> None:
    """Says that this thread will read no other CTA's shared memory again. `await_cluster` must follow."""
    ptx("barrier.cluster.arrive.relaxed.aligned;", twin=lambda machine: machine.require_together(32))


def await_cluster() -> None:
    """Waits until all have left the cluster, since no CTA may exit while another reads its shared memory."""
    ptx("barrier.cluster.wait.aligned;", twin=Machine.sync_cluster)


def await_previous_kernel() -> None:
    """A kernel may start while its predecessor runs, and until it calls this may use global memory only for hints.

    Once every CTA has passed it or ended, the next kernel may start in turn.
    """
    if traced_for.get() >= (9, 0):
        plgpu.griddepcontrol_wait()
        plgpu.griddepcontrol_launch_dependents()


def admit_next_kernel() -> None:
    """For a kernel that puts its wait off. Its predecessor must have admitted it only after waiting itself."""
    if traced_for.get() >= (9, 0):
        plgpu.griddepcontrol_launch_dependents()
