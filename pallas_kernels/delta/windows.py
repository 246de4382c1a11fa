"""A window: the convolution's last three inputs, in whichever layout and type an engine keeps them.

A lane has four channels.
"""

import dataclasses

import numpy as np

from pallas_kernels.delta.pools import Pools
from pallas_kernels.gpu import floats, lanes, memory
from pallas_kernels.gpu.memory import Global
from pallas_kernels.gpu.ptx import Value

TAPS = 3


def has_channels_first(conv: Global) -> bool:
    """On the host: whether the last axes are `[C, 3]`, and not `[3, C]`."""
    return bool(conv.shape[-1] == TAPS)


@dataclasses.dataclass(frozen=True)
class ChannelsFirst:
    """A kernel is told, because it may not know the shapes."""

    state: bool
    scratch: bool

    @classmethod
    def of(cls, state: Pools, scratch: Pools | None) -> "ChannelsFirst":
        return cls(has_channels_first(state.conv), scratch is not None and has_channels_first(scratch.conv))


def by_tap[T: Pools](record: T, channels_first: bool) -> T:
    """A state or scratch whose `conv` is indexed `[..., tap, channel]`."""
    if not channels_first:
        return record
    conv = record.conv
    shape, strides = ((*x[:-2], x[-1], x[-2]) for x in (conv.shape, conv.strides))
    return dataclasses.replace(record, conv=Global(conv.base, conv.dtype, shape, strides, aligned=False))


def load(window: Global, tap: Value, channel: Value, dtype: np.dtype, where: Value) -> list[Value]:
    """As words of `dtype`."""
    size = window.dtype.itemsize
    if window.aligned:
        words = window.at(tap, channel).load(4 * size, where=where)
    else:
        words = memory.pack([window.at(tap, channel + i).load(size, where=where)[0] for i in range(4)], size)
    return floats.convert(words, window.dtype, dtype)


def store(window: Global, tap: Value, channel: Value, words: list[Value], dtype: np.dtype, where: Value) -> None:
    """From words of `dtype`."""
    size, words = window.dtype.itemsize, floats.convert(words, dtype, window.dtype)
    if window.aligned:
        window.at(tap, channel).store(4 * size, words, where=where)
        return
    values = words if size == 4 else [half for word in words for half in (word, lanes.shift_right(word, 16))]
    for i, value in enumerate(values):
        window.at(tap, channel + i).store(size, [value], where=where)
