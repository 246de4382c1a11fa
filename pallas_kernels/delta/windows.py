"""A window: the convolution's last three inputs, in whichever layout and type an engine keeps them.

A lane has four channels.
"""

import dataclasses
import itertools

import numpy as np

from pallas_kernels.delta.config import DIM
from pallas_kernels.gpu import floats, lanes, memory, packed
from pallas_kernels.gpu.buffer import Buffer
from pallas_kernels.gpu.memory import Global
from pallas_kernels.gpu.ptx import Value

TAPS = 3
CHANNELS = 4
"""For a lane. As 16-bit values they are 8 bytes."""

type Raw = list[Value]
"""A lane's channels of one token, as two pairs."""


def has_channels_first(conv: Global) -> bool:
    """On the host: whether the last axes are `[C, columns]`, and not `[columns, C]`."""
    return bool(conv.shape[-1] < DIM)


def slides(conv: Global) -> bool:
    """Of a scratch's windows: each token's is the last one's, moved on by a tap."""
    return bool(conv.strides[-3] == conv.strides[-1 if has_channels_first(conv) else -2])


@dataclasses.dataclass(frozen=True)
class Order:
    """How a pool's windows lie. A kernel is told, because it may not know the shapes."""

    channels_first: bool
    is_packed: bool
    """Channels first and 16 bits each, with a lane's twelve values in three aligned runs of 8 bytes."""
    slides: bool

    @classmethod
    def of(cls, conv: Buffer, *, slides: bool = False) -> "Order":
        whole = dataclasses.replace(conv, shape=conv.shape[:-1], strides=(*conv.strides[:-2], 1))
        is_dense = conv.shape[-1] == TAPS and conv.strides[-2:] == (TAPS, 1)
        return cls(
            has_channels_first(conv), bool(is_dense and conv.dtype.itemsize == 2 and whole.alignment >= 8), slides
        )

    def window(self, conv: Global) -> "Window":
        """`conv` has two axes."""
        if self.channels_first:
            conv = Global(conv.base, conv.dtype, conv.shape[::-1], conv.strides[::-1], aligned=False)
        return Window(conv, self)


def _transposed(words: list[Value], rows: int, columns: int) -> list[Value]:
    """Of a matrix of halves."""
    places = [row * columns + column for column in range(columns) for row in range(rows)]
    return [packed.pair_from(words, *two) for two in itertools.batched(places, 2)]


@dataclasses.dataclass(frozen=True)
class Window:
    taps: Global
    """`[at least 3, C]`."""
    order: Order

    def moved(self, taps: Value) -> "Window":
        return Window(self.taps.run(taps, TAPS), self.order)

    def fetch(self, channel: Value, where: Value, other: int | None = None) -> list[Value]:
        """Apart from `unpack`, so that other work can go between."""
        size = self.taps.dtype.itemsize

        def load(tap: int, count: int, alignment: int) -> list[Value]:
            return self.taps.at(tap, channel).load_in_pieces(count * size, alignment, where=where, other=other)

        if self.order.is_packed:
            return load(0, TAPS * CHANNELS, 8)
        if self.taps.aligned:
            return [x for tap in range(TAPS) for x in load(tap, CHANNELS, 16)]
        pointers = (self.taps.at(tap, channel + i) for tap in range(TAPS) for i in range(CHANNELS))
        return memory.pack([x.load(size, where=where, other=other)[0] for x in pointers], size)

    def unpack(self, fetched: list[Value], dtype: np.dtype) -> list[Raw]:
        words = _transposed(fetched, CHANNELS, TAPS) if self.order.is_packed else fetched
        words = floats.convert(words, self.taps.dtype, dtype)
        return list(map(list, itertools.batched(words, len(words) // TAPS)))

    def store(self, channel: Value, inputs: list[Raw], dtype: np.dtype, where: Value, is_first: Value = True) -> None:
        """Where windows slide, only a request's first has older taps that are not there already."""
        size, inputs = self.taps.dtype.itemsize, [floats.convert(x, dtype, self.taps.dtype) for x in inputs]
        if self.order.is_packed:
            words = _transposed(list(itertools.chain(*inputs)), TAPS, CHANNELS)
            for i, pairs in enumerate(itertools.batched(words, 2)):
                self.taps.at(0, channel).store(8, pairs, offset=8 * i, where=where)
            return
        for tap, words in enumerate(inputs):
            is_new = tap == TAPS - 1 or not self.order.slides or is_first
            if is_new is not False:
                self._store_tap(tap, channel, words, size, where & is_new)

    def _store_tap(self, tap: int, channel: Value, words: list[Value], size: int, where: Value) -> None:
        if self.taps.aligned:
            self.taps.at(tap, channel).store(CHANNELS * size, words, where=where)
            return
        values = words if size == 4 else [half for word in words for half in (word, lanes.shift_right(word, 16))]
        for i, value in enumerate(values):
            self.taps.at(tap, channel + i).store(size, [value], where=where)


def or_history(token: Value, raw: Raw, history: list[Raw]) -> Raw:
    """`raw`, unless the token precedes its request's first."""
    for tap, earlier in enumerate(history):
        raw = [lanes.pick(token == tap - TAPS, a, b) for a, b in zip(earlier, raw, strict=True)]
    return raw
