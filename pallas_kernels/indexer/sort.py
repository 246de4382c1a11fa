"""The kernel that puts candidate lists in order: a CTA for each row marks the ids in a bitmap and reads them back.

Ties go to the lower position and results ascend, which a consumer's columns give for free once its list is sorted.

Shared memory:
    bitmap    a bit for each block    8 KiB, or 32 for a capacity over 2^19
    sums      a word for each warp, for the scan

It is bound by the latency of its three barriers and of reading the list.
"""

from jax.experimental import pallas as pl

from pallas_kernels.checks import MAX_WIDTH
from pallas_kernels.gpu import lanes, scan
from pallas_kernels.gpu.kernel import Cta
from pallas_kernels.gpu.launcher import Resources
from pallas_kernels.gpu.memory import Global
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.scoring.context import BLOCK, Context
from pallas_kernels.scoring.slab import Slab

_THREADS = 512
_READS_IN_FLIGHT = 4
_USUAL_CAPACITY = 2**19


def resources(capacity: int) -> Resources:
    """Two sizes, so two kernels."""
    positions = _USUAL_CAPACITY if capacity <= _USUAL_CAPACITY else MAX_WIDTH
    return Resources(_THREADS, shared={"bitmap": positions // (32 * BLOCK), "sums": 32})


def sort_candidates(cta: Cta, *, context: Context, within: Slab | None, out: Global) -> None:
    """Also drops repeated ids and those of no visible block, and pads with -1."""
    lanes.await_previous_kernel()
    if within:
        context = context.within(within.opened())
    pl.when(cta.index < context.rows)(lambda: _sort_row(cta, context, out))


def _sort_row(cta: Cta, context: Context, out: Global) -> None:
    row, thread, bitmap, listed, candidates = cta.index, cta.thread, cta.shared.bitmap, out.shape[1], context.candidates
    assert candidates

    def fetch(start: Value) -> list[Value]:
        indices = [start + i * _THREADS for i in range(_READS_IN_FLIGHT)]
        return [candidates.integer(row, index, where=index < listed) for index in indices]

    # Each thread owns a run of the bitmap's words, and clears it.
    first_ids = fetch(thread)
    visible = lanes.divide_up(context.length(row), BLOCK)
    each = lanes.divide_up(visible, 32 * _THREADS)
    mine = thread * each, (thread + 1) * each
    lanes.for_each(*mine)(lambda word: bitmap.store(word, 0))
    lanes.sync_cta()  # The bitmap is clear.

    def mark(start: Value, ids: list[Value]) -> list[Value]:
        following = fetch(start + _READS_IN_FLIGHT * _THREADS)
        for x in ids:
            bitmap.update("or", x >> 5, 1 << (x & 31), where=lanes.below(x, visible))
        return following

    lanes.repeat(thread, listed, _READS_IN_FLIGHT * _THREADS, mark, first_ids)
    lanes.sync_cta()  # Every id is marked.

    # Each thread counts the ids in its run, learns where they go, and writes them.
    def count_word(word: Value, count: Value) -> Value:
        return count + lanes.count_bits(bitmap.load(word)[0])

    def write_word(word: Value, at: Value) -> Value:
        (bits,) = bitmap.load(word)
        end = at + lanes.count_bits(bits)
        scan.for_each_bit(bits, end, lambda bit, column: out.at(row, column).store(4, [word * 32 + bit]))
        return end

    count = lanes.repeat(*mine, 1, count_word, lanes.ZERO)
    before, total = scan.cta_scan(thread, _THREADS, cta.shared.sums, count)
    lanes.repeat(*mine, 1, write_word, before)
    lanes.for_each(total + thread, listed, _THREADS)(lambda column: out.at(row, column).store(4, [-1]))
