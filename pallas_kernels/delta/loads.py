"""Which thread prepares what of a head's tokens, and the loads with which it starts.

The four warps of a warpgroup each have a role, with four channels a lane. A CTA's warpgroups take consecutive runs of
tokens.

    warp     0    1    2    3
    role     q    k    v    the gates

All four issue the same load instructions, at different addresses, before they part ways in `tokens`. So every load of
the CTA is in flight at once.
"""

import dataclasses

import numpy as np

from pallas_kernels.delta import windows
from pallas_kernels.delta.config import DIM, Config
from pallas_kernels.delta.gate import Gate
from pallas_kernels.delta.windows import TAPS
from pallas_kernels.gpu import floats, lanes
from pallas_kernels.gpu.floats import Floats
from pallas_kernels.gpu.kernel import Cta
from pallas_kernels.gpu.memory import Global, Pointer
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.gpu.pytree import pytree, static
from pallas_kernels.records import KdaWeights

Q_ROLE, K_ROLE, V_ROLE, GATE_ROLE = range(4)
CHANNELS = 4
"""For a lane. As 16-bit values they are 8 bytes."""


@pytree
class Inputs:
    qkv: Global
    logits: Global
    """Of the decay."""
    beta: Global
    weights: KdaWeights[Global]
    tokens: int = static()
    heads: int = static()
    gate: Gate = static()
    round_conv: bool = static()
    alignment: int = static()
    """Of the rows of both `qkv` and `logits`, in bytes."""


@dataclasses.dataclass(frozen=True)
class Fetched:
    """A few elements. Widening waits for them, so it is left until they are needed."""

    words: list[Value]
    dtype: np.dtype
    count: int

    def widen(self) -> Floats:
        return floats.widen(self.words, self.dtype)[: self.count]


@dataclasses.dataclass(frozen=True)
class Loads:
    """What one thread has asked for. Members that its role does not need are undefined."""

    raw: list[list[Value]]
    """Its channels of each token, from three before its first to its last."""
    taps: list[Fetched]
    """For each channel."""
    conv_bias: Fetched
    gate_bias: Fetched
    a_log: Fetched
    has_beta: Value
    beta: Fetched
    """Lane `i` of the gates' warp has that of its token `i`."""


def _either(condition: Value, a: Pointer, b: Pointer) -> Pointer:
    return Pointer(*(lanes.pick(condition, x, y) for x, y in zip(a, b, strict=True)))


def _fetch(array: Global, index: Value, count: int, where: Value, other: Value | None = None) -> Fetched:
    return Fetched(array.at(index).load(count * array.dtype.itemsize, where=where, other=other), array.dtype, count)


class Worker:
    """One thread's place in that division."""

    def __init__(self, cta: Cta, config: Config, inputs: Inputs, head: Value) -> None:
        self.cta, self.config, self.inputs, self.head = cta, config, inputs, head
        warp, self.lane = lanes.warp_index(cta.thread), cta.thread & 31
        self.role, self.convolves = warp & 3, warp & 3 != GATE_ROLE
        self.count = -(-inputs.tokens // (config.threads // 128))
        self.first = (warp >> 2) * self.count if config.threads > 128 else 0
        """Its warpgroup has `count` tokens from this one on, of which the last may not exist."""
        self.gate_channel = head * DIM + CHANNELS * self.lane
        self.channel = self.role * (inputs.heads * DIM) + self.gate_channel

    def prefetch_weights(self) -> None:
        weights = self.inputs.weights
        _either(self.convolves, weights.conv.at(self.channel), weights.dt_bias.at(self.gate_channel)).prefetch()
        weights.a_log.at(self.head).prefetch(where=self.cta.thread == 0)
        if weights.conv_bias is not None:
            weights.conv_bias.at(self.channel).prefetch(where=self.convolves)

    def prefetch_history(self, window: Global, where: Value) -> None:
        """Sixteen lanes share a line of the cache."""
        for tap in range(TAPS):
            window.at(tap, self.channel).prefetch(where=where & self.convolves & (self.lane & 15 == 0))

    def fetch(self, request: Value) -> Loads:
        """Starts the loads that need no slot."""
        x, weights, convolves = self.inputs, self.inputs.weights, self.convolves
        source = _either(
            convolves, x.qkv.at(request, 0, self.channel), x.logits.at(request, 0, self.head, CHANNELS * self.lane)
        )
        stride = lanes.pick(convolves, x.qkv.strides[1], x.logits.strides[1])

        def fetch_token(i: int) -> list[Value]:
            pointer = source.advance(self.first + i, stride)
            return pointer.load_in_pieces(2 * CHANNELS, x.alignment, where=lanes.below(self.first + i, x.tokens))

        raw = list(map(fetch_token, range(-TAPS, self.count)))
        taps = [_fetch(weights.conv, self.channel + i, TAPS + 1, convolves) for i in range(CHANNELS)]
        conv_bias, gate_bias = self._fetch_biases()
        a_log = _fetch(weights.a_log, self.head, 1, True)
        has_beta = ~convolves & (self.lane < lanes.least(self.count, x.tokens - self.first))
        beta = _fetch(x.beta[request][self.first + self.lane], self.head, 1, has_beta)
        return Loads(raw, taps, conv_bias, gate_bias, a_log, has_beta, beta)

    def fetch_history(self, window: Global, where: Value) -> list[list[Value]]:
        """Starts the loads of those of `Loads.raw`'s first three that precede the request's first token."""
        where &= self.convolves & (self.first < self.inputs.tokens)
        taps = [self.first + i for i in range(TAPS)]
        return [windows.load(window, tap, self.channel, self.inputs.qkv.dtype, where & (tap < TAPS)) for tap in taps]

    def _fetch_biases(self) -> tuple[Fetched, Fetched]:
        """A warp needs only one of the two, so they share registers if they can."""
        conv, gate, convolves = self.inputs.weights.conv_bias, self.inputs.weights.dt_bias, self.convolves
        if conv is None:  # The other warps get zeros, which is their bias.
            return (_fetch(gate, self.gate_channel, CHANNELS, ~convolves, other=0),) * 2
        if conv.dtype == gate.dtype:
            either = _either(convolves, conv.at(self.channel), gate.at(self.gate_channel))
            return (Fetched(either.load(CHANNELS * conv.dtype.itemsize), conv.dtype, CHANNELS),) * 2
        return _fetch(conv, self.channel, CHANNELS, convolves), _fetch(gate, self.gate_channel, CHANNELS, ~convolves)
