"""The launches of an indexer layer: sorting a consumer's lists, scoring and selection, for each tile of rows."""

import dataclasses
from typing import Any

from pallas_kernels import scalars, tables
from pallas_kernels.fp4.context import BLOCK
from pallas_kernels.fp4.inputs import Inputs
from pallas_kernels.fp4.window import Window
from pallas_kernels.gpu.kernel import Buffer, Launcher, Size
from pallas_kernels.indexer import config, kernels, sort, tiling
from pallas_kernels.records import Selection
from pallas_kernels.topk import maxima, select
from pallas_kernels.topk.op import output_rows


@dataclasses.dataclass(frozen=True)
class Layer:
    """With a `world` of several ranks, the results hold only the rows of this `rank`."""

    inputs: Inputs
    k: int
    memory_budget: int | None
    rank: Any = 0
    world: int = 1
    candidates: Buffer | None = None
    is_sorted: bool = True
    num_candidates: int = 0

    @classmethod
    def of(cls, **arguments: Any) -> "Layer":
        own = {field.name: arguments.pop(field.name) for field in dataclasses.fields(cls) if field.name in arguments}
        return cls(Inputs(**arguments), **own)

    @property
    def rows(self) -> int:
        return -(-self.inputs.rows // self.world)

    @property
    def scratch(self) -> tiling.Scratch:
        listed = None if self.candidates is None else self.candidates.shape[1]
        return tiling.Scratch(tables.capacity(self.inputs.table), listed)

    def launch(self, launcher: Launcher, out: Selection, published: Buffer | None = None) -> None:
        outputs = [x for x in (out.positions, out.slots, published) if x]
        self.inputs.check_layout()
        if not (out_rows := output_rows(*outputs)):
            return
        scratch, jobs = self.scratch, 1 if published is None else 2
        is_coarse = self.inputs.is_coarse(launcher)
        budget = self.memory_budget or (
            tiling.PREFILL_BUDGET if is_coarse and launcher.passes_sizes else tiling.DEFAULT_BUDGET
        )
        tiled = is_coarse or self.world > 1 or self.rows > scratch.fitting(budget)
        if tiled and self.rows:
            rows = grid = scratch.tile(self.rows, budget)
            chosen, k = config.for_many_rows(launcher, self.k)
        else:
            rows, grid = self.rows, out_rows
            chosen, k = config.for_decode(launcher, rows * jobs, scratch, self.k)
        if self.memory_budget:
            launcher.reserve(scratch.reserved(self.rows, self.memory_budget))
        scores = launcher.empty((rows, scratch.width), "int16")
        best = (
            maxima.allocate(launcher, rows, scratch.width, BLOCK, scores.dtype) if chosen.group or published else None
        )
        lists = None if self.is_sorted or not rows else launcher.empty((rows, scratch.listed or 0), "int32")
        reused = [x for x in (scores, best, lists) if x]

        def run(window: Window | None) -> None:
            context = self.inputs.context(self.candidates, is_sorted=True)
            if lists:
                launcher.launch(
                    sort.sort_candidates,
                    dict(context=context, window=window, out=lists),
                    updates=[lists],
                    grid=rows,
                    threads=sort.THREADS,
                    shared=sort.shared_words(scratch.capacity),
                )
                context = dataclasses.replace(context, candidates=lists, lists_are_scratch=True)
            self.inputs.score(
                launcher, context, scores, best, window=window, width=config.width_class(launcher, scratch)
            )
            launcher.launch(
                kernels.select_positions,
                dict(
                    context=context,
                    window=window,
                    scores=scores,
                    block_maxima=best,
                    out=out,
                    k=k,
                    config=chosen,
                    published=published,
                    num_candidates=self.num_candidates,
                ),
                # Unless this seems to change the scratch, XLA may copy that for the next tile to write.
                updates=outputs + (reused if window else []),
                grid=grid * jobs,
                **select.resources(chosen, self.num_candidates),
            )

        if tiled and rows:
            place = Size(rows), scalars.operand(self.rank), Size(self.rows)
            launcher.for_each(out_rows, rows, outputs + reused, lambda first: run(Window(first, *place)))
        else:
            run(None)
