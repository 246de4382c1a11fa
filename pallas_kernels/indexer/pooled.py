"""`expand_pooled`: its kernel, its check and its launch.

A CTA takes a row. Each warp counts the row's picks for itself, so there is no shared memory. It is bound by the latency
of reading the picks, and then the table.
"""

from pallas_kernels import axes, checks, reference, tables
from pallas_kernels.gpu import lanes
from pallas_kernels.gpu.buffer import Buffer, elementwise
from pallas_kernels.gpu.kernel import Cta
from pallas_kernels.gpu.launcher import Launcher, Resources, bind
from pallas_kernels.gpu.memory import Global
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.op import Empty, Op, arguments
from pallas_kernels.records import Table
from pallas_kernels.topk.output import Destination, shifted

_THREADS, _PICKS_IN_FLIGHT, _TOKENS_IN_FLIGHT = 512, 16, 5
"""So that a row of 512 picks and 2,051 tokens takes one turn of each loop."""
_LARGEST_POOL = 128


def expand_picks(
    cta: Cta,
    *,
    picks: Global,
    lengths: Global,
    pool_size: int,
    table: Table[Global] | None,
    offsets: Global | None,
    out: Global,
) -> None:
    row, k = cta.index, picks.shape[1]
    exists = row < picks.shape[0]
    lanes.await_previous_kernel()
    length = lanes.clamp(lengths.integer(row, where=exists), 0, tables.capacity(table) if table else lanes.INT_MAX)
    line = table and tables.Line.of(table, row, exists)
    offset = offsets.integer(row, where=exists) if offsets else None

    def pick(index: Value) -> Value:
        return picks.integer(row, index, where=exists & (index < k))

    def count(first: Value, total: Value) -> Value:
        return sum((lanes.pick(pick(first + 32 * i) >= 0, 1, 0) for i in range(_PICKS_IN_FLIGHT)), total)

    listed = lanes.warp_reduce("add", lanes.repeat(cta.thread & 31, k, 32 * _PICKS_IN_FLIGHT, count, lanes.ZERO))
    pools = lanes.divide(length, pool_size)

    def token(column: Value) -> Value:
        index = lanes.divide(column, pool_size)
        picked, within = pick(index), column - index * pool_size
        is_open = (index == listed) & (within < length - pools * pool_size)
        is_pooled = (index < listed) & lanes.below(picked, pools)
        return lanes.pick(is_pooled | is_open, lanes.pick(is_open, pools, picked) * pool_size + within, -1)

    @lanes.for_each(cta.thread, out.shape[1], _TOKENS_IN_FLIGHT * _THREADS)
    def _(first: Value) -> None:
        columns = [first + i * _THREADS for i in range(_TOKENS_IN_FLIGHT)]
        tokens = list(map(token, columns))
        exist: list[Value] = [x >= 0 for x in tokens]
        words = line.slots(tokens, exist) if line else shifted(tokens, offset)
        words = [lanes.pick(is_token, word, -1) for is_token, word in zip(exist, words, strict=True)]
        Destination(row, [out]).write_picks(columns, words, [column < out.shape[1] for column in columns])


@arguments
class ExpandPooled[A]:
    picks: A
    lengths: A
    pool_size: int
    table: Table[A] | None
    offsets: A | None


def _shape(call: ExpandPooled[Buffer]) -> tuple[int, int]:
    rows, k = call.picks.shape
    return rows, (k + 1) * call.pool_size - 1


def _check(call: ExpandPooled[Buffer], out: Buffer | None) -> None:
    rows, k = checks.array("picks", call.picks, checks.INDEX, "rows", "k").shape
    checks.width("picks", k)
    checks.array("lengths", call.lengths, checks.INDEX, rows)
    checks.integer("pool_size", call.pool_size, 1, _LARGEST_POOL)
    checks.optional("offsets", call.offsets, checks.INDEX, rows)
    if call.table is not None:
        tables.check(call.table, rows)
        if call.offsets is not None:
            raise ValueError("give either table or offsets, and not both")
    checks.output("out", out, "int32", *_shape(call))


def _tokens(empty: Empty, call: ExpandPooled[Buffer]) -> Buffer:
    return empty(_shape(call), "int32")


def _launch(launcher: Launcher, call: ExpandPooled[Buffer], out: Buffer) -> None:
    if rows := out.shape[0]:
        kernel = bind(
            expand_picks, picks=elementwise(call.picks), lengths=call.lengths, pool_size=int(call.pool_size),
            table=call.table and tables.operand(call.table), offsets=call.offsets, out=out,
        )  # fmt: skip
        launcher.per_thread(kernel, Resources(_THREADS), grid=rows, writes=[out])


def _row_axes(call: ExpandPooled[Buffer]) -> axes.RowAxes:
    of_table = [f"table.{tables.by_row(call.table)}"] if call.table else []
    return axes.RowAxes(axes.leading("picks", "lengths", "offsets", *of_table))


EXPAND_POOLED: Op[ExpandPooled] = Op.of(
    "expand_pooled", ExpandPooled, _check, _tokens, _launch, reference.expand_pooled,
    axes=axes.vectors("lengths", "offsets") | tables.AXES, row_axes=_row_axes,
)  # fmt: skip
