"""`top_k`: its checks and its launches."""

from typing import Any

from pallas_kernels import axes, checks, reference, tables
from pallas_kernels.gpu.kernel import Buffer, Launcher, Size
from pallas_kernels.op import Empty, Op
from pallas_kernels.records import Selection, Table
from pallas_kernels.topk import config, kernels, maxima, select, tiling

SCORE_DTYPES = ("float32", "bfloat16", "float16")


def check_scores(scores: Any) -> int:
    """Returns the number of rows."""
    rows, width = checks.array("scores", scores, SCORE_DTYPES, "rows", "width").shape
    checks.width("scores", width)
    return rows


def check_selection(out: Any, rows: int, k: int, name: str = "out") -> None:
    if out is None:
        return
    if not isinstance(out, Selection) or (out.positions is None and out.slots is None):
        raise TypeError(f"{name} must be a Selection that holds positions, slots or both")
    checks.output(f"{name}.positions", out.positions, "int32", rows, k)
    checks.output(f"{name}.slots", out.slots, "int32", rows, k)


def new_selection(empty: Empty, rows: int, k: int) -> Selection:
    return Selection(empty((rows, k), "int32"), empty((rows, k), "int32"))


def output_rows(*outputs: Buffer | None) -> int:
    return max(x.shape[0] for x in outputs if x is not None)


def launch_maxima(launcher: Launcher, windows: kernels.Windows, shape: tuple[int, int], **options: Any) -> Buffer:
    """`shape` is from `tiling.shape`, and `options` are those of `kernels.group_maxima`."""
    rows = windows.scores.shape[0]
    out = maxima.allocate(launcher, rows, shape[1], options["group"], windows.scores.dtype)
    parts = maxima.parts(launcher.device, *shape)
    operands = dict(windows=windows, out=out, parts=parts, **options)
    grid = launcher.blocks(rows) * parts
    launcher.launch(kernels.group_maxima, operands, writes=[out], grid=grid, threads=maxima.THREADS)
    return out


def _check(
    scores: Any, k: Any, lengths: Any, starts: Any, return_values: Any, offsets: Any, table: Any, out: Any
) -> None:
    rows = check_scores(scores)
    checks.integer("k", k, 1, checks.MAX_K)
    checks.flag("return_values", return_values)
    for name, x in (("lengths", lengths), ("starts", starts), ("offsets", offsets)):
        checks.optional(name, x, checks.INDEX, rows)
    if return_values and out is not None:
        checks.pair("out", out, "(values, indices) when return_values is set")
        checks.output("out[0]", out[0], scores.dtype.name, rows, k)
        out = out[1]
    if table is None:
        checks.output("out", out, "int32", rows, k)
    else:
        tables.check(table, rows)
        check_selection(out, rows, k)


def _launch(
    launcher: Launcher,
    scores: Buffer,
    k: int,
    lengths: Buffer | None,
    starts: Buffer | None,
    return_values: bool,
    offsets: Buffer | None,
    table: Table | None,
    out: Any,
) -> None:
    checks.unit_stride("scores", scores)
    rows, width = scores.shape
    values, picks = out if return_values else (None, out)
    outputs = (picks, None, values) if table is None else (picks.positions, picks.slots, values)
    if not output_rows(*outputs):
        return

    longest = min(width, tables.capacity(table) if table else width) + (0 if scores.aligned and starts is None else 7)
    shape = tiling.shape(launcher, rows, longest, coarse=launcher.is_coarse)
    chosen, best = config.choose(launcher.device, *shape, tiling.most_k(launcher, k)), None
    windows = kernels.Windows(scores, lengths, starts, table and tables.operand(table))
    if chosen.group and not chosen.fused:
        best = launch_maxima(launcher, windows, shape, group=chosen.group, direct=chosen.direct, skewed=True)
    passed_k = k if k == chosen.most_k else Size(k)  # The usual ones are powers of two, and faster if fixed.
    operands = dict(windows=windows, best=best, offsets=offsets, outputs=outputs, k=passed_k, config=chosen)
    launcher.launch(kernels.top_k, operands, writes=outputs, grid=output_rows(*outputs), **select.resources(chosen))


def _results(empty: Empty, /, scores: Any, k: int, return_values: bool, table: Table | None, **_: Any) -> Any:
    shape = scores.shape[0], k
    values = empty(shape, scores.dtype) if return_values else None
    picks = empty(shape, "int32") if table is None else new_selection(empty, *shape)
    return (values, picks) if return_values else picks


_AXES = axes.vectors("lengths", "starts", "offsets") | tables.AXES
TOP_K = Op("top_k", _check, _results, _launch, reference.top_k, axes=_AXES)
