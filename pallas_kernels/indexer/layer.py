"""The launches of an indexer layer. For each slab of rows they are:

sort_candidates     for a consumer whose lists are not promised to be sorted
a scorer            writes each row's ordinals, and the best of each block, to the scratch; a consumer may have two
select_positions    writes the selection, and for a source layer the candidates
"""

import dataclasses

from pallas_kernels import scalars, tables
from pallas_kernels.gpu.buffer import Buffer, Size
from pallas_kernels.gpu.launcher import Launcher, bind
from pallas_kernels.indexer import config, formats, kernels, sort
from pallas_kernels.indexer.scratch import DEFAULT_BUDGET, PREFILL_BUDGET, Scratch
from pallas_kernels.op import arguments
from pallas_kernels.records import Selection
from pallas_kernels.scoring import arithmetic
from pallas_kernels.scoring.context import BLOCK, Kept
from pallas_kernels.scoring.op import Scorer, Scoring
from pallas_kernels.scoring.slab import Slab
from pallas_kernels.topk import maxima, select
from pallas_kernels.topk.launch import output_rows


@arguments
class Layer[A](Scoring[A]):
    """With a `world` of several ranks, the results hold only the rows of this `rank`."""

    k: int
    memory_budget: int | None
    _: dataclasses.KW_ONLY
    rank: int | A = 0
    world: int = 1


@arguments
class DenseLayer[A](Layer[A]):
    keep_first: int
    keep_last: int
    offsets: A | None


@arguments
class SourceLayer[A](Layer[A]):
    num_candidates: int


@arguments
class ConsumerLayer[A](Layer[A]):
    candidates: A | None
    is_sorted: bool


def rank_rows(call: Layer[Buffer]) -> int:
    return -(-call.q.shape[0] // call.world)


def scratch_of(call: Layer[Buffer]) -> Scratch:
    candidates = call.candidates if isinstance(call, ConsumerLayer) else None
    score_bytes = arithmetic.score_dtype(formats.of(call.cache)).itemsize
    return Scratch(tables.capacity(call.table), candidates and candidates.shape[1], score_bytes)


def launch(
    launcher: Launcher, call: Layer[Buffer], out: Selection[Buffer | None], published: Buffer | None = None
) -> None:
    scorer = Scorer(launcher, call, formats.for_scoring(call, launcher.device))
    outputs = [x for x in (out.positions, out.slots, published) if x]
    if not (out_rows := output_rows(outputs)):
        return
    candidates, is_sorted = (call.candidates, call.is_sorted) if isinstance(call, ConsumerLayer) else (None, True)
    num_candidates, teams_per_row = (call.num_candidates, 2) if isinstance(call, SourceLayer) else (0, 1)

    # Decode takes all rows at once, with a selection tuned to them. All else goes in slabs, with one for any shape.
    scratch, all_rows = scratch_of(call), rank_rows(call)
    budget = call.memory_budget or (PREFILL_BUDGET if scorer.is_coarse and launcher.passes_sizes else DEFAULT_BUDGET)
    gain = 1 if candidates is None else scorer.sharing_gain()
    scratch = scratch.with_gain(gain, all_rows, budget)
    in_slabs = (scorer.is_coarse or call.world > 1 or all_rows > scratch.fitting(budget)) and all_rows > 0
    if in_slabs:
        rows = selected_rows = scratch.slab_rows(all_rows, budget)
        chosen, k = config.for_many_rows(launcher, scratch, call.k)
    else:
        rows, selected_rows = all_rows, out_rows  # Surplus rows of the outputs get their padding.
        chosen, k = config.for_decode(launcher, rows * teams_per_row, scratch, call.k)

    if call.memory_budget:
        launcher.reserve(scratch.reserved(all_rows, call.memory_budget))
    scores = launcher.empty((rows, scratch.scored), f"int{8 * scratch.score_bytes}")
    needs_best = bool(chosen.segment or published)
    # Ragged rows get them even so, which leaves a server one scorer fewer to compile.
    has_best = needs_best or (call.row_starts is not None and candidates is None)
    best = maxima.allocate(launcher, rows, scratch.scored, BLOCK, scores.dtype) if has_best else None
    lists = None if is_sorted or not rows else launcher.empty((rows, scratch.listed or 0), "int32")
    reused = [x for x in (scores, best, lists) if x]

    def run(slab: Slab | None) -> None:
        context = scorer.context(candidates, is_sorted=True)
        if lists:
            sorting = bind(sort.sort_candidates, context=context, within=slab, out=lists)
            launcher.per_thread(sorting, sort.resources(scratch.capacity), grid=rows, updates=[lists])
            context = dataclasses.replace(context, candidates=lists, lists_are_scratch=True)
        if isinstance(call, DenseLayer) and (call.keep_first or call.keep_last):
            context = dataclasses.replace(context, kept=Kept(Size(call.keep_first), Size(call.keep_last)))
        if gain > 1:
            context = dataclasses.replace(context, reach=Size(scratch.scored))
        scorer.launch(context, scores, best, slab=slab, width=config.width_class(launcher, scratch))
        selecting = bind(
            kernels.select_positions,
            context=context,
            within=slab,
            scores=scores,
            block_maxima=best if needs_best else None,
            offsets=call.offsets if isinstance(call, DenseLayer) else None,
            out=out,
            published=published,
            k=k,
            num_candidates=num_candidates,
            config=chosen,
        )
        launcher.per_thread(
            selecting,
            select.resources(chosen, num_candidates),
            grid=selected_rows * teams_per_row,
            # Unless this seems to change the scratch, XLA may copy that for the next slab to write.
            updates=outputs + (reused if slab else []),
        )

    if in_slabs:
        size, rank, each = Size(rows), scalars.operand(call.rank), Size(all_rows)
        launcher.for_each(out_rows, rows, outputs + reused, lambda first: run(Slab(first, size, rank, each)))
    else:
        run(None)
