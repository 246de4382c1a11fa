"""`top_k`: its arguments, its checks and its results."""

import math
from typing import Literal, cast

import jax

from pallas_kernels import axes, checks, reference, tables
from pallas_kernels.gpu.buffer import Buffer
from pallas_kernels.gpu.launcher import Launcher
from pallas_kernels.op import Empty, Op, arguments
from pallas_kernels.records import Selection, Table
from pallas_kernels.topk import launch
from pallas_kernels.topk.ordinals import Ranking
from pallas_kernels.topk.rows import Results

DTYPES = *checks.WIDEST_FIRST, "int32", "int16"
_BY_ROW = "lengths", "starts", "offsets"

type Order = Literal["index", "score"]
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
    order: Order = "index"


def check_scores(scores: object) -> tuple[int, ...]:
    """Returns the leading axes."""
    leading = scores.shape[:-1] if isinstance(scores, Buffer) else ("rows",)
    scores = checks.array("scores", scores, DTYPES, *leading, "width")
    if not jax.export.is_symbolic_dim(width := scores.shape[-1]) and not 1 <= width <= launch.MAX_WIDTH:
        raise ValueError(f"scores must cover from 1 to {launch.MAX_WIDTH} positions a row, got {width}")
    return scores.shape[:-1]


def _check_output(name: str, x: object, dtype: str, *shape: int) -> None:
    """Only a matrix may have surplus."""
    checks.output(name, x, dtype, *shape, exact=len(shape) != 2)


def check_selection(out: object, *shape: int) -> None:
    if out is None:
        return
    if not isinstance(out, Selection) or (out.positions is None and out.slots is None):
        raise TypeError("out must be a Selection that holds positions, slots or both")
    _check_output("out.positions", out.positions, "int32", *shape)
    _check_output("out.slots", out.slots, "int32", *shape)


def new_selection(empty: Empty, *shape: int) -> Selection[Buffer]:
    return Selection(empty(shape, "int32"), empty(shape, "int32"))


def _check(call: TopK[Buffer], out: Result[Buffer] | None) -> None:
    leading = check_scores(call.scores)
    rows, shape = math.prod(leading), (*leading, checks.integer("k", call.k, 1, checks.MAX_K))
    checks.flag("return_values", call.return_values)
    if not isinstance(call.order, str) or call.order not in ("index", "score"):
        raise ValueError(f"order must be 'index' or 'score', got {call.order!r}")
    for name in _BY_ROW:
        is_scalar = not leading and getattr(getattr(call, name), "shape", None) == ()
        checks.optional(name, getattr(call, name), checks.INDEX, *[] if is_scalar else [rows])
    if call.return_values and out is not None:
        checks.pair("out", out, "(values, indices) when return_values is set")
        values, out = cast(tuple[Buffer, Picks[Buffer]], out)
        _check_output("out[0]", values, call.scores.dtype.name, *shape)
    if call.table is None:
        _check_output("out", out, "int32", *shape)
    else:
        tables.check(call.table, rows)
        check_selection(out, *shape)


def _results(empty: Empty, call: TopK[Buffer]) -> Result[Buffer]:
    shape = *call.scores.shape[:-1], call.k
    values = empty(shape, call.scores.dtype) if call.return_values else None
    picks = empty(shape, "int32") if call.table is None else new_selection(empty, *shape)
    return picks if values is None else (values, picks)


def _launch(launcher: Launcher, call: TopK[Buffer], out: Result[Buffer]) -> None:
    values, picks = out if isinstance(out, tuple) else (None, out)
    indices, slots = (picks.positions, picks.slots) if isinstance(picks, Selection) else (picks, None)
    ranking = None if call.scores.dtype.name in checks.FLOATS else Ranking()
    bounds = call.lengths, call.starts, call.offsets, call.table
    request = launch.Request(call.scores, call.k, call.order == "score", ranking, *bounds)
    launch.launch(launcher, request, Results(indices, slots, values))


def _row_axes(call: TopK[Buffer]) -> axes.RowAxes | None:
    """A table's rows are on one axis."""
    if call.table is None:
        return axes.RowAxes(axes.leading("scores", *_BY_ROW), count=call.scores.ndim - 1)
    names = "scores", *_BY_ROW, f"table.{tables.by_row(call.table)}"
    return axes.RowAxes(axes.leading(*names)) if call.scores.ndim == 2 else None


TOP_K: Op[TopK] = Op.of(
    "top_k", TopK, _check, _results, _launch, reference.top_k,
    axes=axes.vectors(*_BY_ROW) | tables.AXES, row_axes=_row_axes,
)  # fmt: skip
