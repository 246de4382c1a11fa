"""What the kernels need to know of the keys that a row attends to. `latent` and `blocks` have a kind each."""

from collections.abc import Callable
from typing import Protocol

from jax import lax

from pallas_kernels.attention.rows import Row
from pallas_kernels.gpu import lanes
from pallas_kernels.gpu.memory import Global
from pallas_kernels.gpu.ptx import Value

_LINE_ENTRIES = 16
"""In 128 bytes, at least."""
_LOADS = 8
"""For each lane, in one turn of `used`."""


class Listing(Protocol):
    """One row's keys for one KV head, in tiles. It trusts nothing that it reads."""

    def stop(self, first: Value, stop: Value) -> Value:
        """Of these tiles, the one from which on all are empty. A whole warp must ask."""

    def entry(self, tile: Value, number: Value) -> Value:
        """Of one of a tile's keys. Reading it and using it are two steps, so that other work can go between."""

    def row(self, tile: Value, number: Value, entry: Value) -> Row:
        """The key, followed by its value, if that is not a part of it."""


class Lists(Protocol):
    """A pytree."""

    @property
    def key_pieces(self) -> int: ...

    @property
    def value_pieces(self) -> range:
        """Which of a row's pieces they are."""

    @property
    def is_fp8(self) -> bool: ...

    def prefetch(self, row: Value, kv_head: Value, first: Value, stop: Value, thread: Value) -> None:
        """What a listing reads first for these tiles. A warpgroup asks."""

    def open(self, row: Value, kv_head: Value) -> Listing: ...


def pieces(lists: Lists) -> int:
    return max(lists.key_pieces, lists.value_pieces.stop)


def prefetch(entries: Global, first: Value, stop: Value, thread: Value) -> None:
    """The start of a range."""
    place = first + _LINE_ENTRIES * thread
    entries.at(place).prefetch(where=(place >= 0) & (place < lanes.least(stop, entries.shape[0])))


def used(entries: Global, first: Value, stop: Value, counts: Callable[[Value], Value]) -> Value:
    """The place after the last entry of a range that counts, or `first`. It starts at the end: most lists are full."""
    lane = lanes.thread_index() & 31

    def look(state: tuple[Value, Value]) -> tuple[Value, Value]:
        places = [state[0] - 1 - lane - 32 * i for i in range(_LOADS)]
        found = [entries.integer(place, where=place >= first) for place in places]
        last = lanes.largest([lanes.pick(counts(x), place + 1, first) for x, place in zip(found, places, strict=True)])
        return state[0] - 32 * _LOADS, lanes.warp_reduce("max", last)

    start: tuple[Value, Value] = lanes.i32(lanes.least(stop, entries.shape[0])), lanes.i32(first)
    return lax.while_loop(lambda state: (state[0] > first) & (state[1] == first), look, start)[1]
