"""Per-thread loads and stores: global memory through 64-bit pointers, and shared memory by word."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from pallas_kernels.gpu import lanes
from pallas_kernels.gpu.machine import Machine
from pallas_kernels.gpu.ptx import Value, int_op, ptx, signed, vector

_SUFFIXES = {1: "u8", 2: "u16", 4: "b32", 8: "v2.b32", 16: "v4.b32"}
"""The PTX type of an access of so many bytes."""

_JOIN = ".reg .b64 address; mov.b64 address, $pointer;"
"""Opens a statement that needs a `Pointer`'s two words as one register."""

EVICT_FIRST, EVICT_LAST = 0x12F0 << 48, 0x14F0 << 48
"""Policies for L2, as `createpolicy.fractional` gives them."""

type _Arrays = Sequence[np.ndarray]


def _joined(pointer: _Arrays) -> np.ndarray:
    """The twin of `_JOIN`."""
    low, high = pointer
    return low.view(np.uint32).astype(np.int64) | high.astype(np.int64) << 32


def _hinted(policy: int | None) -> tuple[str, str]:
    """An access's qualifier, and its last operand."""
    return (".L2::cache_hint", f", {policy}") if policy else ("", "")


def pack(pieces: list[Value], size: int) -> list[Value]:
    """The words that hold consecutive pieces of `size` bytes, each loaded on its own."""
    if size > 2:
        return pieces
    return pack([low | high << 8 * size for low, high in zip(pieces[::2], pieces[1::2], strict=True)], 2 * size)


def saturate(low: Value, high: Value) -> Value:
    """The int32 nearest to an int64. One that fits has a high word which only repeats the low word's sign."""
    return lanes.pick(high == low >> 31, low, (high >> 31) ^ lanes.INT_MAX)


