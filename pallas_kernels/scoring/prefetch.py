"""Follows lengths and tables to each stretch's first keys while the previous kernel still runs.

What it reads may be stale or half written, so nothing comes of it but hints to L2. Two warps of each CTA in the first
half of the grid do it for one CTA, because the last ones may find no room until that kernel has ended.
"""

from collections.abc import Callable

from jax.experimental import pallas as pl

from pallas_kernels.gpu import lanes
from pallas_kernels.gpu.kernel import Cta
from pallas_kernels.gpu.memory import Global
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.groups import Group
from pallas_kernels.schedule import Schedule, Stretch
from pallas_kernels.scoring.config import Config
from pallas_kernels.scoring.context import BLOCK, Context
from pallas_kernels.scoring.pages import Pool
from pallas_kernels.scoring.queries import Queries
from pallas_kernels.scoring.stream import KeyStream

_MOST_ROWS = 8


def prefetch(
    cta: Cta,
    config: Config,
    pool: Pool,
    context: Context,
    queries: Queries[Global],
    schedule: Schedule,
    group_of: Callable[[Value], Group],
) -> None:
    thread, helper = cta.thread & 63, lanes.warp_index(cta.thread) >> 1
    index = 2 * cta.index + helper

    @pl.when((helper < 2) & (index < config.ctas) & (schedule.rows <= _MOST_ROWS))
    def _() -> None:
        @schedule.for_each_stretch(cta.thread, index, config.ctas)
        def _(stretch: Stretch) -> None:
            group = group_of(stretch.row)

            @lanes.for_each(group.first, group.first + group.count)
            def _(row: Value) -> None:
                for array in filter(None, (queries.q, queries.scales)):
                    for element in (0, array.shape[2] - 1):
                        array.at(row, thread, element).prefetch(where=thread < config.real_heads)
                queries.weights.at(row).prefetch(where=thread == 0)

            keys = KeyStream(cta.thread, config.tiles, pool, context, group.first, stretch.length, stretch.stop)
            keys.prefetch(stretch.first * config.chunk + thread * BLOCK)
