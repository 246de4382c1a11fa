"""Per-thread loads and stores: global memory through 64-bit pointers, and shared memory by word."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from pallas_kernels.gpu import lanes
from pallas_kernels.gpu.machine import Machine
from pallas_kernels.gpu.ptx import Value, ptx, signed


def _registers(first: int, count: int) -> str:
    names = ", ".join(f"${first + i}" for i in range(count))
    return names if count == 1 else f"{{{names}}}"


def _access(size: int) -> tuple[int, str]:
    """The number of registers and the PTX type suffix of an access of `size` bytes."""
    return max(size // 4, 1), {1: "u8", 2: "u16", 4: "b32", 8: "v2.b32", 16: "v4.b32"}[size]


def _join(low: Any, high: Any) -> Any:
    return low.view(np.uint32).astype(np.int64) | high.astype(np.int64) << 32


def pack(pieces: list[Value], size: int) -> list[Value]:
    """The words that hold consecutive pieces, each loaded on its own, of two bytes or more."""
    return pieces if size > 2 else [low | high << 16 for low, high in zip(pieces[::2], pieces[1::2], strict=True)]


def saturate(low: Value, high: Value) -> Value:
    """The int32 nearest to an int64."""
    return lanes.pick(high == low >> 31, low, (high >> 31) ^ lanes.INT_MAX)


class Pointer(NamedTuple):
    """An address in global memory, as two words so that JAX's 32-bit mode can carry it."""

    low: Value
    high: Value

    def advance(self, index: Value, stride: Value = 1) -> "Pointer":
        """The address `index * stride` bytes on, computed in 64 bits. Only a static stride may exceed 31 bits."""
        if isinstance(stride, int) and stride != signed(stride):
            carry = (stride - signed(stride)) >> 32
            return Pointer(self.low, self.high + index * carry).advance(index, signed(stride))

        def twin(_: Machine, low: Any, high: Any, index: Any, stride: Any) -> Any:
            address = _join(low, high) + index.astype(np.int64) * stride
            return address, address >> 32

        asm = "{.reg .b64 a; mov.b64 a, {$2, $3}; mad.wide.s32 a, $4, $5, a; mov.b64 {$0, $1}, a;}"
        return Pointer(*ptx(asm, *self, index, stride, outs=[jnp.int32] * 2, twin=twin, pure=True))

    def load(self, size: int, *, offset: int = 0, where: Value = True, other: Value = None) -> list[Value]:
        """`size` aligned bytes as words, zero-extended if fewer than four.

        Threads for which `where` is false read nothing and get `other` in each word, or anything if that is None.
        """
        count, suffix = _access(size)
        defaults = [] if other is None else [other]
        preset = "".join(f"mov.b32 v{i}, ${count + 3};" for i in range(count) if defaults)
        targets = "{" + ", ".join(f"v{i}" for i in range(count)) + "}"
        asm = (
            f"{{.reg .b64 a; .reg .b32 v<4>; mov.b64 a, {_registers(count, 2)}; {preset}"
            f"@${count + 2} ld.global.{suffix} {targets}, [a+{offset}];"
            + "".join(f"mov.b32 ${i}, v{i};" for i in range(count))
            + "}"
        )

        def twin(m: Machine, low: Any, high: Any, where: Any, *other: Any) -> Any:
            words = m.load(_join(low, high) + offset, size, where)
            return [np.where(where, word, *other) for word in words] if other else words

        return ptx(asm, *self, where, *defaults, outs=[jnp.int32] * count, twin=twin)

    def load_in_pieces(self, size: int, alignment: int, *, where: Value = True) -> list[Value]:
        """`load`, from an address that is known only to be a multiple of `alignment`, which is at least 2."""
        piece = min(size, alignment)
        words = [word for offset in range(0, size, piece) for word in self.load(piece, offset=offset, where=where)]
        return pack(words, piece)

    def prefetch(self, *, offset: int = 0, where: Value = True) -> None:
        """Starts bringing a line into L2. That is coherent, so it may precede `await_previous_kernel`."""

        def twin(m: Machine, low: Any, high: Any, where: Any) -> None:
            m.load(_join(low, high) + offset, 1, where)

        ptx(f"{{.reg .b64 a; mov.b64 a, {{$0, $1}}; @$2 prefetch.global.L2 [a+{offset}];}}", *self, where, twin=twin)

    def store(self, size: int, words: Sequence[Value], *, offset: int = 0, where: Value = True) -> None:
        count, suffix = _access(size)
        asm = f"{{.reg .b64 a; mov.b64 a, {{$0, $1}}; @$2 st.global.{suffix} [a+{offset}], {_registers(3, count)};}}"

        def twin(m: Machine, low: Any, high: Any, where: Any, *words: Any) -> None:
            m.store(_join(low, high) + offset, size, where, words)

        ptx(asm, *self, where, *words, twin=twin)


