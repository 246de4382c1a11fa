"""Turns raw projections into staged tokens: convolution, SiLU, L2 norm and the gates.

The four warps of a warpgroup take q, k, v and the gates, with four channels a lane, and a block's warpgroups take
consecutive runs of tokens. All warps issue the same loads before they part ways.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
from jax import lax

from pallas_kernels.gpu import floats, lanes
from pallas_kernels.gpu.floats import Floats
from pallas_kernels.gpu.kernel import Block
from pallas_kernels.gpu.memory import Global, Pointer
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.gpu.pytree import pytree, static
from pallas_kernels.kda import recurrence, windows
from pallas_kernels.kda.config import DIM, Config
from pallas_kernels.kda.pools import Entry
from pallas_kernels.records import KdaRing, KdaWeights

_Q, _K, _V, _GATES = range(4)


@pytree
class Inputs:
    """Holds `Buffer`s on the host and `Global`s in a kernel."""

    qkv: Any
    gate: Any
    beta: Any
    weights: KdaWeights
    tokens: int = static()
    heads: int = static()
    lower_bound: float | None = static()
    round_conv: bool = static()
    alignment: int = static()
    """Of the rows of both `qkv` and `gate`, in bytes."""


def _either(condition: Value, a: Pointer, b: Pointer) -> Pointer:
    return Pointer(*(lanes.pick(condition, x, y) for x, y in zip(a, b, strict=True)))


@dataclasses.dataclass(frozen=True)
class _Fetched:
    """A few elements. Widening waits for them, so it is left until they are needed."""

    words: list[Value]
    dtype: np.dtype
    count: int

    def widen(self) -> Floats:
        return floats.widen(self.words, self.dtype)[: self.count]


def _fetch(array: Global, index: Value, count: int, where: Value, other: Value = None) -> _Fetched:
    return _Fetched(array.at(index).load(count * array.dtype.itemsize, where=where, other=other), array.dtype, count)


class Preparer:
    """One thread's part in preparing a head's tokens."""

    def __init__(self, block: Block, config: Config, inputs: Inputs, head: Value, part: Value) -> None:
        self.block, self.config, self.inputs, self.head, self.part = block, config, inputs, head, part
        warp, self.lane = lanes.warp_index(block.thread), block.thread & 31
        self.role, self.convolves = warp & 3, warp & 3 != _GATES
        self.count = -(-inputs.tokens // (config.threads // 128))
        self.first = (warp >> 2) * self.count if config.threads > 128 else 0
        self.dtype = inputs.qkv.dtype
        self.gate_channel = head * DIM + 4 * self.lane
        self.channel = self.role * (inputs.heads * DIM) + self.gate_channel

    def prefetch_weights(self) -> None:
        weights = self.inputs.weights
        _either(self.convolves, weights.conv.at(self.channel), weights.dt_bias.at(self.gate_channel)).prefetch()
        weights.a_log.at(self.head).prefetch(where=self.block.thread == 0)
        if weights.conv_bias is not None:
            weights.conv_bias.at(self.channel).prefetch(where=self.convolves)

    def prefetch_history(self, history: Global, where: Value) -> None:
        for i in range(3):
            history.at(i, self.channel).prefetch(where=where & self.convolves & (self.lane & 15 == 0))

    def fetch_inputs(self, request: Value) -> None:
        """Starts the loads that need no slot."""
        x, weights, convolves = self.inputs, self.inputs.weights, self.convolves
        source = _either(convolves, x.qkv.at(request, 0, self.channel), x.gate.at(request, 0, self.head, 4 * self.lane))
        stride = lanes.pick(convolves, x.qkv.strides[1], x.gate.strides[1])
        self.raw = [
            source.advance(self.first + i, stride).load_in_pieces(
                8, x.alignment, where=lanes.below(self.first + i, x.tokens)
            )
            for i in range(-3, self.count)
        ]
        self.taps = [_fetch(weights.conv, self.channel + i, 4, convolves) for i in range(4)]
        self.conv_bias, self.dt_bias = self._fetch_biases(convolves)
        self.a_log = _fetch(weights.a_log, self.head, 1, True)
        self.has_beta = ~convolves & (self.lane < lanes.least(self.count, x.tokens - self.first))
        self.beta = _fetch(x.beta[request][self.first + self.lane], self.head, 1, self.has_beta)

    def _fetch_biases(self, convolves: Value) -> tuple[_Fetched, _Fetched]:
        """A warp needs only one of the two, so they share registers if they can."""
        conv, gate = self.inputs.weights.conv_bias, self.inputs.weights.dt_bias
        if conv is None:
            return (_fetch(gate, self.gate_channel, 4, ~convolves, other=0),) * 2
        if conv.dtype == gate.dtype:
            either = _either(convolves, conv.at(self.channel), gate.at(self.gate_channel))
            return (_Fetched(either.load(4 * conv.dtype.itemsize), conv.dtype, 4),) * 2
        return _fetch(conv, self.channel, 4, convolves), _fetch(gate, self.gate_channel, 4, ~convolves)

    def fetch_history(self, history: Global, where: Value) -> None:
        """Starts the loads of the inputs from before the first token."""
        where &= self.convolves & (self.first < self.inputs.tokens)
        taps = [self.first + i for i in range(3)]
        self.history = [windows.load(history, tap, self.channel, self.dtype, where & (tap < 3)) for tap in taps]

    def _inputs(self) -> list[list[Value]]:
        """From three tokens before this warp's first to its last."""
        earlier = [
            [lanes.pick(self.first + i < 3, *words) for words in zip(self.history[i], self.raw[i], strict=True)]
            for i in range(3)
        ]
        return earlier + self.raw[3:]

    def _records(self, token: Value, where: Value) -> Value:
        """Whether this block writes a token's scratch. The blocks of a head take turns."""
        return where & (token < self.inputs.tokens) & (token & (self.config.parts - 1) == self.part)

    def write_windows(self, window: Callable[[Value], Global], where: Value) -> None:
        """Stores the last three raw inputs as of each token in `window(token)`."""
        raw = self._inputs()
        for i in range(self.count):
            target, mine = window(self.first + i), self._records(self.first + i, where & self.convolves)
            for row in range(3):
                windows.store(target, row, self.channel, raw[i + 1 + row], self.dtype, mine)

    def stage(self, ring: KdaRing | None, row: Entry) -> None:
        """Fills the block's staged tokens, and the ring's `row` if there is one. A block barrier must follow."""

        def record(pool: Global, token: Value, *index: Value) -> Pointer:
            return pool.at(row.index, self.head, token, *index)

        def convolve() -> None:
            raw = [floats.widen(words, self.dtype) for words in self._inputs()]
            taps = [Floats(list(tap)) for tap in zip(*(channel.widen().words for channel in self.taps), strict=True)]
            bias, results = self.conv_bias.widen(), []
            for i in range(self.count):
                total = bias
                for tap, x in zip(taps, raw[i:], strict=False):
                    total = floats.fma(tap, x, total)
                result = total * floats.sigmoid(total)
                pairs, token = floats.narrow(result, self.dtype), self.first + i
                if ring:
                    for role, pool in ((_K, ring.k), (_V, ring.v)):
                        mine = self._records(token, row.exists & (self.role == role))
                        record(pool, token, 4 * self.lane).store(8, pairs, where=mine)
                results.append(floats.widen(pairs, self.dtype) if self.inputs.round_conv else result)
            scale = floats.pick(self.role == _Q, Floats.full(1, DIM**-0.5), Floats.full(1, 1))
            factors = floats.pick(
                self.role == _V, Floats.full(self.count, 1), recurrence.reciprocal_norms(results) * scale
            )
            for i, result in enumerate(results):
                self._put(i, result * factors[i])

        def gates() -> None:
            rate, bias, bound = floats.exp(self.a_log.widen()), self.dt_bias.widen(), self.inputs.lower_bound
            for i in range(self.count):
                z, token = floats.widen(self.raw[3 + i], self.dtype) + bias, self.first + i
                log_decay = floats.softplus(z) * (rate * -1.0) if bound is None else floats.sigmoid(z * rate) * bound
                if ring:
                    mine = self._records(token, row.exists)
                    record(ring.log_decay, token, 4 * self.lane).store(16, log_decay.words, where=mine)
                self._put(i, floats.exp(log_decay))
            beta, token = floats.sigmoid(self.beta.widen()).words, self.first + self.lane
            self.block.shared.tokens.store(token * recurrence.TOKEN_WORDS + recurrence.BETA, *beta, where=self.has_beta)
            if ring:
                record(ring.beta, token).store(4, beta, where=self._records(token, row.exists & self.has_beta))

        lax.cond(self.convolves, convolve, gates)

    def _put(self, i: int, values: Floats) -> None:
        """A staged token has its vectors in the order of the roles."""
        token = self.first + i
        index = token * recurrence.TOKEN_WORDS + self.role * DIM + 4 * self.lane
        self.block.shared.tokens.store(index, *values.words, where=token < self.inputs.tokens)
