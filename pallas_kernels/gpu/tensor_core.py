"""16-bit tensor-core products on operands held in each thread's registers.

A warp holds 16 rows. Lane `4 * g + c` has rows `g` ("top") and `g + 8` ("bottom"); of every eight columns it has
`2 * c` and `2 * c + 1`: one pair of an operand, or two float32 values of a result.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from pallas_kernels.gpu import lanes, packed
from pallas_kernels.gpu.devices import traced_for
from pallas_kernels.gpu.machine import Machine
from pallas_kernels.gpu.memory import Shared
from pallas_kernels.gpu.ptx import Value, ptx

_BF16 = np.dtype(jnp.bfloat16)


def _unpack(words: np.ndarray, half: bool) -> np.ndarray:
    return words[..., None].view(np.float16).astype(np.float64) if half else packed.unpack_pair(words)


def _rows(m: Machine, pairs: Sequence[Any], half: bool = False) -> np.ndarray:
    """For twins: one register per eight columns, of BF16 or else float16, as float64 `[warps, 8, columns]`."""
    values = _unpack(np.stack([m.by_warp(pair) for pair in pairs], 1), half)
    return values.reshape(-1, len(pairs), 8, 8).transpose(0, 2, 1, 3).reshape(len(values), 8, -1)


def dot(top: Sequence[Value], bottom: Sequence[Value], right: Sequence[Value], dtype: np.dtype) -> list[list[Value]]:
    """A warp's `left @ right.T` for eight rows of `right`, held like `top`: the bits of the top and bottom results."""
    groups, half = len(top), dtype == np.float16
    kind, sums = "f16" if half else "bf16", "{s0, s1, s2, s3}"
    asm = "{.reg .b32 s<4>;" + "".join(f"mov.b32 s{i}, 0;" for i in range(4))
    for step in range(0, groups, 2):
        left = ", ".join(f"${4 + part * groups + step + i}" for i in (0, 1) for part in (0, 1))
        columns = ", ".join(f"${4 + 2 * groups + step + i}" for i in (0, 1))
        asm += f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32 {sums}, {{{left}}}, {{{columns}}}, {sums};"
    asm += "".join(f"mov.b32 ${i}, s{i};" for i in range(4)) + "}"

    def twin(m: Machine, *pairs: Any) -> Any:
        *halves, matrix = (_rows(m, pairs[i : i + groups], half) for i in range(0, 3 * groups, groups))
        products = [(x @ matrix.mT).astype(np.float32).view(np.int32).reshape(-1, 2) for x in halves]
        return [x[:, i] for x in products for i in (0, 1)]

    results = ptx(asm, *top, *bottom, *right, outs=[jnp.int32] * 4, twin=twin)
    return [results[:2], results[2:]]


def _has_wgmma() -> bool:
    return traced_for.get() == (9, 0)


def operand_index(row: Value, column_group: Value, pair: Value, depth: int) -> Value:
    """The word of shared memory in which `dot_shared` expects a pair of its right operand `[n, depth]`."""
    if _has_wgmma():
        return (row >> 3) * (4 * depth) + column_group * 32 + (row & 7) * 4 + pair
    return (row >> 3) * (4 * depth) + (column_group >> 2) * 128 + (row & 7) * 16 + pair * 4 + (column_group & 3)


def publish_operand() -> None:
    """Makes this thread's shared-memory stores visible to the tensor cores; follow it with a block barrier."""
    if _has_wgmma():
        ptx("fence.proxy.async.shared::cta;", twin=lambda _: None)


def dot_shared(
    top: Sequence[Value], bottom: Sequence[Value], right: Shared, n: int, dtype: np.dtype = _BF16
) -> list[list[Value]]:
    """`left @ right.T` for a warpgroup, as the bits of each thread's float32 top and bottom results."""
    if _has_wgmma():
        return _wgmma(top, bottom, right, n, dtype == np.float16)
    mine = right + 4 * (lanes.thread_index() & 31)
    halves: list[list[Value]] = [[], []]
    for first in range(0, n * len(top) * 4, 32 * len(top)):
        columns = [word for i in range(0, len(top), 4) for word in mine.load(first + 32 * i, 4, afresh=True)]
        for half, results in zip(halves, dot(top, bottom, columns, dtype), strict=True):
            half += results
    return halves


