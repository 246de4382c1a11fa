"""The arguments that every scoring op shares: their checks, and the scorer's launch."""

import dataclasses
from typing import NamedTuple

from pallas_kernels import axes, checks, groups, scalars, tables
from pallas_kernels.gpu import tiles
from pallas_kernels.gpu.buffer import Buffer, Size, bucket, elementwise
from pallas_kernels.gpu.kernel import Cta
from pallas_kernels.gpu.launcher import Bound, Launcher, Resources, bind
from pallas_kernels.op import Empty, arguments
from pallas_kernels.records import KeyCache, Table
from pallas_kernels.scoring import config, output, pages, tile_config, tile_launch
from pallas_kernels.scoring.context import BLOCK, Context
from pallas_kernels.scoring.format import SCALE_BYTES, KeyFormat, PlainFormat
from pallas_kernels.scoring.group_scorer import score_groups
from pallas_kernels.scoring.queries import Queries, padded
from pallas_kernels.scoring.row_scorer import score_rows
from pallas_kernels.scoring.slab import Slab
from pallas_kernels.scoring.tile_scorer import score_tiles
from pallas_kernels.scoring.vectors import HEAD_DIM

MAX_HEADS = 64
AXES = axes.vectors("lengths", "positions", "offsets", "starts") | tables.AXES | {"weights": 2, "layer": 0}
_MOST_DECODE_ROWS = 512
_MANY_ROWS = 32
"""From here on the group scorer repays its slower start, or a launch of its own, wherever it is the faster one."""


@arguments
class Scoring[A]:
    q: A
    weights: A
    cache: KeyCache[A]
    table: Table[A]
    lengths: A | None
    positions: A | None
    layer: int | A | None
    rows_per_request: int
    row_starts: A | None
    q_scales: A | None


def check(call: Scoring[Buffer], key_format: KeyFormat) -> int:
    """Returns the number of rows."""
    is_plain = isinstance(key_format, PlainFormat)
    if call.q_scales is None:
        dtypes = (*checks.FLOATS, "float8_e4m3fn") if is_plain else checks.FLOATS
        rows, heads, _ = checks.array("q", call.q, dtypes, "rows", "heads", HEAD_DIM).shape
    elif is_plain:
        raise ValueError("q_scales is only for an FP4 cache; multiply weights by the scales of FP8 queries")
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
    names = "q", "q_scales", "weights", "lengths", "positions", "offsets", "starts", "candidates"
    by_row = axes.leading(*names, f"table.{tables.by_row(call.table)}")
    return None if call.row_starts else axes.RowAxes(by_row, together=call.rows_per_request)


def check_candidates(candidates: object, rows: int) -> None:
    listed = checks.array("candidates", candidates, checks.INDEX, rows, "blocks").shape[1]
    checks.width("candidates", BLOCK * listed)


@arguments
class Scores[A](Scoring[A]):
    """For an op that returns the scores themselves."""

    candidates: A | None
    fill: bool

    @property
    def columns(self: "Scores[Buffer]") -> int:
        return tables.capacity(self.table) if self.candidates is None else BLOCK * self.candidates.shape[1]


def check_scores(call: Scores[Buffer], key_format: KeyFormat, out: Buffer | None) -> None:
    rows = check(call, key_format)
    if call.candidates is not None:
        check_candidates(call.candidates, rows)
    checks.flag("fill", call.fill)
    checks.output("out", out, "float32", rows, call.columns, exact=True)


def new_scores(empty: Empty, call: Scores[Buffer]) -> Buffer:
    return empty((call.q.shape[0], call.columns), "float32")


def launch_scores(
    launcher: Launcher, call: Scores[Buffer], key_format: KeyFormat, out: Buffer, starts: Buffer | None = None
) -> None:
    scorer = Scorer(launcher, call, key_format)
    context = dataclasses.replace(scorer.context(call.candidates), starts=starts)
    scorer.launch(context, out, fill=call.fill and call.candidates is None)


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
        outputs = _Outputs(scores, maxima, fill, slab)
        width = checks.MAX_WIDTH**2 if self.is_coarse else bucket(width or scores.shape[1])
        if context.reach is not None:
            self._launch_whole(dataclasses.replace(context, candidates=None, only="within reach"), outputs, width)
            self._launch_rows(dataclasses.replace(context, only="beyond reach"), outputs, width)
        elif context.candidates is None:
            self._launch_whole(context, outputs, width)
        else:
            self._launch_rows(context, outputs, width)

    def _launch_whole(self, context: Context, out: _Outputs, width: int) -> None:
        """Of rows without candidates."""
        grouped, has_many_rows = self._groups(), self.is_coarse or self.rows >= _MANY_ROWS
        lone_rows_too = has_many_rows and config.groups_suit_lone_rows(self.launcher.device, self.format, self.heads)
        is_small = self.rows == grouped.size and config.is_small(self.launcher.device, width)
        gathers = context.starts is not None or (is_small and tile_config.starts_too_slowly(self.heads, self.rows))
        if not gathers and tile_launch.suits(self.call.q, self.cache, self.call.table):
            self._launch_tiles(context, out)
        elif grouped.size > 1 or lone_rows_too:
            self._launch_groups(context, grouped, out, width)
        else:
            self._launch_rows(context, out, width)

    def _launch_tiles(self, context: Context, out: _Outputs) -> None:
        call, launcher = self.call, self.launcher
        are_drafts = call.row_starts is None and call.rows_per_request <= groups.MOST_DRAFTS
        chosen = tile_config.choose(launcher, self.heads, int(call.rows_per_request) if are_drafts else None)
        grouped = groups.Groups(chosen.rows, Size(call.rows_per_request), call.row_starts)
        kernel = bind(
            score_tiles, q=tiles.ref(call.q), weights=self.queries.weights, cache=tile_launch.operand(self.cache),
            layer=self.layer, context=context, within=out.slab, groups=grouped, scores=out.scores, maxima=out.maxima,
            config=chosen,
        )  # fmt: skip
        updates, warpgroups = [x for x in (out.scores, out.maxima) if x], chosen.consumers + 1
        launcher.in_tiles(
            kernel, chosen.shared(), grid=chosen.ctas, warpgroups=warpgroups, updates=updates, auto_barriers=False
        )
        if out.fill:
            ctas = launcher.device.multiprocessors
            filling = bind(output.fill_scores, context=context, scores=out.scores, ctas=ctas)
            launcher.per_thread(filling, Resources(output.FILL_THREADS), grid=ctas, updates=[out.scores])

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
        chosen = self._for_real_heads(config.for_rows(self.launcher, self.cache, self.heads, context, keys))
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
        most = config.most_rows(self.launcher, self.cache, self.heads, call.table)
        if call.row_starts is not None:  # Only the device knows how many rows a request has.
            return groups.Groups(most, starts=call.row_starts)
        size = most if call.rows_per_request > groups.MOST_DRAFTS else groups.even_size(call.rows_per_request, most)
        return groups.Groups(size, Size(call.rows_per_request))