@dataclasses.dataclass(frozen=True)
class Global:
    """A kernel's view of an array. Sizes and strides (in bytes) are ints or traced values."""

    base: Pointer
    dtype: np.dtype
    shape: tuple[Value, ...]
    strides: tuple[Value, ...]
    aligned: bool
    """The last axis is contiguous, and each run of it starts on a multiple of 16 bytes."""

    def at(self, *indices: Value) -> Pointer:
        pointer = self.base
        for index, stride in zip(indices, self.strides, strict=False):
            pointer = pointer.advance(index, stride)
        return pointer

    def __getitem__(self, index: Value) -> "Global":
        return Global(self.at(index), self.dtype, self.shape[1:], self.strides[1:], self.aligned)

    def with_axis(self, axis: int) -> "Global":
        """The same elements, with a new axis of size 1."""
        shape, strides = ((*x[:axis], new, *x[axis:]) for x, new in ((self.shape, 1), (self.strides, 0)))
        return dataclasses.replace(self, shape=shape, strides=strides)

    def words(self, first: Value, count: int, *, where: Value = True) -> list[Value]:
        """`count` elements of a vector from a multiple of `count` on, packed; zeros unless `where`."""
        size, pointer = self.dtype.itemsize, self.at(first)
        if self.aligned:
            step = min(count * size, 16)
            return [w for i in range(0, count * size, step) for w in pointer.load(step, offset=i, where=where, other=0)]
        return pack(
            [pointer.load(size, offset=i * self.strides[0], where=where, other=0)[0] for i in range(count)], size
        )

    def integer(self, *indices: Value, where: Value = True, other: int = -1) -> Value:
        """One int32 or int64 element, the latter saturated to int32. `other` must be 0 or -1."""
        low, *high = self.at(*indices).load(self.dtype.itemsize, where=where, other=other)
        return saturate(low, high[0]) if high else low


@dataclasses.dataclass(frozen=True)
class Shared:
    """An array of words in the block's shared memory."""

    address: Value

    def __add__(self, words: Value) -> "Shared":
        return Shared(self.address + words * 4)

    def load(self, index: Value, count: int = 1, *, rank: Value = None, afresh: bool = False) -> list[Value]:
        """`count` aligned words from this block, or from block `rank` of the cluster.

        `afresh` stops the assembler from keeping them in registers for a later load of the same words.
        """
        suffix, targets = _access(4 * count)[1], _registers(0, count)
        if rank is None:
            asm, ranks = f"ld{'.volatile' * afresh}.shared.{suffix} {targets}, [${count}];", []
        else:
            remote = f"mapa.shared::cluster.u32 a, ${count}, ${count + 1}"
            asm, ranks = f"{{.reg .b32 a; {remote}; ld.shared::cluster.{suffix} {targets}, [a];}}", [rank]

        def twin(m: Machine, address: Any, *rank: Any) -> Any:
            return [m.shared.read(m.active, address + 4 * i, *rank) for i in range(count)]

        return ptx(asm, (self + index).address, *ranks, outs=[jnp.int32] * count, twin=twin)

    def load_byte(self, byte: Value) -> Value:
        def twin(m: Machine, address: Any) -> Any:
            return m.shared.read(m.active, address & -4) >> 8 * (address & 3) & 255

        return ptx("ld.shared.u8 $0, [$1];", self.address + byte, outs=[jnp.int32], twin=twin)[0]

    def copy_from(self, index: Value, source: Pointer, size: int, *, offset: int = 0, where: Value = True) -> None:
        """Starts copying 4, 8 or 16 aligned bytes. They have arrived once `await_copies` has covered their group."""

        def twin(m: Machine, address: Any, low: Any, high: Any, where: Any) -> None:
            m.start_copy(address, m.load(_join(low, high) + offset, size, where), where)

        kind = "cg.shared.global.L2::128B" if size == 16 else "ca.shared.global"
        asm = f"{{.reg .b64 a; mov.b64 a, {{$1, $2}}; @$3 cp.async.{kind} [$0], [a+{offset}], {size};}}"
        ptx(asm, (self + index).address, *source, where, twin=twin)

    def store(self, index: Value, *words: Value, where: Value = True) -> None:
        def twin(m: Machine, address: Any, where: Any, *words: Any) -> None:
            for i, word in enumerate(words):
                m.shared.write(m.active & where, address + 4 * i, word)

        asm = f"@$1 st.shared.{_access(4 * len(words))[1]} [$0], {_registers(2, len(words))};"
        ptx(asm, (self + index).address, where, *words, twin=twin)

    def update(self, operation: lanes.Reduction, index: Value, word: Value, *, where: Value = True) -> None:
        """An atomic read-modify-write."""
        name, ufunc = lanes.REDUCTIONS[operation]

        def twin(m: Machine, address: Any, where: Any, word: Any) -> None:
            m.shared.write(m.active & where, address, word, ufunc)

        ptx(f"@$1 red.shared.{name} [$0], $2;", (self + index).address, where, word, twin=twin)

    def exchange(self, word: Value, *, where: Value) -> Value:
        """Atomically replaces the first word, and returns what it was; -1 unless `where`."""

        def twin(m: Machine, address: Any, where: Any, word: Any) -> Any:
            return m.shared.exchange(m.active & where, address, word)

        asm = "{.reg .b32 v; mov.b32 v, -1; @$2 atom.shared.exch.b32 v, [$1], $3; mov.b32 $0, v;}"
        return ptx(asm, self.address, where, word, outs=[jnp.int32], twin=twin)[0]


def commit_copies() -> None:
    """Makes a group of the copies that this thread has started since the last one."""
    ptx("cp.async.commit_group;", twin=Machine.commit_copies)


def await_copies(pending: int) -> None:
    """Waits until no more than this thread's newest `pending` groups are under way."""
    ptx(f"cp.async.wait_group {pending};", twin=lambda m: m.await_copies(pending))