def _wgmma(top: Sequence[Value], bottom: Sequence[Value], right: Shared, n: int, is_half: bool) -> list[list[Value]]:
    groups, outs, kind = len(top), n // 2, "f16" if is_half else "bf16"
    accumulators = ", ".join(f"${i}" for i in range(outs))
    # The descriptor: address, 128 bytes between column groups, and the distance between groups of eight rows.
    asm = (
        "{.reg .b32 a; .reg .b64 d; .reg .pred p0, p1; setp.ne.b32 p0, 0, 0; setp.eq.b32 p1, 0, 0;"
        f"bfe.u32 a, ${outs}, 4, 14; cvt.u64.u32 d, a; or.b64 d, d, {8 << 16 | 8 * groups << 32};"
        "wgmma.fence.sync.aligned;"
    )
    for step in range(groups // 2):
        left = ", ".join(f"${outs + 1 + half * groups + 2 * step + i}" for i in (0, 1) for half in (0, 1))
        asm += (
            f"wgmma.mma_async.sync.aligned.m64n{n}k16.f32.{kind}.{kind} {{{accumulators}}}, {{{left}}}, d,"
            f" p{int(step > 0)}, 1, 1, 0; add.u64 d, d, 16;"
        )
    asm += "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;}"

    def twin(m: Machine, address: Any, *pairs: Any) -> Any:
        m.require_together(128)
        thread = m.thread_index & 127
        words = np.stack([m.shared.read(m.active, address + 4 * (128 * i + thread)) for i in range(n * groups // 32)])
        words = words.reshape(len(words), -1, 128).transpose(1, 0, 2).reshape(-1, n // 8, groups, 8, 4)
        matrix = _unpack(words.transpose(0, 1, 3, 2, 4), is_half).reshape(-1, n, 8 * groups)
        lefts = (_rows(m, half, is_half).reshape(len(matrix), 32, -1) for half in (pairs[:groups], pairs[groups:]))
        halves = [(left @ matrix.mT).astype(np.float32).view(np.int32).reshape(-1, n // 8, 4, 2) for left in lefts]
        return [half[:, j, :, i].ravel() for j in range(n // 8) for half in halves for i in (0, 1)]

    results = ptx(asm, right.address, *top, *bottom, outs=[jnp.int32] * outs, twin=twin)
    return [[x for i, x in enumerate(results) if i & 2 == half] for half in (0, 2)]


def sum_rows(top: Sequence[Value], bottom: Sequence[Value]) -> list[Value]:
    """The float32 sums of the top and the bottom row, in all four of their lanes: a product with a matrix of ones.

    Columns are added sixteen at a time in ascending order, which fixes the result's bits.
    """
    top, bottom = ([*half, 0] if len(half) % 2 else half for half in (top, bottom))
    groups = len(top)
    asm = "{.reg .f32 s<4>; .reg .b32 one; mov.b32 one, 0x3F803F80;" + "".join(f"mov.b32 s{i}, 0;" for i in range(4))
    for step in range(groups // 2):
        left = ", ".join(f"${2 + half * groups + 2 * step + i}" for i in (0, 1) for half in (0, 1))
        sums = "{s0, s1, s2, s3}"
        asm += f"mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {sums}, {{{left}}}, {{one, one}}, {sums};"
    asm += "mov.b32 $0, s0; mov.b32 $1, s2;}"

    def twin(m: Machine, *pairs: Any) -> Any:
        return [(_rows(m, half).sum(-1) + 0.0).repeat(4) for half in (pairs[:groups], pairs[groups:])]

    return ptx(asm, *top, *bottom, outs=[jnp.float32] * 2, twin=twin)
