"""Tensor-core products on operands held in each thread's registers.

A warp holds 16 rows of the left operand, and of the result. Four neighbouring lanes, a "quad", hold two of those rows:
a "top" and a "bottom". Of every eight columns, an "octet", each lane has two. Lane `4 * g + c` has:

                   octet 0                  octet 1
                   c=0   c=1   c=2   c=3    c=0   ...
    row g          0 1   2 3   4 5   6 7    8 9          top[0], top[1], ...
    row g + 8      0 1   2 3   4 5   6 7    8 9          bottom[0], bottom[1], ...

Two columns are one pair of an operand, or two float32 values of a result. One instruction takes two octets.
In an 8-bit operand the same word holds four columns, so an "octet" is then sixteen.
"""

import itertools
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from pallas_kernels.gpu import lanes, packed
from pallas_kernels.gpu.devices import traced_for
from pallas_kernels.gpu.machine import Machine
from pallas_kernels.gpu.memory import Shared
from pallas_kernels.gpu.ptx import Value, ptx, vector

_BF16, INT8, E4M3 = map(np.dtype, (jnp.bfloat16, np.int8, jnp.float8_e4m3fn))
_BF16_ONES = 0x3F803F80

_SUMS = vector([f"sum{i}" for i in range(4)])
_CLEAR_SUMS = "".join(f"mov.b32 sum{i}, 0;" for i in range(4))

type _Arrays = Sequence[np.ndarray]


def _left_operand(octet: int) -> str:
    """Two octets of the operands `top` and `bottom`, in the order in which an instruction takes them."""
    return vector([f"${half}[{octet + i}]" for i in (0, 1) for half in ("top", "bottom")])


def _add_product(kind: str, octet: int, right: Sequence[str]) -> str:
    return (
        f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32 "
        f"{_SUMS}, {_left_operand(octet)}, {vector(right)}, {_SUMS};"
    )


def _kind(dtype: np.dtype) -> str:
    return "f16" if dtype == np.float16 else "bf16"


