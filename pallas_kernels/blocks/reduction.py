"""Reduces a block's scaled products to its score. Each lane reduces its own keys; the quads meet once, at the end.

An invisible key comes as -inf, and a visible one as at least `LOWEST`. So only a block with no visible key gets -inf.
"""

import math
from collections.abc import Sequence

import numpy as np

from pallas_kernels.gpu import floats
from pallas_kernels.gpu.floats import Floats

LOWEST = float(np.finfo(np.float32).min)
_OTHER_QUADS = 4, 8, 16

type State = list[Floats]
"""Each run has an element for each of the lane's queries."""


def _largest(x: Floats) -> Floats:
    for distance in _OTHER_QUADS:
        x = floats.maximum(x, x.shuffle_xor(distance))
    return x


class Maximum:
    def empty(self, queries: int) -> State:
        return [Floats.full(queries, -math.inf)]

    def add(self, state: State, keys: Sequence[Floats]) -> State:
        best = state[0]
        for x in keys:
            best = floats.maximum(best, x)
        return [best]

    def finish(self, state: State) -> Floats:
        return _largest(state[0])


class LogSumExp(Maximum):
    """The state is a finite base near the maximum, and the sum of `2 ** (x - base)`."""

    def empty(self, queries: int) -> State:
        return [Floats.full(queries, LOWEST), Floats.full(queries, 0.0)]

    def add(self, state: State, keys: Sequence[Floats]) -> State:
        base = floats.minimum(super().add(state, keys)[0], -LOWEST)
        return [base, sum((floats.exp2(x - base) for x in keys), state[1] * floats.exp2(state[0] - base))]

    def finish(self, state: State) -> Floats:
        base = _largest(state[0])
        total = state[1] * floats.exp2(state[0] - base)
        for distance in _OTHER_QUADS:
            total += total.shuffle_xor(distance)
        return base + floats.log2(total)


REDUCERS = {"max": Maximum(), "lse": LogSumExp()}
