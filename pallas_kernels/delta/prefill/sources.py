"""The inputs of a prefill, and how a warp gets its eight tokens of q, k or v from them. A lane has four channels."""

import dataclasses
import functools
import math

import numpy as np
from jax.experimental import pallas as pl

from pallas_kernels.delta import convolution, windows
from pallas_kernels.delta.config import DIM
from pallas_kernels.delta.convolution import Convolution, Fetched
from pallas_kernels.delta.gate import Gate
from pallas_kernels.delta.heads import Q_VECTOR, V_VECTOR, Heads
from pallas_kernels.delta.prefill.chunks import Sequence, Target
from pallas_kernels.delta.windows import CHANNELS, TAPS, Order, Raw, Window
from pallas_kernels.gpu import floats, lanes
from pallas_kernels.gpu.floats import Floats
from pallas_kernels.gpu.memory import Global, Pointer
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.gpu.pytree import pytree, static

RUN = 8
"""A warp's tokens."""


@pytree
class Projections:
    """q, k and v before their convolution."""

    qkv: Global
    weight: Global
    bias: Global | None
    windows: Global
    order: Order = static()


@pytree
class Gates:
    logits: Global
    a_log: Global | None
    dt_bias: Global | None
    beta: Global
    gate: Gate | None = static()
    """None if the logits are the log decay already."""
    beta_limit: float | None = static()
    """What its sigmoid is multiplied by. None if beta is ready."""
    alignment: int = static()
    """Of the rows of logits for each channel, in bytes."""

    @property
    def per_channel(self) -> bool:
        return len(self.logits.shape) == 3

    def log2_decays(self, logits: list[Floats], head: Value, lane: Value) -> list[Floats]:
        if self.gate:
            count, index = (CHANNELS, head * DIM + CHANNELS * lane) if self.per_channel else (1, head)
            rate = self.gate.rate(Fetched.of(self.a_log, head, 1).widen() if self.a_log else Floats.full(1, 0))
            bias = Fetched.of(self.dt_bias, index, count).widen() if self.dt_bias else Floats.full(1, 0)
            logits = [self.gate.log_decay(x + bias, rate) for x in logits]
        return [x * math.log2(math.e) for x in logits]


@pytree
class Source:
    vectors: Projections | tuple[Global, Global, Global]
    """Or q, k and v as they are to be used, each `[rows, heads, 128]`."""
    gates: Gates
    heads: Heads = static()
    normalises: bool = static()
    alignment: int = static()
    """Of the vectors' rows, in bytes."""

    @property
    def dtype(self) -> np.dtype:
        return (self.vectors.qkv if isinstance(self.vectors, Projections) else self.vectors[0]).dtype

    @property
    def units(self) -> int:
        """A chunk's parts that have keys of their own. A decay by channel gives them to every head."""
        return self.heads.values if self.gates.per_channel else self.heads.keys

    @property
    def group(self) -> int:
        """The heads of v in each."""
        return self.heads.values // self.units


