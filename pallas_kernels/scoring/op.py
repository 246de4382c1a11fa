"""The arguments that every scoring op shares: their checks, and the scorer's launch."""

import dataclasses
from typing import NamedTuple

from pallas_kernels import axes, checks, groups, scalars, tables
from pallas_kernels.gpu.buffer import Buffer, Size, bucket, elementwise
from pallas_kernels.gpu.kernel import Cta
from pallas_kernels.gpu.launcher import Bound, Launcher, Resources, bind
from pallas_kernels.op import arguments
from pallas_kernels.records import Table
from pallas_kernels.scoring import config, pages
from pallas_kernels.scoring.context import BLOCK, Context
from pallas_kernels.scoring.format import SCALE_BYTES, KeyFormat
from pallas_kernels.scoring.group_scorer import score_groups
from pallas_kernels.scoring.queries import Queries, padded
from pallas_kernels.scoring.row_scorer import score_rows
from pallas_kernels.scoring.slab import Slab
from pallas_kernels.scoring.vectors import HEAD_DIM

MAX_HEADS = 64
AXES = axes.vectors("lengths", "positions") | tables.AXES | {"weights": 2, "layer": 0}
_MOST_DECODE_ROWS = 512
_MANY_ROWS = 32
"""From here on the group scorer repays its slower start, or a launch of its own, wherever it is the faster one."""


@arguments
class Scoring[A]:
    q: A
    weights: A
    cache: A
    table: Table[A]
    lengths: A | None
    positions: A | None
    layer: int | A | None
    rows_per_request: int
    row_starts: A | None
    q_scales: A | None


def check(call: Scoring[Buffer], key_format: KeyFormat) -> int:
    """Returns the number of rows."""
    if call.q_scales is None:
        rows, heads, _ = checks.array("q", call.q, checks.FLOATS, "rows", "heads", HEAD_DIM).shape
    else:
        packed = "rows", "heads", key_format.payload_bytes
        rows, heads, _ = checks.array("q, with q_scales,", call.q, ["uint8"], *packed).shape
        checks.array("q_scales", call.q_scales, ["uint8"], rows, heads, SCALE_BYTES)
    if not 0 < heads <= MAX_HEADS:
        raise ValueError(f"q must have from 1 to {MAX_HEADS} heads, got {heads}")
    checks.array("weights", call.weights, checks.FLOATS, rows, heads)
    pages.check(call.cache, call.layer, key_format)
    tables.check(call.table, rows)
    if (call.lengths is None) == (call.positions is None):
        raise TypeError("give either lengths (visible keys) or positions (of the rows' tokens), and not both")
    checks.optional("lengths", call.lengths, checks.INDEX, rows)
    checks.optional("positions", call.positions, checks.INDEX, rows)
    groups.check(rows, call.rows_per_request, call.row_starts)
    return rows


def row_axes(call: Scoring[Buffer]) -> axes.RowAxes | None:
    """`row_starts` ties the rows together."""
    names = "q", "q_scales", "weights", "lengths", "positions", "candidates", f"table.{tables.by_row(call.table)}"
    return None if call.row_starts else axes.RowAxes(axes.leading(*names), together=call.rows_per_request)


def check_candidates(candidates: object, rows: int) -> None:
    listed = checks.array("candidates", candidates, checks.INDEX, rows, "blocks").shape[1]
    checks.width("candidates", BLOCK * listed)


class _Outputs(NamedTuple):
    scores: Buffer
    maxima: Buffer | None
    fill: bool
    slab: Slab | None


