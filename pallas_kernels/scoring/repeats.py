"""Finds the keys of a CTA that a later key of the batch would overwrite, so that the last for a slot is stored.

The CTA lists its slots in a hash table, then looks up its own slots and all later ones. A look-up ends at the first
entry of its slot, which then stands for all of them, so repeats do not lengthen it.

Shared memory, in words:
    entries    1,024        for each key, the entry that stands for its slot
    heads      2,048        for each hash, the first entry of its chain, or -1
    latest     1,024        for each entry, the last key with its slot
    links      1,024 x 2    for each entry, its slot and the next entry
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

from jax import lax

from pallas_kernels.gpu import lanes
from pallas_kernels.gpu.kernel import Cta
from pallas_kernels.gpu.memory import Global, Shared
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.scoring.batch import MOST_EACH, THREADS, Part

_HASH_BITS = 11
_GOLDEN = 0x9E3779B1
"""2^32 over the golden ratio, whose multiples spread evenly over a word's top bits."""
_READS_IN_FLIGHT = 8
_OF_A_LATER_CTA = MOST_EACH
"""In `latest`."""

SHARED_WORDS = {"heads": 1 << _HASH_BITS, "links": 2 * MOST_EACH, "latest": MOST_EACH, "entries": MOST_EACH}


class _Walk(NamedTuple):
    """Along a chain."""

    entry: Value
    result: Value


class _Scan(NamedTuple):
    """Over the later keys."""

    slots: list[Value]
    """The next few, read ahead."""
    marked: Value
    """The slot that this thread last marked. It skips that, or padding would have all threads update one word."""


def prepare(cta: Cta) -> None:
    """Call first. It needs no input, so it can overlap the previous kernel."""
    for start in range(0, SHARED_WORDS["heads"], 4 * THREADS):
        cta.shared.heads.store(start + 4 * cta.thread, -1, -1, -1, -1)
    lanes.sync_cta()  # Every chain is empty.


def find(cta: Cta, part: Part, stop: Value, slots: Global, slot_of: Callable[[Value], Value]) -> None:
    """Prepares `is_last`, for a batch that ends at `stop`. `slot_of(key)` is negative if nothing is to be stored."""
    links, latest, entries = cta.shared.links, cta.shared.latest, cta.shared.entries

    def fetch(start: Value) -> list[Value]:
        """Only the low words, unchecked: few will match."""
        keys = [part.first + start + i * THREADS for i in range(_READS_IN_FLIGHT)]
        return [slots.at(key).load(4, where=key < stop, other=-1)[0] for key in keys]

    first_later_slots = fetch(part.count + cta.thread)

    # List our own slots.
    @lanes.for_each(cta.thread, part.count, THREADS)
    def _(i: Value) -> None:
        slot = slot_of(part.first + i)
        links.store(2 * i, slot, _head(cta, slot).exchange(i, where=slot >= 0))
        latest.store(i, -1)

    lanes.sync_cta()  # The table is complete.

    # Look them up. The last threads go first, since the first have the most later keys.
    @lanes.for_each(THREADS - 1 - cta.thread, part.count, THREADS)
    def _(i: Value) -> None:
        (slot,) = links.load(2 * i)
        entries.store(i, entry := _search(cta, slot, _head(cta, slot).load(0)[0], lambda entry: entry, i))
        latest.update("max", entry, i)

    # Look up all later ones.
    def mark(key: Value, marked: Value, entry: Value) -> Value:
        slot = slot_of(part.first + key)
        latest.update("max", entry, _OF_A_LATER_CTA, where=slot >= 0)
        return lanes.pick(slot >= 0, slot, marked)

    def look_up(start: Value, scan: _Scan) -> _Scan:
        following, marked = fetch(start + _READS_IN_FLIGHT * THREADS), scan.marked
        heads = [_head(cta, slot).load(0)[0] for slot in scan.slots]
        for i, (slot, head) in enumerate(zip(scan.slots, heads, strict=True)):
            found = functools.partial(mark, start + i * THREADS, marked)
            marked = _search(cta, slot, lanes.pick(slot != marked, head, -1), found, marked)
        return _Scan(following, marked)

    first_scan = _Scan(first_later_slots, lanes.i32(-1))
    lanes.repeat(part.count + cta.thread, stop - part.first, _READS_IN_FLIGHT * THREADS, look_up, first_scan)
    lanes.sync_cta()  # Every entry knows its last key.


def is_last(cta: Cta, key: Value) -> Value:
    """Whether no later key has the slot of this one, which is counted from the CTA's first."""
    return cta.shared.latest.load(cta.shared.entries.load(key)[0])[0] == key


def _head(cta: Cta, slot: Value) -> Shared:
    return cta.shared.heads + lanes.shift_right(slot * lanes.i32(_GOLDEN), 32 - _HASH_BITS)


def _search(cta: Cta, slot: Value, head: Value, found: Callable[[Value], Value], otherwise: Value) -> Value:
    """`found(the slot's first entry)`, if it has one. No entry has a negative slot."""

    def step(walk: _Walk) -> _Walk:
        listed, following = cta.shared.links.load(2 * walk.entry, 2)
        return lax.cond(
            listed == slot, lambda: _Walk(lanes.i32(-1), found(walk.entry)), lambda: _Walk(following, walk.result)
        )

    return lax.while_loop(lambda walk: walk.entry >= 0, step, _Walk(head, otherwise)).result
