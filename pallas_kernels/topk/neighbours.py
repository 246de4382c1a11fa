"""CTAs that each select from a row of their own, but work out maxima together if their rows are uneven.

One CTA streams only a small part of what memory can deliver, so one long row among short ones would keep the GPU
waiting. Neighbours form a cluster. If they share, each row's runs (`maxima.RUN`) are dealt to them in turn, and the
row's own CTA then reads the maxima from where they lie. With four neighbours:

    run of row 1      0  1  2  3  4  5  6  7  8 ..
    reduced by        0  1  2  3  0  1  2  3  0 ..       into the second quarter of that CTA's maxima

If the rows are about even, each CTA keeps to its own and waits for nobody.
"""

from collections.abc import Callable

from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.gpu import lanes
from pallas_kernels.gpu.kernel import Cta
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.topk import maxima
from pallas_kernels.topk.config import Config
from pallas_kernels.topk.ordinals import Row
from pallas_kernels.topk.team import Loader


def reduce(cta: Cta, config: Config, row_of: Callable[[Value], Row]) -> tuple[Loader, Value]:
    """`row_of(member)`. Returns the loader of this CTA's row's maxima, and whether the neighbours have shared."""
    neighbours, lane, memory = config.neighbours, cta.thread & 31, cta.shared.maxima

    def work(scores: Row) -> Value:
        return lanes.pick(scores.end > config.direct, scores.end, 0)

    each = work(row_of(lane & (neighbours - 1)))
    most, total = lanes.warp_reduce("max", each), lanes.warp_reduce("add", lanes.pick(lane < neighbours, each, 0))
    share = 2 * most * neighbours > 3 * total  # The longest row is over 1.5 times the mean.
    sharer_bits = lanes.pick(share, neighbours.bit_length() - 1, 0)
    per_run, per_row = 8 * maxima.RUN // config.segment, config.longest // (config.segment * neighbours)

    def word(owner: Value, index: Value) -> Value:
        """Where a maximum of the owner's row lies, in the CTA that has it."""
        turn = lanes.divide(index, per_run) >> sharer_bits
        return lanes.pick(share, owner * per_row, 0) + turn * per_run + (index & (per_run - 1))

    @lanes.for_each(lanes.pick(share, 0, cta.member), lanes.pick(share, neighbours, cta.member + 1))
    def _(owner: Value) -> None:
        scores = row_of(owner)
        first_run = (cta.thread >> 5 << sharer_bits) + lanes.pick(share, cta.member, 0)
        stop = lanes.divide_up(work(scores), 8 * config.segment) * config.segment  # Whole octets of maxima.
        step = config.threads // 32 * maxima.RUN << sharer_bits

        def write(index: Value, best: Value, where: Value) -> None:
            memory.store(word(owner, index), best, where=where)

        maxima.for_each_segment(scores, config.segment, first_run * maxima.RUN, stop, step, write)

    lax.cond(share, lanes.sync_cluster, lanes.sync_cta)  # The maxima are complete.

    def locate(index: Value) -> tuple[Value, Value]:
        holder = lanes.pick(share, lanes.divide(index, per_run) & (neighbours - 1), cta.member)
        return word(cta.member, index), holder

    return maxima.loader(memory, locate), share


def part_company(have_shared: Value) -> None:
    """Call last. No CTA may exit while another reads its maxima."""
    pl.when(have_shared)(lanes.sync_cluster)
