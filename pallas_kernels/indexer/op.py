"""The indexer layers and `best_candidates`: their checks and launches."""

import dataclasses
from typing import Any

from pallas_kernels import checks, reference, tables
from pallas_kernels.fp4.context import BLOCK, Context
from pallas_kernels.fp4.inputs import Inputs, check_candidates
from pallas_kernels.gpu.kernel import Buffer, Launcher
from pallas_kernels.indexer import kernels, sort
from pallas_kernels.op import Op
from pallas_kernels.records import Selection
from pallas_kernels.topk import config, maxima, select
from pallas_kernels.topk.kernels import Windows
from pallas_kernels.topk.op import check_scores, check_selection, new_selection, output_rows


def _check_dense(k: Any, out: Any, **inputs: Any) -> None:
    rows = Inputs(**inputs).check()
    checks.integer("k", k, 1, checks.MAX_K)
    check_selection(out, rows, k)


def _check_source(num_candidates: Any, out: Any, **rest: Any) -> None:
    if out is not None and (not isinstance(out, tuple) or len(out) != 2 or any(x is None for x in out)):
        raise TypeError("out must be a pair (Selection, candidates)")
    _check_dense(out=out and out[0], **rest)
    checks.integer("num_candidates", num_candidates, 1, checks.MAX_K)
    checks.output("out[1]", out and out[1], "int32", rest["q"].shape[0], num_candidates)


def _check_consumer(candidates: Any, is_sorted: Any, **rest: Any) -> None:
    _check_dense(**rest)
    check_candidates(candidates, rest["q"].shape[0])
    checks.flag("is_sorted", is_sorted)


def _layer(
    launcher: Launcher,
    inputs: Inputs,
    context: Context,
    k: int,
    out: Selection | None,
    published: Buffer | None = None,
    num_candidates: int = 0,
) -> Selection:
    rows, dense = inputs.rows, context.candidates is None
    out = out or new_selection(launcher, rows, k)
    width = tables.capacity(context.table) if dense else BLOCK * context.candidates.shape[1]
    jobs = 1 if published is None else 2
    chosen = config.choose(launcher.device, rows * jobs, width, k, given_group=BLOCK)
    publish_config = published and dataclasses.replace(chosen, longest=chosen.longest // BLOCK, group=0, direct=0)

    scores = launcher.empty((rows, -(-width // 64) * 64), "int16")
    block_maxima = maxima.allocate(launcher, rows, width, BLOCK, scores.dtype) if chosen.group or published else None
    inputs.score(launcher, context, scores, block_maxima)
    if out_rows := output_rows(out.positions, out.slots, published):
        launcher.launch(
            kernels.select_positions,
            dict(
                context=context,
                scores=scores,
                block_maxima=block_maxima,
                out=out,
                k=k,
                config=chosen,
                published=published,
                num_candidates=num_candidates,
                publish_config=publish_config,
            ),
            writes=[out.positions, out.slots, published],
            grid=launcher.blocks(out_rows) * jobs,
            threads=chosen.threads,
            cluster=chosen.cluster,
            shared=select.shared_words(chosen, max(k, num_candidates)),
        )
    return out


def _launch_dense(launcher: Launcher, k: int, out: Selection | None, **rest: Any) -> Selection:
    inputs = Inputs(**rest)
    return _layer(launcher, inputs, inputs.context(), k, out)


def _launch_source(launcher: Launcher, k: int, num_candidates: int, out: Any, **rest: Any) -> tuple[Selection, Buffer]:
    inputs = Inputs(**rest)
    selection, published = out or (None, launcher.empty((inputs.rows, num_candidates), "int32"))
    return _layer(launcher, inputs, inputs.context(), k, selection, published, num_candidates), published


def _launch_consumer(
    launcher: Launcher, candidates: Buffer, k: int, is_sorted: bool, out: Selection | None, **rest: Any
) -> Selection:
    inputs = Inputs(**rest)
    if not is_sorted and inputs.rows:
        unsorted, candidates = candidates, launcher.empty(candidates.shape, "int32")
        launcher.launch(
            sort.sort_candidates,
            dict(context=inputs.context(unsorted), out=candidates),
            writes=[candidates],
            grid=launcher.blocks(inputs.rows),
            threads=sort.THREADS,
            shared=sort.shared_words(tables.capacity(inputs.table)),
        )
    return _layer(launcher, inputs, inputs.context(candidates, is_sorted=True), k, out)


def _check_best(scores: Any, lengths: Any, num_candidates: Any, out: Any) -> None:
    rows = check_scores(scores)
    checks.array("lengths", lengths, checks.INDEX, rows)
    checks.integer("num_candidates", num_candidates, 1, checks.MAX_K)
    checks.output("out", out, "int32", rows, num_candidates)


def _launch_best(
    launcher: Launcher, scores: Buffer, lengths: Buffer, num_candidates: int, out: Buffer | None
) -> Buffer:
    checks.unit_stride("scores", scores)
    rows, width = scores.shape
    out = out or launcher.empty((rows, num_candidates), "int32")
    if not out.shape[0]:
        return out
    windows, parts = Windows(scores, lengths), maxima.parts(launcher.device, rows, width)
    block_maxima = maxima.allocate(launcher, rows, width, BLOCK, scores.dtype)
    launcher.launch(
        kernels.reduce_blocks,
        dict(windows=windows, out=block_maxima, parts=parts),
        writes=[block_maxima],
        grid=launcher.blocks(rows) * parts,
        threads=maxima.THREADS,
    )
    chosen = config.choose_whole(launcher.device, rows, block_maxima.shape[1])
    launcher.launch(
        kernels.publish_blocks,
        dict(windows=windows, block_maxima=block_maxima, out=out, num_candidates=num_candidates, config=chosen),
        writes=[out],
        grid=launcher.blocks(out.shape[0]),
        threads=chosen.threads,
        cluster=chosen.cluster,
        shared=select.shared_words(chosen, num_candidates),
    )
    return out


SELECT_DENSE = Op("select_dense", _check_dense, _launch_dense, reference.select_dense)
SELECT_AND_PUBLISH = Op("select_and_publish", _check_source, _launch_source, reference.select_and_publish)
SELECT_FROM_CANDIDATES = Op(
    "select_from_candidates", _check_consumer, _launch_consumer, reference.select_from_candidates
)
BEST_CANDIDATES = Op("best_candidates", _check_best, _launch_best, reference.best_candidates)
