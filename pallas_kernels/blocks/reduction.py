"""Reduces a block's scaled products to its score. Each lane reduces its own keys; the quads meet once, at the end.

An invisible key comes as -inf, and a visible one as at least `LOWEST`. So only a block with no visible key gets -inf.
"""

import math
import operator
from collections.abc import Sequence

import numpy as np

from pallas_kernels.gpu import floats
from pallas_kernels.gpu.floats import Floats
from pallas_kernels.gpu.lanes import BETWEEN_QUADS

LOWEST = float(np.finfo(np.float32).min)

type State = list[Floats]
"""Each run has an element for each of the lane's queries."""


class Maximum:
    def empty(self, queries: int) -> State:
        return [Floats.full(queries, -math.inf)]

    def add(self, state: State, keys: Sequence[Floats]) -> State:
        best = state[0]
        for x in keys:
            best = floats.maximum(best, x)
        return [best]

    def finish(self, state: State) -> Floats:
        return state[0].across(BETWEEN_QUADS, floats.maximum)


class LogSumExp(Maximum):
    """The state is a finite base near the maximum, and the sum of `2 ** (x - base)`."""

    def empty(self, queries: int) -> State:
        return [Floats.full(queries, LOWEST), Floats.full(queries, 0.0)]

    def add(self, state: State, keys: Sequence[Floats]) -> State:
        base = floats.minimum(super().add(state, keys)[0], -LOWEST)
        return [base, sum((floats.exp2(x - base) for x in keys), state[1] * floats.exp2(state[0] - base))]

    def finish(self, state: State) -> Floats:
        base = state[0].across(BETWEEN_QUADS, floats.maximum)
        total = state[1] * floats.exp2(state[0] - base)
        return base + floats.log2(total.across(BETWEEN_QUADS, operator.add))


REDUCERS = {"max": Maximum(), "lse": LogSumExp()}