def _unpack(words: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return packed.unpack_pair(words) if dtype == _BF16 else words[..., None].view(dtype).astype(np.float64)


def _rows(machine: Machine, pairs: _Arrays, dtype: np.dtype = _BF16) -> np.ndarray:
    """For twins: one register for each octet, as float64 `[warps, 8, columns]`."""
    by_octet = np.stack([machine.by_warp(pair).reshape(-1, 8, 4) for pair in pairs], 2)
    return _unpack(by_octet, dtype).reshape(len(by_octet), 8, -1)


def _bits(products: np.ndarray, operands: np.dtype = _BF16) -> np.ndarray:
    return products.astype(np.int32 if operands == INT8 else np.float32).view(np.int32)


def dot(top: Sequence[Value], bottom: Sequence[Value], right: Sequence[Value], dtype: np.dtype) -> list[list[Value]]:
    """A warp's `left @ right.T` for eight rows of `right`, held like `top`: the bits of the top and bottom results."""
    asm = f".reg .b32 sum<4>; {_CLEAR_SUMS}"
    for octet in range(0, len(top), 2):
        asm += _add_product(_kind(dtype), octet, [f"$right[{octet}]", f"$right[{octet + 1}]"])
    asm += "".join(f"mov.b32 $out[{i}], sum{i};" for i in range(4))

    def twin(machine: Machine, top: _Arrays, bottom: _Arrays, right: _Arrays) -> _Arrays:
        matrix = _rows(machine, right, dtype)
        products = [_bits(_rows(machine, half, dtype) @ matrix.mT).reshape(-1, 2) for half in (top, bottom)]
        return [half[:, i] for half in products for i in (0, 1)]

    results = ptx(asm, top=top, bottom=bottom, right=right, outs=[jnp.int32] * 4, twin=twin)
    return [results[:2], results[2:]]


def _has_wgmma() -> bool:
    return traced_for.get() == (9, 0)


def operand_index(row: Value, octet: Value, pair: Value, depth: int) -> Value:
    """The word of shared memory in which `dot_shared` expects a pair of its right operand `[n, depth]`.

    Every eight rows lie together. Within them, from the slowest index to the fastest:

        for wgmma    octet, row, pair                    as the hardware reads them
        for mma      octet // 4, row, pair, octet % 4    so that a lane loads four octets' pairs at once
    """
    if _has_wgmma():
        return (row >> 3) * (4 * depth) + octet * 32 + (row & 7) * 4 + pair
    return (row >> 3) * (4 * depth) + (octet >> 2) * 128 + (row & 7) * 16 + pair * 4 + (octet & 3)


def publish_operand() -> None:
    """Makes this thread's shared-memory stores visible to the tensor cores; follow it with a barrier of the CTA."""
    if _has_wgmma():
        ptx("fence.proxy.async.shared::cta;", twin=lambda _: None)


def dot_shared(
    top: Sequence[Value], bottom: Sequence[Value], right: Shared, n: int, dtype: np.dtype = _BF16
) -> list[list[Value]]:
    """`left @ right.T` for a warpgroup, as the bits of each thread's float32 top and bottom results.

    8-bit operands need `wgmma`. INT8 gives int32 results, and E4M3 keeps about 14 bits of each sum.
    """
    eight_rows = 32 * len(top)
    if dtype == INT8 and n > 32 and n % 16:  # No instruction has this width.
        most, rest = _wgmma(top, bottom, right, n - 8, dtype), right + (n // 8 - 1) * eight_rows
        return [a + b for a, b in zip(most, _wgmma(top, bottom, rest, 8, dtype), strict=True)]
    if _has_wgmma():
        return _wgmma(top, bottom, right, n, dtype)
    mine = right + 4 * (lanes.thread_index() & 31)
    halves: list[list[Value]] = [[], []]
    for first in range(0, n // 8 * eight_rows, eight_rows):
        pairs = [word for octet in range(0, len(top), 4) for word in mine.load(first + 32 * octet, 4, afresh=True)]
        for half, results in zip(halves, dot(top, bottom, pairs, dtype), strict=True):
            half += results
    return halves


# `wgmma` finds its right operand by a descriptor of two words, whose fields count units of 16 bytes:
#
#            high word              low word
#     bits   13..0                  29..16                13..0
#            to the next 8 rows     to the next octet     address
_OCTET_UNITS = 8 * 16 // 16
"""An octet of eight rows is 128 bytes."""
_NEXT_OCTET_SHIFT = 16
_UNIT_BITS, _ADDRESS_BITS = 4, 14

_BEGIN_WGMMA = (
    ".reg .b32 start, low; .reg .b64 descriptor; .reg .pred overwrite, accumulate;"
    "setp.ne.b32 overwrite, 0, 0; setp.eq.b32 accumulate, 0, 0;"
    f"shr.u32 start, $address, {_UNIT_BITS}; and.b32 start, start, {2**_ADDRESS_BITS - 1};"
    "wgmma.fence.sync.aligned;"
)
_AS_THEY_ARE = ", 1, 1, 0"
"""Negate neither operand, and transpose nothing."""
_EIGHT_BIT_FORMS = {INT8: ("k32.s32.s8.s8", ""), E4M3: ("k32.f32.e4m3.e4m3", ", 1, 1")}
_AWAIT_WGMMA = "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"


def _wgmma(top: Sequence[Value], bottom: Sequence[Value], right: Shared, n: int, dtype: np.dtype) -> list[list[Value]]:
    """It waits for the product at once. A kernel that is to overlap products with other work is written in `tiles`."""
    octets, kind = len(top), _kind(dtype)
    form, options = _EIGHT_BIT_FORMS.get(dtype, (f"k16.f32.{kind}.{kind}", _AS_THEY_ARE))
    asm = _BEGIN_WGMMA
    for octet in range(0, octets, 2):
        asm += (
            f"add.u32 low, start, {(_OCTET_UNITS << _NEXT_OCTET_SHIFT) + octet * _OCTET_UNITS};"
            f"mov.b64 descriptor, {vector(['low', str(_OCTET_UNITS * octets)])};"
            f"wgmma.mma_async.sync.aligned.m64n{n}{form} $out, {_left_operand(octet)}, descriptor,"
            f" {'accumulate' if octet else 'overwrite'}{options};"
        )
    asm += _AWAIT_WGMMA

    def twin(machine: Machine, address: np.ndarray, top: _Arrays, bottom: _Arrays) -> _Arrays:
        machine.require_together(128)
        each = n * octets // 32  # The threads read the right operand between them, so that races are noticed.
        words = machine.shared.read(machine.active, address + 4 * each * (machine.thread_index & 127), each)
        by_row = np.stack(words, 1).reshape(-1, n // 8, octets, 8, 4).swapaxes(2, 3)
        matrix = _unpack(by_row, dtype).reshape(len(by_row), n, -1)
        lefts = (_rows(machine, half, dtype).reshape(len(matrix), 32, -1) for half in (top, bottom))
        halves = [_bits(left @ matrix.mT, dtype).reshape(-1, n // 8, 4, 2) for left in lefts]
        return [half[:, octet, :, i].ravel() for octet in range(n // 8) for half in halves for i in (0, 1)]

    results = ptx(asm, address=right.address, top=top, bottom=bottom, outs=[jnp.int32] * (n // 2), twin=twin)
    return by_half(results)


def by_half(results: Sequence[Value]) -> list[list[Value]]:
    """A `wgmma` leaves, for each octet, the top's two columns and then the bottom's."""
    return [[x for first in range(half, len(results), 4) for x in results[first : first + 2]] for half in (0, 2)]


ONES_WORDS = 32
"""An octet of eight rows."""


def store_ones(ones: Shared, thread: Value) -> None:
    """For `sum_rows`. It takes `publish_operand`, like any right operand."""
    if _has_wgmma():
        ones.store(thread, _BF16_ONES, where=thread < ONES_WORDS)


def sum_rows(matrices: Sequence[Sequence[Sequence[Value]]], ones: Shared | None) -> list[list[Value]]:
    """For a warpgroup's BF16 matrices, each `(top, bottom)`: the float32 sums of both rows, in all four of their lanes.

    They are products with a matrix of ones. Columns are added sixteen at a time in ascending order, which fixes the
    bits. With `ones` in shared memory this is a `wgmma` where there is one. That takes more registers than an `mma`,
    which gives the same bits but waits for other warpgroups' `wgmma` to end.
    """
    top, bottom = (
        [x for half in halves for x in (*half, *[0] * (len(half) % 2))] for halves in zip(*matrices, strict=True)
    )
    count, octets = len(matrices), len(top) // len(matrices)

    def twin(machine: Machine, top: _Arrays, bottom: _Arrays, address: np.ndarray | None = None) -> _Arrays:
        factor = 1.0
        if address is not None:
            machine.require_together(128)
            (words,) = machine.shared.read(machine.active, address + 4 * (machine.thread_index % ONES_WORDS), 1)
            factor = packed.unpack_pair(words[machine.active]).mean()
        halves = [half[first : first + octets] for first in range(0, len(top), octets) for half in (top, bottom)]
        return [(factor * _rows(machine, half).sum(-1) + 0.0).repeat(4) for half in halves]

    outs = [jnp.float32] * (2 * count)
    if ones is not None and _has_wgmma():
        sums = ptx(_sums_by_wgmma(count, octets), top=top, bottom=bottom, address=ones.address, outs=outs, twin=twin)
    else:
        sums = ptx(_sums_by_mma(count, octets), top=top, bottom=bottom, outs=outs, twin=twin)
    return [sums[i : i + 2] for i in range(0, len(sums), 2)]


def _sums_by_mma(count: int, octets: int) -> str:
    asm = f".reg .f32 sum<4>; .reg .b32 ones; mov.b32 ones, {_BF16_ONES:#x};"
    for i in range(count):
        asm += _CLEAR_SUMS
        asm += "".join(_add_product("bf16", i * octets + octet, ["ones", "ones"]) for octet in range(0, octets, 2))
        asm += f"mov.b32 $out[{2 * i}], sum0; mov.b32 $out[{2 * i + 1}], sum2;"
    return asm


def _sums_by_wgmma(count: int, octets: int) -> str:
    """The descriptor's strides are 0, so one octet of ones stands for both."""
    asm = f".reg .f32 same<{2 * count}>; {_BEGIN_WGMMA} mov.b64 descriptor, {vector(['start', '0'])};"
    for octet, i in itertools.product(range(0, octets, 2), range(count)):
        sums = vector([x for half in (2 * i, 2 * i + 1) for x in (f"$out[{half}]", f"same{half}")])
        asm += (
            f"wgmma.mma_async.sync.aligned.m64n8k16.f32.bf16.bf16 {sums}, {_left_operand(i * octets + octet)},"
            f" descriptor, {'accumulate' if octet else 'overwrite'}{_AS_THEY_ARE};"
        )
    return asm + _AWAIT_WGMMA