@dataclasses.dataclass(frozen=True)
class Reader:
    source: Source
    sequence: Sequence
    first: Value
    """The warp's first token, within the request."""
    lane: Value

    def exists(self, i: Value) -> Value:
        return lanes.below(self.first + i, self.sequence.own.length)

    def _channel(self, vector: Value, head: Value) -> Value:
        return self.source.heads.first_channel(vector, head) + CHANNELS * self.lane

    def _pointer(self, vector: Value, head: Value, token: Value) -> Pointer:
        """The token comes last, or the assembler would keep every row's address for the next vector."""
        given, row = self.source.vectors, self.sequence.start + self.first
        if isinstance(given, Projections):
            return given.qkv.at(row, self._channel(vector, head)).advance(token, given.qkv.strides[0])
        heads = (self.source.heads.key_of(head),) * 2 + (head,)
        q, k, v = (
            x.at(row, i, CHANNELS * self.lane).advance(token, x.strides[0]) for x, i in zip(given, heads, strict=True)
        )
        return Pointer.either(vector == V_VECTOR, v, Pointer.either(vector == Q_VECTOR, q, k))

    def _load(self, vector: Value, head: Value, token: Value) -> Raw:
        """Tokens count from the warp's first."""
        pointer = self._pointer(vector, head, token)
        return pointer.load_in_pieces(2 * CHANNELS, self.source.alignment, where=self.exists(token), other=0)

    def prefetch(self, vector: int, head: Value) -> None:
        """Each lane asks for its own channels of one token, which between them covers every line."""
        self._pointer(vector, head, self.lane & RUN - 1).prefetch(where=self.exists(self.lane & RUN - 1))

    def fetch(self, vector: Value, head: Value) -> list[Raw]:
        before = TAPS * isinstance(self.source.vectors, Projections)
        return [self._load(vector, head, i) for i in range(-before, RUN)]

    def finish(self, vector: Value, head: Value, raw: list[Raw]) -> list[Raw]:
        """After any convolution, with zeros past the request's end."""
        if isinstance(given := self.source.vectors, Projections):
            channel, dtype = self._channel(vector, head), self.source.dtype
            bias = Fetched.of(given.bias, channel, CHANNELS).widen() if given.bias else Floats.full(1, 0)
            taps = convolution.fetch_taps(given.weight, channel)
            history = self._history(given, channel)  # Each token before the warp's first is 0 in one of the two.
            earlier = [[a | b for a, b in zip(*pair, strict=True)] for pair in zip(history, raw, strict=False)]
            conv, raw = Convolution.of(taps, bias), earlier + raw[TAPS:]
            active = (floats.narrow(conv.activate(raw[i : i + TAPS + 1], dtype), dtype) for i in range(RUN))
            return [[lanes.pick(self.exists(i), x, 0) for x in pairs] for i, pairs in enumerate(active)]
        return raw

    def _window(self, given: Projections, target: Target) -> Window:
        layer = self.sequence.layer
        return given.order.window((given.windows if layer is None else given.windows[layer])[target.slot])

    def _history(self, given: Projections, channel: Value) -> list[Raw]:
        """Zeros but for the request's first warp."""
        window, where = self._window(given, self.sequence.own), self.sequence.has_state & (self.first == 0)
        return window.unpack(window.fetch(channel, where, other=0), self.source.dtype)

    def replace_windows(self, given: Projections, vector: Value, head: Value) -> None:
        """For the request's first warp, which alone has read the old one."""
        history = self._history(given, channel := self._channel(vector, head))

        def write(target: Target) -> None:
            tokens = [target.length + i for i in range(-TAPS, 0)]
            last = [windows.or_history(token, self._load(vector, head, token), history) for token in tokens]
            self._window(given, target).store(channel, last, self.source.dtype, True)

        for target in filter(None, (self.sequence.tracked, self.sequence.own)):
            pl.when(target.exists)(functools.partial(write, target))

    def scalar(self, array: Global, head: Value, token: Value) -> Floats:
        """0 past the request's end."""
        return Fetched.of(array[self.sequence.start + self.first + token], head, 1, self.exists(token), other=0).widen()

    def beta(self, head: Value, token: Value) -> Floats:
        given, limit = self.scalar(self.source.gates.beta, head, token), self.source.gates.beta_limit
        return given if limit is None else floats.sigmoid(given) * limit

    def _logits(self, head: Value, token: Value) -> Pointer:
        """Of a decay for each channel."""
        logits = self.source.gates.logits
        return logits.at(self.sequence.start + self.first, head, CHANNELS * self.lane).advance(token, logits.strides[0])

    def fetch_logits(self, head: Value) -> list[list[Value]]:
        size, alignment = CHANNELS * self.source.gates.logits.dtype.itemsize, self.source.gates.alignment
        return [
            self._logits(head, i).load_in_pieces(size, alignment, where=self.exists(i), other=0) for i in range(RUN)
        ]
