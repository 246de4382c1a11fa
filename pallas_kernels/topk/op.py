"""`top_k`: its arguments, its checks and its launches."""

from collections.abc import Iterable
from typing import cast

from pallas_kernels import axes, checks, reference, tables
from pallas_kernels.gpu.buffer import Buffer, Size
from pallas_kernels.gpu.launcher import Launcher, Resources, bind
from pallas_kernels.op import Empty, Op, arguments
from pallas_kernels.records import Selection, Table
from pallas_kernels.topk import coarse, config, kernels, maxima, select

_MOST_SKEW = 7
"""How many scores may lie between a 16-byte boundary and the start of a row."""

type Picks[A] = A | Selection[A]
type Result[A] = Picks[A] | tuple[A, Picks[A]]


@arguments
class TopK[A]:
    scores: A
    k: int
    lengths: A | None
    starts: A | None
    return_values: bool
    offsets: A | None
    table: Table[A] | None


def check_scores(scores: object) -> int:
    """Returns the number of rows."""
    rows, width = checks.array("scores", scores, checks.WIDEST_FIRST, "rows", "width").shape
    checks.width("scores", width)
    return rows


def check_selection(out: object, rows: int, k: int) -> None:
    if out is None:
        return
    if not isinstance(out, Selection) or (out.positions is None and out.slots is None):
        raise TypeError("out must be a Selection that holds positions, slots or both")
    checks.output("out.positions", out.positions, "int32", rows, k)
    checks.output("out.slots", out.slots, "int32", rows, k)


def new_selection(empty: Empty, rows: int, k: int) -> Selection[Buffer]:
    return Selection(empty((rows, k), "int32"), empty((rows, k), "int32"))


def output_rows(outputs: Iterable[Buffer | None]) -> int:
    return max(x.shape[0] for x in outputs if x is not None)


def launch_maxima(
    launcher: Launcher, rows: kernels.Rows[Buffer], shape: coarse.Shape, *, segment: int, direct: int, skewed: bool
) -> Buffer:
    """Returns the maxima. The keywords are those of `kernels.segment_maxima`."""
    count = rows.scores.shape[0]
    out = maxima.allocate(launcher, count, shape.longest, segment, rows.scores.dtype)
    ctas = maxima.ctas(launcher.device)
    launcher.per_thread(
        bind(kernels.segment_maxima, rows=rows, out=out, segment=segment, direct=direct, skewed=skewed, ctas=ctas),
        Resources(maxima.THREADS, shared=launcher.spreading(ctas, {"sums": maxima.THREADS // 32})),
        grid=ctas,
        writes=[out],
    )
    return out


def _check(call: TopK[Buffer], out: Result[Buffer] | None) -> None:
    rows = check_scores(call.scores)
    checks.integer("k", call.k, 1, checks.MAX_K)
    checks.flag("return_values", call.return_values)
    for name, x in (("lengths", call.lengths), ("starts", call.starts), ("offsets", call.offsets)):
        checks.optional(name, x, checks.INDEX, rows)
    if call.return_values and out is not None:
        checks.pair("out", out, "(values, indices) when return_values is set")
        values, out = cast(tuple[Buffer, Picks[Buffer]], out)
        checks.output("out[0]", values, call.scores.dtype.name, rows, call.k)
    if call.table is None:
        checks.output("out", out, "int32", rows, call.k)
    else:
        tables.check(call.table, rows)
        check_selection(out, rows, call.k)


def _results(empty: Empty, call: TopK[Buffer]) -> Result[Buffer]:
    shape = call.scores.shape[0], call.k
    values = empty(shape, call.scores.dtype) if call.return_values else None
    picks = empty(shape, "int32") if call.table is None else new_selection(empty, *shape)
    return picks if values is None else (values, picks)


def _launch(launcher: Launcher, call: TopK[Buffer], out: Result[Buffer]) -> None:
    scores, table = call.scores, call.table
    checks.unit_stride("scores", scores)
    values, picks = out if isinstance(out, tuple) else (None, out)
    outputs = (picks.positions, picks.slots, values) if isinstance(picks, Selection) else (picks, None, values)
    if not (grid := output_rows(outputs)):
        return

    count, width = scores.shape
    longest = min(width, tables.capacity(table) if table else width)
    if not scores.aligned:
        longest += _MOST_SKEW
    elif call.starts is not None:  # The skew is then part of the row.
        longest = min(longest + _MOST_SKEW, width)
    shape = coarse.shape(launcher, count, longest, coarse=launcher.is_coarse)
    is_ragged, best = call.lengths is not None, None
    chosen = config.choose(launcher.device, *shape, coarse.most_k(launcher, call.k), is_ragged=is_ragged)
    if is_ragged:
        chosen = config.for_any_length(launcher.device, shape.rows, chosen, cached=False)
    if scores.dtype.itemsize == 4:
        chosen = config.with_spare(chosen)
    rows = kernels.Rows(scores, call.lengths, call.starts, table and tables.operand(table))
    if chosen.segment and not chosen.fused:
        best = launch_maxima(launcher, rows, shape, segment=chosen.segment, direct=chosen.direct, skewed=True)
    k = call.k if call.k == chosen.most_k else Size(call.k)  # The usual ones are powers of two, and faster if fixed.
    launcher.per_thread(
        bind(kernels.top_k, rows=rows, best=best, offsets=call.offsets, outputs=outputs, k=k, config=chosen),
        select.resources(chosen),
        grid=grid,
        writes=outputs,
    )


_AXES = axes.vectors("lengths", "starts", "offsets") | tables.AXES
TOP_K: Op[TopK] = Op.of("top_k", TopK, _check, _results, _launch, reference.top_k, axes=_AXES)
