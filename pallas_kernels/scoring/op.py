"""The arguments that every scoring op shares: their checks, and the scorer's launch."""

import dataclasses

from pallas_kernels import axes, checks, groups, scalars, tables
from pallas_kernels.gpu.buffer import Buffer, Size, bucket, elementwise
from pallas_kernels.gpu.launcher import Launcher, Resources, bind
from pallas_kernels.op import arguments
from pallas_kernels.records import Table
from pallas_kernels.scoring import config, pages, products
from pallas_kernels.scoring.context import BLOCK, Context
from pallas_kernels.scoring.format import KeyFormat
from pallas_kernels.scoring.group_scorer import score_groups
from pallas_kernels.scoring.row_scorer import score_rows
from pallas_kernels.scoring.slab import Slab
from pallas_kernels.scoring.vectors import HEAD_DIM

MAX_HEADS = 64
AXES = axes.vectors("lengths", "positions") | tables.AXES | {"weights": 2, "layer": 0}
_MOST_DECODE_ROWS = 512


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


def check(call: Scoring[Buffer], key_format: KeyFormat) -> int:
    """Returns the number of rows."""
    rows, heads, _ = checks.array("q", call.q, checks.FLOATS, "rows", "heads", HEAD_DIM).shape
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


def check_candidates(candidates: object, rows: int) -> None:
    listed = checks.array("candidates", candidates, checks.INDEX, rows, "blocks").shape[1]
    checks.width("candidates", BLOCK * listed)


class Scorer:
    """Launches the scoring of one checked call."""

    def __init__(self, launcher: Launcher, call: Scoring[Buffer], key_format: KeyFormat) -> None:
        self.launcher, self.call, self.format = launcher, call, key_format
        self.cache = pages.operand(call.cache, call.layer, key_format)
        self.rows, self.heads = call.q.shape[0], products.padded(call.q.shape[1])

    @property
    def is_coarse(self) -> bool:
        """Whether one kernel serves all shapes. Prefill's change, and its work is too large for tuning to matter."""
        return self.launcher.is_coarse or self._rows_each > groups.MOST_DRAFTS or self.rows > _MOST_DECODE_ROWS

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
        launcher, call, grouped = self.launcher, self.call, self._groups()
        q, weights, layer = call.q, elementwise(call.weights), scalars.operand(call.layer)
        if context.candidates is None and grouped.size > 1:
            chosen = self._for_real_heads(config.for_groups(launcher.device, self.heads, grouped.size))
            kernel = bind(
                score_groups, q=q, weights=weights, cache=self.cache, layer=layer, context=context, within=slab,
                groups=grouped, scores=scores, maxima=maxima, fill=fill, config=chosen,
            )  # fmt: skip
        else:
            keys = bucket(scores.shape[0]) * bucket(width or scores.shape[1])
            keys = checks.MAX_WIDTH**2 if self.is_coarse else keys
            chosen = self._for_real_heads(config.for_rows(launcher, self.format, self.heads, call.table, keys))
            kernel = bind(
                score_rows, q=q, weights=weights, cache=self.cache, layer=layer, context=context, within=slab,
                scores=scores, maxima=maxima, fill=fill, config=chosen,
            )  # fmt: skip
        resources = Resources(chosen.threads, shared=launcher.spreading(chosen.ctas, chosen.shared_words(self.format)))
        launcher.per_thread(kernel, resources, grid=chosen.ctas, updates=[x for x in (scores, maxima) if x])

    @property
    def _rows_each(self) -> int:
        """Of a request; of ragged ones, the mean."""
        if self.call.row_starts is None:
            return self.call.rows_per_request
        return -(-self.rows // requests) if (requests := self.call.row_starts.shape[0] - 1) else 1

    def _for_real_heads(self, chosen: config.Config) -> config.Config:
        return dataclasses.replace(chosen, lacking=self.heads - self.call.q.shape[1])

    def _groups(self) -> groups.Groups:
        call = self.call
        most = config.most_rows(self.launcher.device, self.format, self.heads, call.table)
        if call.row_starts is not None:  # Some requests have more rows than the mean.
            return groups.Groups(most if self.launcher.is_coarse or self._rows_each > 1 else 1, starts=call.row_starts)
        size = most if call.rows_per_request > groups.MOST_DRAFTS else groups.even_size(call.rows_per_request, most)
        return groups.Groups(size, Size(call.rows_per_request))
