"""The second kernel of a prefill, in tiles: the two matrices that mix a chunk's tokens. A CTA has one chunk and head.

    A[i, j]           (k_i . k_j, decayed from j to i) * beta_j, for j < i
    of the keys       (I + A)^-1
    of the queries    (q_i . k_j, decayed likewise) * beta_j, for j <= i

The inverse is built from those of blocks on the diagonal, which double in size. Every value on the way is part of the
result, so none grows, as the powers of `A` would for keys that are alike, and float16 can hold them.

    | P  0 | -1       |  P'        0  |
    | C  Q |      =   | -Q' C P'   Q' |        with P' and Q' the inverses of P and Q

It has 33 KiB of shared memory. It is bound by the latency of its ten products, with three CTAs on a multiprocessor.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.delta.prefill import chunks
from pallas_kernels.delta.prefill.chunks import CHUNK
from pallas_kernels.gpu import accumulators, lanes, tiles
from pallas_kernels.gpu.accumulators import Accumulator
from pallas_kernels.gpu.memory import Global

_SQUARE = CHUNK, CHUNK
_OF_KEYS, _OF_QUERIES = pl.ds(chunks.OF_KEYS, CHUNK), pl.ds(chunks.OF_QUERIES, CHUNK)


def shared(dtype: np.dtype) -> dict[str, object]:
    return dict(
        products=tiles.operand((2 * CHUNK, CHUNK), jnp.float16),
        mixers=tiles.operand((2 * CHUNK, CHUNK), dtype),
        gates=plgpu.SMEM((chunks.GATE_WORDS,), jnp.float32),
        arrived=plgpu.Barrier(num_arrivals=2),
    )


def solve_chunks(
    warpgroup: tiles.Warpgroup,
    *,
    products: jax.Ref,
    gates: jax.Ref,
    used: Global,
    mixers: jax.Ref,
    heads: int,
    group: int,
    per_channel: bool,
) -> None:
    """`group` heads have one entry of `products`."""
    entry, memory = warpgroup.cta, warpgroup.shared
    warpgroup.await_previous_kernel()

    def by_token(place: int, axis: int) -> jax.Array:
        return accumulators.spread(memory.gates.at[pl.ds(place, CHUNK)], _SQUARE, axis)

    @pl.when(used.integer(lanes.divide(entry, heads)) == 1)
    def _() -> None:
        plgpu.copy_gmem_to_smem(products.at[lanes.divide(entry, group)], memory.products, memory.arrived)
        plgpu.copy_gmem_to_smem(gates.at[entry], memory.gates, memory.arrived)
        plgpu.barrier_wait(memory.arrived)
        rows, columns = (accumulators.indices(_SQUARE, axis) for axis in range(2))
        keys, queries = (accumulators.load(memory.products.at[x]).astype(jnp.float32) for x in (_OF_KEYS, _OF_QUERIES))
        factors = by_token(chunks.BETA, 1)
        if not per_channel:
            factors *= jnp.exp2(by_token(chunks.LOG_DECAY, 0) - by_token(chunks.LOG_DECAY, 1))
        memory.mixers[_OF_QUERIES] = jnp.where(columns <= rows, queries * factors, 0).astype(mixers.dtype)
        lower = jnp.where(columns < rows, keys * factors, 0)
        inverse = _invert(
            warpgroup, lower, rows ^ columns, memory.products.at[_OF_KEYS], memory.products.at[_OF_QUERIES]
        )
        memory.mixers[_OF_KEYS] = inverse.astype(mixers.dtype)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(memory.mixers, mixers.at[entry])
        plgpu.wait_smem_to_gmem(0)


def _invert(warpgroup: tiles.Warpgroup, lower: jax.Array, apart: jax.Array, for_lower: Any, spare: Any) -> jax.Array:
    """Of `I + lower`. `apart` is an element's row XOR its column, whose highest bit tells which blocks it joins."""
    for_lower[...] = (-lower).astype(jnp.float16)
    inverse = jnp.where(apart == 0, 1, jnp.where(apart == 1, -lower, 0))

    def double(size: int, corners: Accumulator, result: Accumulator) -> jax.Array:
        spare[...] = narrow = inverse.astype(jnp.float16)
        plgpu.commit_smem()
        corners.add(narrow, for_lower)
        wanted = jnp.where(apart & -size == size, corners.read(), 0)
        result.write(inverse)
        result.add(wanted.astype(jnp.float16), spare)
        return result.read()

    for bit in range(1, CHUNK.bit_length() - 1):
        inverse = accumulators.scoped(warpgroup, double, [_SQUARE] * 2, 1 << bit)
    return inverse
