"""Which kernels a top-k takes.

short rows and a small k     top_k_of_short_rows
all others                   segment_maxima, for the longest rows
                             top_k
                             order_picks, for an order by score or a `Ranking`
"""

import dataclasses
import math
from collections.abc import Iterable

from pallas_kernels import axes, checks, tables
from pallas_kernels.gpu.buffer import Buffer, Size
from pallas_kernels.gpu.launcher import Launcher, Resources, bind
from pallas_kernels.records import Table
from pallas_kernels.topk import coarse, config, kernels, maxima, order, select, short
from pallas_kernels.topk.ordinals import Ranking
from pallas_kernels.topk.rows import Results, Rows

MAX_WIDTH = 2**31 - 2**16
"""Indices are int32, and so are the positions just past a row that a kernel considers."""
_MOST_SKEW = 7
"""How many scores may lie between a 16-byte boundary and the start of a row."""


@dataclasses.dataclass(frozen=True)
class Request:
    scores: Buffer
    k: int
    by_score: bool
    ranking: Ranking | None
    lengths: Buffer | None = None
    starts: Buffer | None = None
    offsets: Buffer | None = None
    table: Table[Buffer] | None = None


def output_rows(outputs: Iterable[Buffer | None]) -> int:
    return max(x.shape[0] for x in outputs if x is not None)


def launch_maxima(
    launcher: Launcher, rows: Rows[Buffer], shape: coarse.Shape, *, segment: int, direct: int, skewed: bool
) -> Buffer:
    """Returns the maxima. The keywords are those of `kernels.segment_maxima`."""
    out = maxima.allocate(launcher, math.prod(rows.scores.shape[:-1]), shape.longest, segment, rows.scores.dtype)
    ctas = maxima.ctas(launcher.device)
    launcher.per_thread(
        bind(kernels.segment_maxima, rows=rows, out=out, segment=segment, direct=direct, skewed=skewed, ctas=ctas),
        Resources(maxima.THREADS, shared=launcher.spreading(ctas, {"sums": maxima.THREADS // 32})),
        grid=ctas,
        writes=[out],
    )
    return out


def launch(launcher: Launcher, request: Request, results: Results[Buffer]) -> None:
    """The scores and the results may have any leading axes."""
    checks.unit_stride("scores", request.scores)
    views = Results(*(x and axes.as_rows(x) for x in results.outputs))
    if any(x and x.ndim > 2 for x in views.outputs):
        raise ValueError(f"out must be viewable as [rows, k]; {checks.LAYOUT_ADVICE}")
    if output_rows(views.outputs):
        _launch_rows(launcher, dataclasses.replace(request, scores=axes.as_rows(request.scores)), views)
    for whole, view in zip(results.outputs, views.outputs, strict=True):
        if whole and view:
            whole.handle = view.handle


def _shape(launcher: Launcher, request: Request) -> coarse.Shape:
    *leading, width = request.scores.shape
    longest = min(width, tables.capacity(request.table) if request.table else width)
    if not request.scores.aligned:
        longest += _MOST_SKEW
    elif request.starts is not None:  # The skew is then part of the row.
        longest = min(longest + _MOST_SKEW, width)
    return coarse.shape(launcher, math.prod(leading), longest, coarse=launcher.is_coarse)


def _launch_rows(launcher: Launcher, request: Request, results: Results[Buffer]) -> None:
    table, k, offsets, by_score = request.table, request.k, request.offsets, request.by_score
    rows = Rows(request.scores, request.lengths, request.starts, table and tables.operand(table), request.ranking)
    shape, count = _shape(launcher, request), output_rows(results.outputs)
    needs_order = by_score or request.ranking is not None

    if short.suits(launcher.device, *shape, k, needs_order):
        segment = short.segment_for(shape.longest)
        kernel = bind(
            short.top_k_of_short_rows,
            rows=rows, offsets=offsets, results=results, k=Size(k), by_score=by_score, segment=segment,
        )  # fmt: skip
        launcher.per_thread(kernel, short.resources(segment), grid=-(-count // short.WARPS), writes=results.outputs)
    elif needs_order:
        picks, room = launcher.empty((count, k), "int32"), order.room_for(k)
        _launch_search(launcher, rows, shape, k, None, Results(picks))
        kernel = bind(
            order.order_picks, rows=rows, picks=picks, offsets=offsets, results=results, by_score=by_score, room=room
        )
        launcher.per_thread(kernel, order.resources(room), grid=count, writes=results.outputs)
    else:
        _launch_search(launcher, rows, shape, k, offsets, results)


def _launch_search(
    launcher: Launcher,
    rows: Rows[Buffer],
    shape: coarse.Shape,
    k: int,
    offsets: Buffer | None,
    results: Results[Buffer],
) -> None:
    is_ragged, best = rows.lengths is not None, None
    chosen = config.choose(launcher.device, *shape, coarse.most_k(launcher, k), is_ragged=is_ragged)
    if is_ragged:
        chosen = config.for_any_length(launcher.device, shape.rows, chosen, cached=False)
    if rows.scores.dtype.itemsize == 4:
        chosen = config.with_spare(chosen)
    if chosen.segment and not chosen.fused:
        best = launch_maxima(launcher, rows, shape, segment=chosen.segment, direct=chosen.direct, skewed=True)
    passed = k if k == chosen.most_k else Size(k)  # The usual ones are powers of two, and faster if fixed.
    launcher.per_thread(
        bind(kernels.top_k, rows=rows, best=best, offsets=offsets, results=results, k=passed, config=chosen),
        select.resources(chosen),
        grid=output_rows(results.outputs),
        writes=results.outputs,
    )