class Scorer:
    """Launches the scoring of one checked call."""

    def __init__(self, launcher: Launcher, call: Scoring[Buffer], key_format: KeyFormat) -> None:
        self.launcher, self.call, self.format = launcher, call, key_format
        self.cache = pages.operand(call.cache, call.layer, key_format)
        self.rows, self.heads = call.q.shape[0], padded(call.q.shape[1])
        self.queries = Queries(call.q, *elementwise((call.weights, call.q_scales)))
        self.layer = scalars.operand(call.layer)

    @property
    def is_coarse(self) -> bool:
        """Whether one kernel serves all shapes. Prefill's change, and its work is too large for tuning to matter."""
        return self.launcher.is_coarse or self.rows > _MOST_DECODE_ROWS

    def context(self, candidates: Buffer | None = None, is_sorted: bool = False) -> Context:
        call = self.call
        lengths = call.lengths or call.positions
        assert lengths
        lengths = dataclasses.replace(lengths, any_stride=True)
        return Context(tables.operand(call.table), lengths, call.lengths is None, elementwise(candidates), is_sorted)

    def launch(
        self,
        context: Context,
        scores: Buffer,
        maxima: Buffer | None = None,
        *,
        fill: bool = False,
        slab: Slab | None = None,
        width: int = 0,
    ) -> None:
        """The kernel is tuned for rows of `width`, by default that of `scores`."""
        if not self.rows:
            return
        grouped, outputs = self._groups(), _Outputs(scores, maxima, fill, slab)
        width = checks.MAX_WIDTH**2 if self.is_coarse else bucket(width or scores.shape[1])
        has_many_rows = self.is_coarse or self.rows >= _MANY_ROWS
        lone_rows_too = has_many_rows and config.groups_suit_lone_rows(self.launcher.device, self.format, self.heads)
        if context.reach is not None:
            whole = dataclasses.replace(context, candidates=None, only="within reach")
            self._launch_groups(whole, grouped, outputs, width)
            self._launch_rows(dataclasses.replace(context, only="beyond reach"), outputs, width)
        elif context.candidates is None and (grouped.size > 1 or lone_rows_too):
            self._launch_groups(context, grouped, outputs, width)
        else:
            self._launch_rows(context, outputs, width)

    def sharing_gain(self) -> float:
        """About how many keys the group scorer takes in the time of one listed key, if that is worth its launch."""
        grouped = self._groups()
        # Ragged rows short of a prefill are not worth two more kernels to compile.
        is_worth_it = self.is_coarse or (self.rows >= _MANY_ROWS and grouped.starts is None)
        return config.sharing_gain(grouped.size) if is_worth_it else 1

    def _launch_groups(self, context: Context, grouped: groups.Groups, out: _Outputs, width: int) -> None:
        is_ragged = grouped.starts is not None
        is_small = not is_ragged and self.rows == grouped.size and config.is_small(self.launcher.device, width)
        chosen = self._for_real_heads(
            config.for_groups(self.launcher, self.format, self.heads, grouped.size, is_ragged, is_small)
        )
        kernel = bind(
            score_groups, queries=self.queries, cache=self.cache, layer=self.layer, context=context, within=out.slab,
            groups=grouped, scores=out.scores, maxima=out.maxima, fill=out.fill, config=chosen,
        )  # fmt: skip
        self._start(kernel, chosen, out)

    def _launch_rows(self, context: Context, out: _Outputs, width: int) -> None:
        keys = width if self.is_coarse else bucket(out.scores.shape[0]) * width
        chosen = self._for_real_heads(config.for_rows(self.launcher, self.format, self.heads, context, keys))
        kernel = bind(
            score_rows, queries=self.queries, cache=self.cache, layer=self.layer, context=context, within=out.slab,
            scores=out.scores, maxima=out.maxima, fill=out.fill, config=chosen,
        )  # fmt: skip
        self._start(kernel, chosen, out)

    def _start(self, kernel: Bound[Cta], chosen: config.Config, out: _Outputs) -> None:
        shared = self.launcher.spreading(chosen.ctas, chosen.shared_words(self.format))
        updates = [x for x in (out.scores, out.maxima) if x]
        self.launcher.per_thread(kernel, Resources(chosen.threads, shared=shared), grid=chosen.ctas, updates=updates)

    def _for_real_heads(self, chosen: config.Config) -> config.Config:
        return dataclasses.replace(chosen, lacking=self.heads - self.call.q.shape[1])

    def _groups(self) -> groups.Groups:
        call = self.call
        most = config.most_rows(self.launcher, self.format, self.heads, call.table)
        if call.row_starts is not None:  # Only the device knows how many rows a request has.
            return groups.Groups(most, starts=call.row_starts)
        size = most if call.rows_per_request > groups.MOST_DRAFTS else groups.even_size(call.rows_per_request, most)
        return groups.Groups(size, Size(call.rows_per_request))
