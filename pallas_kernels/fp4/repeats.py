"""Finds the keys of a block that a later key of the batch would overwrite, so that the last for a slot is stored.

The block lists its slots in a hash table, then looks up every slot from its own first to the batch's last.
"""

from collections.abc import Callable

from jax import lax

from pallas_kernels.gpu import lanes
from pallas_kernels.gpu.kernel import Block
from pallas_kernels.gpu.memory import Shared
from pallas_kernels.gpu.ptx import Value

MOST_KEYS = 1024
"""In a block."""
SHARED_WORDS = {"heads": 2048, "links": 2 * MOST_KEYS, "overwritten": MOST_KEYS}
_BATCH = 8


def _head(block: Block, slot: Value) -> Shared:
    return block.shared.heads + lanes.shift_right(slot * lanes.i32(0x9E3779B1), 21)


def prepare(block: Block, threads: int) -> None:
    for start in range(0, SHARED_WORDS["heads"], 4 * threads):
        block.shared.heads.store(start + 4 * block.thread, -1, -1, -1, -1)
    lanes.sync_block()


def find(block: Block, threads: int, first: Value, own: Value, total: Value, slot: Callable[[Value], Value]) -> None:
    """Makes `overwritten[i]` nonzero for key `first + i`. `slot(key)` is negative if nothing is to be stored."""
    links, overwritten = block.shared.links, block.shared.overwritten

    def fetch(start: Value) -> list[Value]:
        return [slot(first + start + i * threads) for i in range(_BATCH)]

    first_slots = fetch(block.thread)

    @lanes.for_each(block.thread, own, threads)
    def _(i: Value) -> None:
        mine = slot(first + i)
        links.store(2 * i, mine, _head(block, mine).exchange(i, where=mine >= 0))
        overwritten.store(i, 0)

    lanes.sync_block()

    def walk(later: Value, its_slot: Value, start: Value) -> None:
        def step(i: Value) -> Value:
            listed, following = links.load(2 * i, 2)
            overwritten.update("or", i, 1, where=(listed == its_slot) & (i < later))
            return following

        lax.while_loop(lambda i: i >= 0, step, lanes.pick(its_slot >= 0, start, -1))

    def look_up(start: Value, slots: list[Value]) -> list[Value]:
        following = fetch(start + _BATCH * threads)
        for i, (its_slot, (head,)) in enumerate(zip(slots, [_head(block, x).load(0) for x in slots], strict=True)):
            walk(start + i * threads, its_slot, head)
        return following

    lanes.repeat(block.thread, total - first, _BATCH * threads, look_up, first_slots)
    lanes.sync_block()