class Pointer(NamedTuple):
    """An address in global memory, as two words so that JAX's 32-bit mode can carry it."""

    low: Value
    high: Value

    @staticmethod
    def either(condition: Value, a: "Pointer", b: "Pointer") -> "Pointer":
        return Pointer(*(lanes.pick(condition, x, y) for x, y in zip(a, b, strict=True)))

    def advance(self, index: Value, stride: Value = 1) -> "Pointer":
        """The address `index * stride` bytes on, computed in 64 bits. Only a static stride may exceed 31 bits."""
        if isinstance(stride, int) and stride != signed(stride):
            carry = (stride - signed(stride)) >> 32
            return Pointer(self.low, self.high + index * carry).advance(index, signed(stride))

        def twin(_: Machine, pointer: _Arrays, index: np.ndarray, stride: np.ndarray) -> _Arrays:
            address = _joined(pointer) + index.astype(np.int64) * stride
            return address, address >> 32

        asm = f"{_JOIN} mad.wide.s32 address, $index, $stride, address; mov.b64 $out, address;"
        return Pointer(*ptx(asm, pointer=self, index=index, stride=stride, outs=[jnp.int32] * 2, twin=twin, pure=True))

    def load(
        self, size: int, *, offset: int = 0, where: Value = True, other: Value | None = None, policy: int | None = None
    ) -> list[Value]:
        """`size` aligned bytes as words, zero-extended if fewer than four.

        Threads for which `where` is false read nothing and get `other` in each word, or anything if that is None.
        Within a loop give it a value, or the assembler keeps the registers all the way round.
        """
        words, defaults = [f"word{i}" for i in range(max(size // 4, 1))], [] if other is None else [other]
        asm = f"{_JOIN} .reg .b32 word<4>;"
        asm += "".join(f"mov.b32 {word}, $defaults;" for word in words if defaults)
        hint, operand = _hinted(policy)
        asm += f"@$where ld.global{hint}.{_SUFFIXES[size]} {vector(words)}, [address+{offset}]{operand};"
        asm += "".join(f"mov.b32 $out[{i}], {word};" for i, word in enumerate(words))

        def twin(machine: Machine, pointer: _Arrays, where: np.ndarray, defaults: _Arrays) -> _Arrays:
            loaded = machine.load(_joined(pointer) + offset, size, where)
            return [np.where(where, word, defaults[0]) for word in loaded] if defaults else loaded

        return ptx(asm, pointer=self, where=where, defaults=defaults, outs=[jnp.int32] * len(words), twin=twin)

    def load_in_pieces(
        self, size: int, alignment: int, *, where: Value = True, other: int | None = None
    ) -> list[Value]:
        """`load`, from an address that is known only to be a multiple of `alignment`, which is at least 2."""
        piece = min(size, alignment)
        pieces = (self.load(piece, offset=offset, where=where, other=other) for offset in range(0, size, piece))
        return pack([word for words in pieces for word in words], piece)

    def prefetch(self, *, offset: int = 0, where: Value = True) -> None:
        """Starts bringing a line into L2. That is coherent, so it may precede `await_previous_kernel`."""

        def twin(machine: Machine, pointer: _Arrays, where: np.ndarray) -> None:
            machine.load(_joined(pointer) + offset, 1, where)

        ptx(f"{_JOIN} @$where prefetch.global.L2 [address+{offset}];", pointer=self, where=where, twin=twin)

    def store(
        self, size: int, words: Sequence[Value], *, offset: int = 0, where: Value = True, policy: int | None = None
    ) -> None:
        def twin(machine: Machine, pointer: _Arrays, where: np.ndarray, words: _Arrays) -> None:
            machine.store(_joined(pointer) + offset, size, where, words)

        hint, operand = _hinted(policy)
        asm = f"{_JOIN} @$where st.global{hint}.{_SUFFIXES[size]} [address+{offset}], $words{operand};"
        ptx(asm, pointer=self, where=where, words=words, twin=twin)


class Global:
    """A kernel's view of an array. Sizes and strides (in bytes) are ints or traced values."""

    def __init__(
        self, base: Pointer, dtype: np.dtype, shape: tuple[Value, ...], strides: tuple[Value, ...], aligned: bool
    ) -> None:
        self.base, self.dtype, self.shape, self.strides, self._aligned = base, dtype, shape, strides, aligned

    @property
    def aligned(self) -> bool:
        """The last axis is contiguous, and each run of it starts on a multiple of 16 bytes."""
        return self._aligned

    def at(self, *indices: Value) -> Pointer:
        pointer = self.base
        for index, stride in zip(indices, self.strides, strict=False):
            pointer = pointer.advance(index, stride)
        return pointer

    def __getitem__(self, index: Value) -> "Global":
        return Global(self.at(index), self.dtype, self.shape[1:], self.strides[1:], self.aligned)

    def run(self, first: Value, count: Value) -> "Global":
        """`count` indices of the first axis, from `first` on."""
        return Global(self.at(first), self.dtype, (count, *self.shape[1:]), self.strides, self.aligned)

    def with_axis(self, axis: int) -> "Global":
        """The same elements, with a new axis of size 1."""
        shape, strides = ((*x[:axis], new, *x[axis:]) for x, new in ((self.shape, 1), (self.strides, 0)))
        return Global(self.base, self.dtype, shape, strides, self.aligned)

    def words(self, first: Value, count: int, *, where: Value = True) -> list[Value]:
        """`count` elements of a vector from a multiple of `count` on, packed; zeros unless `where`."""
        size, pointer = self.dtype.itemsize, self.at(first)
        if self.aligned:
            step = min(count * size, 16)
            return [w for i in range(0, count * size, step) for w in pointer.load(step, offset=i, where=where, other=0)]
        (stride,) = self.strides
        assert isinstance(stride, int), "only an array of indices has a last stride that is not known at compile time"
        offsets = [i * stride for i in range(count)]
        return pack([pointer.load(size, offset=offset, where=where, other=0)[0] for offset in offsets], size)

    def integer(self, *indices: Value, where: Value = True, other: int = -1) -> Value:
        """One int32 or int64 element, the latter saturated to int32. `other` must be 0 or -1."""
        low, *high = self.at(*indices).load(self.dtype.itemsize, where=where, other=other)
        return saturate(low, high[0]) if high else low


@dataclasses.dataclass(frozen=True)
class Shared:
    """An array of words in the CTA's shared memory."""

    address: Value

    def __add__(self, words: Value) -> "Shared":
        return Shared(self.address + words * 4)

    def load(self, index: Value, count: int = 1, *, member: Value | None = None, afresh: bool = False) -> list[Value]:
        """`count` aligned words from this CTA, or from another `member` of the cluster.

        `afresh` stops the assembler from keeping them in registers for a later load of the same words.
        """
        suffix, members = _SUFFIXES[4 * count], [] if member is None else [member]
        if members:
            asm = ".reg .b32 remote; mapa.shared::cluster.u32 remote, $address, $member;"
            asm += f"ld.shared::cluster.{suffix} $out, [remote];"
        else:
            asm = f"ld{'.volatile' * afresh}.shared.{suffix} $out, [$address];"

        def twin(machine: Machine, address: np.ndarray, member: _Arrays) -> _Arrays:
            return machine.shared.read(machine.active, address, count, *member)

        return ptx(asm, address=(self + index).address, member=members, outs=[jnp.int32] * count, twin=twin)

    def load_byte(self, byte: Value) -> Value:
        def twin(machine: Machine, address: np.ndarray) -> np.ndarray:
            (word,) = machine.shared.read(machine.active, address & -4)
            return word >> 8 * (address & 3) & 255

        return int_op("ld.shared.u8 $out, [$address];", address=self.address + byte, twin=twin, pure=False)

    def copy_from(self, index: Value, source: Pointer, size: int, *, offset: int = 0, where: Value = True) -> None:
        """Starts copying 4, 8 or 16 aligned bytes. They have arrived once `await_copies` has covered their set."""

        def twin(machine: Machine, target: np.ndarray, pointer: _Arrays, where: np.ndarray) -> None:
            machine.start_copy(target, machine.load(_joined(pointer) + offset, size, where), where)

        kind = "cg.shared.global.L2::128B" if size == 16 else "ca.shared.global"  # Only 16 bytes can bypass L1.
        asm = f"{_JOIN} @$where cp.async.{kind} [$target], [address+{offset}], {size};"
        ptx(asm, target=(self + index).address, pointer=source, where=where, twin=twin)

    def store(self, index: Value, *words: Value, where: Value = True) -> None:
        def twin(machine: Machine, address: np.ndarray, where: np.ndarray, words: _Arrays) -> None:
            machine.shared.write(machine.active & where, address, words)

        asm = f"@$where st.shared.{_SUFFIXES[4 * len(words)]} [$address], $words;"
        ptx(asm, address=(self + index).address, where=where, words=words, twin=twin)

    def update(self, operation: lanes.Reduction, index: Value, word: Value, *, where: Value = True) -> None:
        """An atomic read-modify-write."""
        name, ufunc = lanes.REDUCTIONS[operation]

        def twin(machine: Machine, address: np.ndarray, where: np.ndarray, word: np.ndarray) -> None:
            machine.shared.write(machine.active & where, address, [word], ufunc)

        asm = f"@$where red.shared.{name} [$address], $word;"
        ptx(asm, address=(self + index).address, where=where, word=word, twin=twin)

    def exchange(self, word: Value, *, where: Value) -> Value:
        """Atomically replaces the first word, and returns what it was; -1 unless `where`."""

        def twin(machine: Machine, address: np.ndarray, where: np.ndarray, word: np.ndarray) -> np.ndarray:
            return machine.shared.exchange(machine.active & where, address, word)

        asm = ".reg .b32 old; mov.b32 old, -1; @$where atom.shared.exch.b32 old, [$address], $word; mov.b32 $out, old;"
        return int_op(asm, address=self.address, where=where, word=word, twin=twin, pure=False)


def commit_copies() -> None:
    """Makes a set of the copies that this thread has started since the last one."""
    ptx("cp.async.commit_group;", twin=Machine.commit_copies)


def await_copies(pending: int) -> None:
    """Waits until no more than this thread's newest `pending` sets are under way."""
    ptx(f"cp.async.wait_group {pending};", twin=lambda machine: machine.await_copies(pending))
