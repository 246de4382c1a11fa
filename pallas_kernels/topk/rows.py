"""What every kernel of `top_k` is given: the rows that compete, and where their results go."""

import dataclasses
import functools
import operator

from pallas_kernels import tables
from pallas_kernels.gpu import lanes
from pallas_kernels.gpu.memory import Global
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.gpu.pytree import pytree, static
from pallas_kernels.records import Table
from pallas_kernels.topk.ordinals import Ranking, Row
from pallas_kernels.topk.output import Destination, shifted


@pytree
class Rows[A: Global]:
    """The scores, whose leading axes count as one, and which of each row's compete."""

    scores: A
    lengths: Global | None
    starts: Global | None = None
    table: Table[Global] | None = None
    ranking: Ranking | None = static(default=None)

    @property
    def count(self) -> Value:
        return functools.reduce(operator.mul, self.scores.shape[:-1])

    def row(self, index: Value) -> Row:
        return dataclasses.replace(Row.of(self.scores, index, *self.bounds(index)), ranking=self.ranking)

    def prefetch(self, index: Value) -> None:
        """The scores are fresh from the previous kernel, but their bounds are likely to have left L2."""
        for bounds in filter(None, (self.lengths, self.starts)):
            bounds.at(index).prefetch(where=index < self.count)

    def bounds(self, index: Value) -> tuple[Value, Value]:
        """The start and the length; empty for a row past the last."""
        exists, width = index < self.count, self.scores.shape[-1]
        start: Value = 0
        length = lanes.pick(exists, width, 0)
        if self.lengths is not None:
            length = self.lengths.integer(index, where=exists, other=0)
        if self.starts is not None:
            start = lanes.clamp(self.starts.integer(index, where=exists, other=0), 0, width)
        if self.table is not None:
            length = lanes.least(length, tables.capacity(self.table))
        return start, lanes.clamp(length, 0, width - start)


@pytree
class Results[A: Global]:
    """Each is `[rows, k]`, or larger."""

    indices: A | None
    slots: A | None = None
    values: A | None = None

    @property
    def outputs(self) -> tuple[A | None, ...]:
        return self.indices, self.slots, self.values

    def destination(self, rows: Rows[Global], index: Value, scores: Row, offsets: Global | None) -> Destination:
        exists = index < rows.count
        offset = None if offsets is None else offsets.integer(index, where=exists)
        line = rows.table and tables.Line.of(rows.table, index, exists)

        def words(picks: list[Value], exist: list[Value]) -> list[list[Value] | None]:
            values = None if self.values is None else list(map(scores.score, picks, exist))
            slots = line.slots(picks, exist) if line and self.slots is not None else None
            return [shifted(picks, offset), slots, values]

        return Destination(index, self.outputs, words)
