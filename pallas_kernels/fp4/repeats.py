"""Finds the keys of a block that a later key of the batch would overwrite, so that the last for a slot is stored.

The block lists its slots in a hash table, then looks up its own slots and all later ones. A
look-up ends at the first entry of its slot, which then stands for all of them, so repeats do not lengthen it.
"""

import functools
from collections.abc import Callable

from jax import lax

from pallas_kernels.gpu import lanes
from pallas_kernels.gpu.kernel import Block
from pallas_kernels.gpu.memory import Global, Shared
from pallas_kernels.gpu.ptx import Value

MOST_KEYS = 1024
"""In a block."""
SHARED_WORDS = {"heads": 2048, "links": 2 * MOST_KEYS, "latest": MOST_KEYS, "entries": MOST_KEYS}
_BATCH = 8


def _head(block: Block, slot: Value) -> Shared:
    return block.shared.heads + lanes.shift_right(slot * lanes.i32(0x9E3779B1), 21)


def prepare(block: Block, threads: int) -> None:
    for start in range(0, SHARED_WORDS["heads"], 4 * threads):
        block.shared.heads.store(start + 4 * block.thread, -1, -1, -1, -1)
    lanes.sync_block()


def find(
    block: Block, threads: int, first: Value, own: Value, total: Value, slots: Global, slot: Callable[[Value], Value]
) -> None:
    """Prepares `is_last`, for `own` keys from `first` on. `slot(key)` is negative if nothing is to be stored."""
    links, latest, entries = block.shared.links, block.shared.latest, block.shared.entries

    def fetch(start: Value) -> list[Value]:
        """Only the low words, unchecked: few will match."""
        keys = [first + start + i * threads for i in range(_BATCH)]
        return [slots.at(key).load(4, where=key < total, other=-1)[0] for key in keys]

    first_slots = fetch(own + block.thread)

    @lanes.for_each(block.thread, own, threads)
    def _(i: Value) -> None:
        mine = slot(first + i)
        links.store(2 * i, mine, _head(block, mine).exchange(i, where=mine >= 0))
        latest.store(i, -1)

    lanes.sync_block()

    def search(wanted: Value, start: Value, meet: Callable[[Value], Value], otherwise: Value) -> Value:
        """`meet(the slot's first entry)`, if it has one. No entry has a negative slot."""

        def step(state: tuple[Value, Value]) -> tuple[Value, Value]:
            listed, following = links.load(2 * state[0], 2)
            return lax.cond(listed == wanted, lambda: (lanes.i32(-1), meet(state[0])), lambda: (following, state[1]))

        return lax.while_loop(lambda state: state[0] >= 0, step, (start, otherwise))[1]

    @lanes.for_each(threads - 1 - block.thread, own, threads)  # The first threads have the most later keys.
    def _(i: Value) -> None:
        (mine,) = links.load(2 * i)
        entries.store(i, entry := search(mine, _head(block, mine).load(0)[0], lambda entry: entry, i))
        latest.update("max", entry, i)

    def overwrite(key: Value, done: Value, entry: Value) -> Value:
        its_slot = slot(first + key)
        latest.update("max", entry, MOST_KEYS, where=its_slot >= 0)
        return lanes.pick(its_slot >= 0, its_slot, done)

    def look_up(start: Value, carry: tuple[list[Value], Value]) -> tuple[list[Value], Value]:
        """A thread skips the slot that it last overwrote, or padding would have all threads update one word."""
        (words, done), following = carry, fetch(start + _BATCH * threads)
        for i, (word, (head,)) in enumerate(zip(words, [_head(block, x).load(0) for x in words], strict=True)):
            meet = functools.partial(overwrite, start + i * threads, done)
            done = search(word, lanes.pick(word != done, head, -1), meet, done)
        return following, done

    lanes.repeat(own + block.thread, total - first, _BATCH * threads, look_up, (first_slots, lanes.i32(-1)))
    lanes.sync_block()


def is_last(block: Block, key: Value) -> Value:
    """Whether no later key has the slot of this one, which is counted from the block's first."""
    return block.shared.latest.load(block.shared.entries.load(key)[0])[0] == key
