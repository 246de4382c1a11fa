"""`keep_tails`: its check, its launch and its kernel, in which a block copies a row."""

from typing import Any

from pallas_kernels import checks, groups, reference
from pallas_kernels.gpu import lanes
from pallas_kernels.gpu.kernel import Block, Buffer, Launcher, Size, elementwise
from pallas_kernels.gpu.memory import Global
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.op import Empty, Op

_THREADS, _BATCH = 256, 8


def copy_tails(
    block: Block, *, candidates: Global, row_starts: Global, tail_starts: Global, rows: Value, out: Global
) -> None:
    row, requests = block.index, tail_starts.shape[0] - 1
    lanes.await_previous_kernel()
    request = groups.last_at_most(row, requests - 1, tail_starts.integer)
    (first, end), (tail, tail_end) = (
        [lanes.greatest(x.integer(request + i, where=request < requests), 0) for i in (0, 1)]
        for x in (row_starts, tail_starts)
    )
    source = end - (tail_end - row)
    exists = (row < rows) & (tail <= row) & (row < tail_end) & (first <= source) & (source < candidates.shape[0])

    @lanes.for_each(block.thread, lanes.pick(row < out.shape[0], out.shape[1], 0), _BATCH * _THREADS)
    def _(start: Value) -> None:
        columns = [start + i * _THREADS for i in range(_BATCH)]
        ids = [candidates.integer(source, column, where=exists & (column < candidates.shape[1])) for column in columns]
        for column, id_ in zip(columns, ids, strict=True):
            out.at(row, column).store(4, [id_], where=column < out.shape[1])


def _check(candidates: Any, row_starts: Any, tail_starts: Any, rows: Any, out: Any) -> None:
    held, listed = checks.array("candidates", candidates, checks.INDEX, "rows", "blocks").shape
    checks.width("candidates", listed)
    checks.array("tail_starts", tail_starts, checks.INDEX, groups.check_starts("row_starts", row_starts) + 1)
    checks.integer("rows", rows, 0, held)
    checks.output("out", out, "int32", rows, listed)


def _launch(launcher: Launcher, candidates: Buffer, rows: int, out: Buffer, **starts: Buffer) -> None:
    if out.shape[0]:
        operands = dict(candidates=elementwise(candidates), rows=Size(rows), out=out, **starts)
        launcher.launch(copy_tails, operands, writes=[out], grid=out.shape[0], threads=_THREADS)


def _tails(empty: Empty, /, candidates: Any, rows: int, **_: Any) -> Any:
    return empty((rows, candidates.shape[1]), "int32")


KEEP_TAILS = Op("keep_tails", _check, _tails, _launch, reference.keep_tails)
