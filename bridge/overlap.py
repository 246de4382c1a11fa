"""Refuses a call that would write memory which another of its tensors uses. Views that only interleave are fine."""

import functools
import types
from collections.abc import Sequence

import numpy as np
import torch

_EFFORT = 10**5
"""The exact question is NP-complete. What NumPy cannot settle in this many steps is let through."""
_SOME_ADDRESS = 2**60

type _Layout = tuple[tuple[int, ...], tuple[int, ...], int]


def _layout(x: torch.Tensor) -> _Layout:
    return x.shape, x.stride(), x.itemsize


@functools.lru_cache(maxsize=1024)
def _intersect(first: _Layout, second: _Layout, distance: int) -> bool:
    def unread_array(address: int, shape: tuple[int, ...], strides: tuple[int, ...], size: int) -> np.ndarray:
        form = dict(data=(address, True), shape=tuple(shape), strides=tuple(size * n for n in strides))
        return np.asarray(types.SimpleNamespace(__array_interface__=form | dict(typestr=f"<i{size}", version=3)))

    try:
        arrays = unread_array(_SOME_ADDRESS, *first), unread_array(_SOME_ADDRESS + distance, *second)
        return np.shares_memory(*arrays, max_work=_EFFORT)
    except np.exceptions.TooHardError:
        return False


def check(
    names: Sequence[str],
    tensors: Sequence[torch.Tensor],
    addresses: Sequence[int],
    spans: Sequence[int],
    written: Sequence[int],
) -> None:
    """`spans` are in bytes, and `written` are places in the other lists."""
    for i in written:
        start, end = addresses[i], addresses[i] + spans[i]
        for j, address in enumerate(addresses):
            is_near = address < end and start < address + spans[j] and i != j
            if is_near and _intersect(_layout(tensors[i]), _layout(tensors[j]), address - start):
                raise ValueError(f"{names[i]} is written, so it must not overlap {names[j]}; give it memory of its own")
