"""`keep_tails`: its kernel, its check and its launch.

A CTA finds the source of one row of the result by a binary search, and copies it. It uses no shared memory, and is
bound by the latency of that search.
"""

from pallas_kernels import checks, groups, reference
from pallas_kernels.gpu import lanes
from pallas_kernels.gpu.buffer import Buffer, Size, elementwise
from pallas_kernels.gpu.kernel import Cta
from pallas_kernels.gpu.launcher import Launcher, Resources, bind
from pallas_kernels.gpu.memory import Global
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.op import Empty, Op, arguments

_THREADS, _READS_IN_FLIGHT = 256, 8


def copy_tails(
    cta: Cta, *, candidates: Global, row_starts: Global, tail_starts: Global, rows: Value, out: Global
) -> None:
    row, requests = cta.index, tail_starts.shape[0] - 1
    lanes.await_previous_kernel()
    request = groups.last_at_most(row, requests - 1, tail_starts.integer)

    def bounds(starts: Global) -> list[Value]:
        return [lanes.greatest(starts.integer(request + i, where=request < requests), 0) for i in (0, 1)]

    (first, end), (tail, tail_end) = bounds(row_starts), bounds(tail_starts)
    source = end - (tail_end - row)
    exists = (row < rows) & (tail <= row) & (row < tail_end) & (first <= source) & (source < candidates.shape[0])

    @lanes.for_each(cta.thread, lanes.pick(row < out.shape[0], out.shape[1], 0), _READS_IN_FLIGHT * _THREADS)
    def _(start: Value) -> None:
        columns = [start + i * _THREADS for i in range(_READS_IN_FLIGHT)]
        ids = [candidates.integer(source, column, where=exists & (column < candidates.shape[1])) for column in columns]
        for column, id_ in zip(columns, ids, strict=True):
            out.at(row, column).store(4, [id_], where=column < out.shape[1])


@arguments
class KeepTails[A]:
    candidates: A
    row_starts: A
    tail_starts: A
    rows: int


def _check(call: KeepTails[Buffer], out: Buffer | None) -> None:
    held, listed = checks.array("candidates", call.candidates, checks.INDEX, "rows", "blocks").shape
    checks.width("candidates", listed)
    checks.array("tail_starts", call.tail_starts, checks.INDEX, groups.check_starts("row_starts", call.row_starts) + 1)
    checks.integer("rows", call.rows, 0, held)
    checks.output("out", out, "int32", call.rows, listed)


def _tails(empty: Empty, call: KeepTails[Buffer]) -> Buffer:
    return empty((call.rows, call.candidates.shape[1]), "int32")


def _launch(launcher: Launcher, call: KeepTails[Buffer], out: Buffer) -> None:
    if out.shape[0]:
        kernel = bind(
            copy_tails,
            candidates=elementwise(call.candidates),
            row_starts=call.row_starts,
            tail_starts=call.tail_starts,
            rows=Size(call.rows),
            out=out,
        )
        launcher.per_thread(kernel, Resources(_THREADS), grid=out.shape[0], writes=[out])


KEEP_TAILS: Op[KeepTails] = Op.of("keep_tails", KeepTails, _check, _tails, _launch, reference.keep_tails)
