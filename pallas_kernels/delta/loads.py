"""Which thread prepares what of a head's tokens, and the loads with which it starts.

The four warps of a warpgroup each have a role, with four channels a lane. A CTA's warpgroups take runs of tokens.

    warp     0    1    2    3
    role     q    k    v    the gates

All four issue the same load instructions, at different addresses, before they part ways in `tokens`. So every load of
the CTA is in flight at once.
"""

import dataclasses

from pallas_kernels.delta import convolution, recurrence
from pallas_kernels.delta.config import DIM
from pallas_kernels.delta.convolution import Fetched
from pallas_kernels.delta.drafts import Drafts
from pallas_kernels.delta.gate import Gate
from pallas_kernels.delta.heads import VECTORS, Heads
from pallas_kernels.delta.windows import CHANNELS, TAPS, Raw, Window
from pallas_kernels.gpu import lanes
from pallas_kernels.gpu.kernel import Cta
from pallas_kernels.gpu.memory import Global, Pointer
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.gpu.pytree import pytree, static
from pallas_kernels.records import KdaWeights

GATE_ROLE = len(VECTORS)


@pytree
class Inputs:
    qkv: Global
    logits: Global
    """Of the decay."""
    beta: Global
    weights: KdaWeights[Global]
    row_starts: Global | None
    tokens: int = static()
    """The most that a request has."""
    heads: Heads = static()
    gate: Gate = static()
    round_conv: bool = static()
    alignment: int = static()
    """Of the rows of `qkv`, and of `logits` for each channel, in bytes."""

    def drafts(self, request: Value) -> Drafts:
        if self.row_starts is not None:
            return Drafts.packed(self.row_starts, request, self.qkv.shape[0], self.tokens)
        return Drafts(request, self.tokens, request if len(self.qkv.shape) == 2 else None)


@dataclasses.dataclass(frozen=True)
class Parameters:
    """A thread's part of the weights. Members that its role does not need are undefined."""

    taps: list[Fetched]
    conv_bias: Fetched
    gate_bias: Fetched
    a_log: Fetched


@dataclasses.dataclass(frozen=True)
class Scalars:
    """Lane `i` of the gates' warp has those of a run's token `i`."""

    exist: Value
    beta: Fetched
    logit: Fetched | None


class Worker:
    """One thread's place in that division."""

    def __init__(self, cta: Cta, inputs: Inputs, head: Value) -> None:
        self.cta, self.inputs, self.head = cta, inputs, head
        self.warp, self.lane = lanes.warp_index(cta.thread), cta.thread & 31
        self.role, self.convolves = self.warp & 3, self.warp & 3 != GATE_ROLE
        self.channel = inputs.heads.first_channel(self.role, head) + CHANNELS * self.lane
        self.owns = self.convolves & inputs.heads.owns(self.role, head)
        self.bias_index = head * DIM + CHANNELS * self.lane if inputs.gate.per_channel else head

    @property
    def staged(self) -> recurrence.Staged:
        return recurrence.Staged(self.cta.shared.tokens, self.inputs.gate.per_channel)

    def prefetch_weights(self) -> None:
        weights = self.inputs.weights
        Pointer.either(self.convolves, weights.conv.at(self.channel), weights.dt_bias.at(self.bias_index)).prefetch()
        weights.a_log.at(self.head).prefetch(where=self.cta.thread == 0)
        if weights.conv_bias is not None:
            weights.conv_bias.at(self.channel).prefetch(where=self.convolves)

    def prefetch_history(self, window: Window, where: Value) -> None:
        """Sixteen lanes share a line of the cache, unless the channels come first."""
        if window.order.channels_first:
            window.taps.at(0, self.channel).prefetch(where=where & self.convolves)
            return
        for tap in range(TAPS):
            window.taps.at(tap, self.channel).prefetch(where=where & self.convolves & (self.lane & 15 == 0))

    def fetch_tokens(self, drafts: Drafts, tokens: list[Value], other: int | None = None) -> list[Raw]:
        """Its channels of each. `other` stands for those of a token that does not exist."""
        x, qkv = self.inputs, drafts.of(self.inputs.qkv)
        source, stride, wanted = qkv.at(0, self.channel), qkv.strides[0], self.convolves
        if x.gate.per_channel:
            logits, wanted = drafts.of(x.logits), True
            source = Pointer.either(self.convolves, source, logits.at(0, self.head, CHANNELS * self.lane))
            stride = lanes.pick(self.convolves, stride, logits.strides[0])

        def fetch(token: Value) -> Raw:
            exists = lanes.below(token, drafts.count) & wanted
            return source.advance(token, stride).load_in_pieces(2 * CHANNELS, x.alignment, where=exists, other=other)

        return list(map(fetch, tokens))

    def fetch_scalars(self, drafts: Drafts, first: Value, count: int) -> Scalars:
        x, exist = self.inputs, ~self.convolves & (self.lane < lanes.least(count, drafts.count - first))

        def fetch(array: Global) -> Fetched:
            return Fetched.of(drafts.of(array)[first + self.lane], self.head, 1, exist)

        return Scalars(exist, fetch(x.beta), None if x.gate.per_channel else fetch(x.logits))

    def fetch_parameters(self) -> Parameters:
        weights = self.inputs.weights
        taps = convolution.fetch_taps(weights.conv, self.channel, self.convolves)
        return Parameters(taps, *self._fetch_biases(), Fetched.of(weights.a_log, self.head, 1))

    def _fetch_biases(self) -> tuple[Fetched, Fetched]:
        """A warp needs only one of the two, so they share registers if they can."""
        conv, gate, convolves = self.inputs.weights.conv_bias, self.inputs.weights.dt_bias, self.convolves
        count = CHANNELS if self.inputs.gate.per_channel else 1
        if conv is None:  # The other warps get zeros, which is their bias.
            return (Fetched.of(gate, self.bias_index, count, ~convolves, other=0),) * 2
        if conv.dtype == gate.dtype and count == CHANNELS:
            either = Pointer.either(convolves, conv.at(self.channel), gate.at(self.bias_index))
            return (Fetched(either.load(CHANNELS * conv.dtype.itemsize), conv.dtype, CHANNELS),) * 2
        return Fetched.of(conv, self.channel, CHANNELS, convolves), Fetched.of(gate, self.bias_index, count, ~convolves)
