"""The chunked form of verify: all tokens' outputs from one tensor-core product with the committed state.

Token `s` maps a state `S` to `(S * decay) (I - beta k k^T) + beta v k^T`. So an output `S_t q_t` can be had by taking
the query back through the tokens, where the sequential form takes 128 rows forward:

    w = q_t;  for s from t down to 0:  m = beta_s (k_s . w);  out += m v_s;  w = decay_s * (w - m k_s);  out += S w

No step lengthens `w`, and nothing is divided by a decay. The last product is in BF16, with `w`, and any other state,
each as the sum of two BF16 numbers. No state is formed, so this suits only a ring.

In a tree, s runs through the ancestors of t. A warp takes a few tokens back, and then multiplies 16 rows of the
state with every token's `w`.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.delta.config import DIM
from pallas_kernels.delta.recurrence import BETA, DECAY, HEAD_DECAY, K, Q, Staged, V
from pallas_kernels.gpu import floats, lanes, tensor_core
from pallas_kernels.gpu.floats import Floats
from pallas_kernels.gpu.kernel import Cta
from pallas_kernels.gpu.memory import Global, Shared
from pallas_kernels.gpu.ptx import Value

_WARPS = 8
_PITCH = DIM + 16
"""Words for a token's `w`: its two halves, and a gap that spares two tokens a bank conflict."""


def shared_words(tokens: int) -> dict[str, int]:
    return {"queries": tokens * _PITCH}


class _Walk(NamedTuple):
    token: Value
    w: Floats
    out: Floats


def _halves(x: Floats) -> tuple[list[Value], list[Value]]:
    """BF16 pairs whose sum is within 2^-17 of `x`."""
    high = x.pack()
    return high, (x - Floats.unpack(high)).pack()


def _take_back(cta: Cta, staged: Staged, parent: Callable[[Value], Value], token: Value) -> None:
    """One warp stores a token's `w`, and the part of its output that the other tokens give."""
    lane = cta.thread & 31

    def vector(s: Value, part: int) -> Floats:
        return Floats(staged[s].load(part + 4 * lane, 4))

    def step(walk: _Walk) -> _Walk:
        s, k, v = walk.token, vector(walk.token, K), vector(walk.token, V)
        decay = vector(s, DECAY) if staged.per_channel else Floats(staged[s].load(HEAD_DECAY))
        m = floats.sum_lanes(floats.dots([k], [walk.w]), 32) * Floats(staged[s].load(BETA))
        return _Walk(parent(s), floats.fma(k, m * -1.0, walk.w) * decay, floats.fma(v, m, walk.out))

    first = _Walk(token, vector(token, Q), Floats([lanes.ZERO] * 4))
    _, w, out = lax.while_loop(lambda walk: walk.token >= 0, step, first)
    cta.shared.outputs.store(token * DIM + 4 * lane, *out.words)
    for half, pairs in enumerate(_halves(w)):
        cta.shared.queries.store(token * _PITCH + half * (DIM // 2) + 2 * lane, *pairs)


def _add(outputs: Shared, sums: tuple[Value, Value]) -> None:
    top, bottom = (Floats(outputs.load(0) + outputs.load(8)) + Floats(list(sums))).words
    outputs.store(0, top)
    outputs.store(8, bottom)


def write_outputs(
    cta: Cta, staged: Staged, most: int, tokens: Value, parent: Callable[[Value], Value], state: Global, live: Value
) -> None:
    """Eight warps fill the CTA's outputs, for a whole head. A lane has eight of every 32 columns."""
    warp, quad, quarter = lanes.warp_index(cta.thread), cta.thread >> 2 & 7, cta.thread & 3
    row = 16 * warp + quad
    rows = [
        [word for i in range(0, DIM, 32) for word in state[row + half].words(8 * quarter + i, 8, where=live)]
        for half in (0, 8)
    ]
    lanes.sync_cta()  # The tokens are staged.
    for first in range(0, most, _WARPS):  # An early token goes with a late one.
        token = first + (_WARPS - 1 - warp if first & _WARPS else warp)
        pl.when(token < tokens)(functools.partial(_take_back, cta, staged, parent, token))
    lanes.sync_cta()  # Every `w` is there.

    # One long product sums the terms that matter, with the smallest first:
    #
    #     state    low     high    high        a BF16 state has no low part, and leaves out the first term
    #     w        high    low     high
    if state.dtype != jnp.bfloat16:
        top, bottom = (
            [*low, *high, *high] for high, low in (_halves(floats.widen(words, state.dtype)) for words in rows)
        )
    else:
        top, bottom = (words * 2 for words in rows)
    for first in range(0, most, 8):
        w = cta.shared.queries + lanes.least(first + quad, most - 1) * _PITCH + 4 * quarter
        high, low = ([x for i in range(0, 64, 16) for x in w.load(half + i, 4, afresh=True)] for half in (0, 64))
        products = tensor_core.dot(top, bottom, [*high, *low, *high][-len(top) :], np.dtype(jnp.bfloat16))
        for i, sums in enumerate(zip(*products, strict=True)):
            token = first + 2 * quarter + i
            pl.when(token < tokens)(functools.partial(_add, cta.shared.outputs + token * DIM + row, sums))
