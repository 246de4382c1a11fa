"""The chunked form of verify: all tokens' outputs from one tensor-core product with the committed state.

Token `s` maps a state `S` to `(S * decay) (I - beta k k^T) + beta v k^T`. So an output `S_t q_t` can be had by taking
the query back through the tokens, where the sequential form takes 128 rows forward:

    w = q_t;  for s from t down to 0:  m = beta_s (k_s . w);  out += m v_s;  w = decay_s * (w - m k_s);  out += S w

No step lengthens `w`, and nothing is divided by a decay. The last product is in BF16, with `w`, and any other state,
each as the sum of two BF16 numbers. No state is formed, so this suits only a ring.
"""

import functools

import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

from pallas_kernels.gpu import floats, lanes, tensor_core
from pallas_kernels.gpu.floats import Floats
from pallas_kernels.gpu.kernel import Block
from pallas_kernels.gpu.memory import Global, Shared
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.kda.config import DIM
from pallas_kernels.kda.recurrence import BETA, DECAY, TOKEN_WORDS, K, Q, V

_PITCH = DIM + 16
"""Words for a token's `w`: its two halves, and a gap that spares two tokens a bank conflict."""


def shared_words(tokens: int) -> dict[str, int]:
    return {"queries": tokens * _PITCH}


def _halves(x: Floats) -> tuple[list[Value], list[Value]]:
    """BF16 pairs whose sum is within 2^-17 of `x`."""
    high = x.pack()
    return high, (x - Floats.unpack(high)).pack()


def _take_back(block: Block, token: Value) -> None:
    """One warp stores a token's `w`, and the part of its output that the other tokens give."""
    lane = block.thread & 31

    def vector(s: Value, part: int) -> Floats:
        return Floats(block.shared.tokens.load(s * TOKEN_WORDS + part + 4 * lane, 4))

    def step(i: Value, carry: tuple[Floats, Floats]) -> tuple[Floats, Floats]:
        (w, out), s = carry, token - i
        k, v, decay = (vector(s, part) for part in (K, V, DECAY))
        m = floats.sum_lanes(floats.dots([k], [w]), 32) * Floats(block.shared.tokens.load(s * TOKEN_WORDS + BETA))
        return floats.fma(k, m * -1.0, w) * decay, floats.fma(v, m, out)

    w, out = lanes.repeat(0, token + 1, 1, step, (vector(token, Q), Floats([lanes.i32(0)] * 4)))
    block.shared.outputs.store(token * DIM + 4 * lane, *out.words)
    for half, pairs in enumerate(_halves(w)):
        block.shared.queries.store(token * _PITCH + half * (DIM // 2) + 2 * lane, *pairs)


def _add(outputs: Shared, sums: tuple[Value, Value]) -> None:
    top, bottom = (Floats(outputs.load(0) + outputs.load(8)) + Floats(list(sums))).words
    outputs.store(0, top)
    outputs.store(8, bottom)


def write_outputs(block: Block, tokens: int, state: Global, live: Value) -> None:
    """Eight warps fill the block's outputs, for a whole head. A lane has eight of every 32 columns."""
    warp, quad, quarter = lanes.warp_index(block.thread), block.thread >> 2 & 7, block.thread & 3
    row = 16 * warp + quad
    rows = [
        [word for i in range(0, DIM, 32) for word in state[row + half].words(8 * quarter + i, 8, where=live)]
        for half in (0, 8)
    ]
    lanes.sync_block()  # The tokens are staged.
    for token in (warp, 15 - warp)[: -(-tokens // 8)]:  # An early token goes with a late one.
        pl.when(token < tokens)(functools.partial(_take_back, block, token))
    lanes.sync_block()  # Every `w` is there.
    if state.dtype != jnp.bfloat16:
        top, bottom = (
            [*low, *high, *high] for high, low in (_halves(floats.widen(words, state.dtype)) for words in rows)
        )
    else:
        top, bottom = (words * 2 for words in rows)
    for first in range(0, tokens, 8):
        w = block.shared.queries + lanes.least(first + quad, tokens - 1) * _PITCH + 4 * quarter
        high, low = ([x for i in range(0, 64, 16) for x in w.load(half + i, 4, afresh=True)] for half in (0, 64))
        products = tensor_core.dot(top, bottom, [*high, *low, *high][-len(top) :], np.dtype(jnp.bfloat16))
        for i, sums in enumerate(zip(*products, strict=True)):
            token = first + 2 * quarter + i
            pl.when(token < tokens)(functools.partial(_add, block.shared.outputs + token * DIM + row, sums))
