"""The kernel that puts candidate lists in order: a block per row marks the ids in a bitmap and reads them back.

Ties go to the lower position and results ascend, which compact columns give for free once their list is sorted.
"""

from jax.experimental import pallas as pl

from pallas_kernels.checks import MAX_WIDTH
from pallas_kernels.fp4.context import BLOCK, Context
from pallas_kernels.fp4.window import Window
from pallas_kernels.gpu import lanes, scan
from pallas_kernels.gpu.kernel import Block
from pallas_kernels.gpu.memory import Global
from pallas_kernels.gpu.ptx import Value

THREADS = 512
_BATCH = 4
_USUAL_CAPACITY = 2**19


def shared_words(capacity: int) -> dict[str, int]:
    """Two sizes, so two kernels."""
    return {"bitmap": (_USUAL_CAPACITY if capacity <= _USUAL_CAPACITY else MAX_WIDTH) // (32 * BLOCK), "sums": 32}


def sort_candidates(block: Block, *, context: Context, window: Window | None, out: Global) -> None:
    """Also drops repeated ids and those of no visible block, and pads with -1."""
    lanes.await_previous_kernel()
    if window:
        context = context.within(window.opened())
    pl.when(block.index < context.rows)(lambda: _sort_row(block, context, out))


def _sort_row(block: Block, context: Context, out: Global) -> None:
    row, thread, bitmap, sums = block.index, block.thread, block.shared.bitmap, block.shared.sums
    listed = out.shape[1]

    def fetch(start: Value) -> list[Value]:
        indices = [start + i * THREADS for i in range(_BATCH)]
        return [context.candidates.integer(row, index, where=index < listed) for index in indices]

    first_ids = fetch(thread)
    visible = lanes.divide_up(context.length(row), BLOCK)
    each = lanes.divide_up(visible, 32 * THREADS)
    mine = thread * each, (thread + 1) * each
    lanes.for_each(*mine)(lambda word: bitmap.store(word, 0))
    lanes.sync_block()

    def mark(start: Value, ids: list[Value]) -> list[Value]:
        following = fetch(start + _BATCH * THREADS)
        for x in ids:
            bitmap.update("or", x >> 5, 1 << (x & 31), where=lanes.below(x, visible))
        return following

    lanes.repeat(thread, listed, _BATCH * THREADS, mark, first_ids)
    lanes.sync_block()
    count = lanes.repeat(*mine, 1, lambda word, n: n + lanes.count_bits(bitmap.load(word)[0]), lanes.i32(0))
    before, total = scan.block_scan(thread, THREADS, sums, count)

    def write_word(word: Value, at: Value) -> Value:
        (bits,) = bitmap.load(word)
        end = at + lanes.count_bits(bits)
        scan.for_each_bit(bits, end, lambda bit, column: out.at(row, column).store(4, [word * 32 + bit]))
        return end

    lanes.repeat(*mine, 1, write_word, before)
    lanes.for_each(total + thread, listed, THREADS)(lambda column: out.at(row, column).store(4, [-1]))
