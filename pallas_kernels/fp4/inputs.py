"""The arguments that every FP4 scoring op shares: their checks, and the scorer's launch."""

import dataclasses
from typing import Any

from pallas_kernels import axes, checks, groups, scalars, tables
from pallas_kernels.fp4 import config, group_scorer, scorer
from pallas_kernels.fp4.context import BLOCK, SLOT_BYTES, Context
from pallas_kernels.fp4.decode import HEAD_DIM, padded
from pallas_kernels.fp4.window import Window
from pallas_kernels.gpu.kernel import Buffer, Launcher, Size, bucket, elementwise

MAX_HEADS = 64
AXES = axes.vectors("lengths", "positions") | tables.AXES | {"weights": 2, "layer": 0}


def check_cache(cache: Any, layer: Any) -> Buffer:
    """Returns the cache as `[(layers,) pages, bytes]`, which an engine's `[pages, P, 1, 68]` view stands for."""
    if isinstance(cache, Buffer) and cache.ndim >= 4 and cache.shape[-2:] == (1, SLOT_BYTES):
        if (cache.strides[-3], cache.strides[-1]) != (SLOT_BYTES, 1):
            raise ValueError(f"cache must be contiguous within a page, got strides {cache.strides}")
        shape = (*cache.shape[:-3], cache.shape[-3] * SLOT_BYTES)
        cache = dataclasses.replace(cache, shape=shape, strides=(*cache.strides[:-3], 1))
    cache = scalars.check_pool("cache", cache, layer, ["uint8"], "pages", "68 * page size")
    pages, (size, rest) = cache.shape[-2], divmod(cache.shape[-1], SLOT_BYTES)
    if rest or not size or size % BLOCK:
        raise ValueError(f"cache must have pages of 68 * P bytes, with P a multiple of 8, got {cache.shape[-1]} bytes")
    if not 0 < pages * size <= 2**30:
        raise ValueError(f"cache must hold from 1 to {2**30} slots, got {pages * size}")
    return cache


def check_pages(cache: Buffer, layer: Any) -> Buffer:
    """`check_cache`, and what the kernels need beyond it."""
    checks.aligned("cache", cache := check_cache(cache, layer))
    return cache


def check_lengths(lengths: Any, positions: Any, rows: int) -> None:
    if (lengths is None) == (positions is None):
        raise TypeError("give either lengths (visible keys) or positions (of the rows' tokens), and not both")
    checks.optional("lengths", lengths, checks.INDEX, rows)
    checks.optional("positions", positions, checks.INDEX, rows)


def check_candidates(candidates: Any, rows: int) -> None:
    listed = checks.array("candidates", candidates, checks.INDEX, rows, "blocks").shape[1]
    checks.width("candidates", BLOCK * listed)


@dataclasses.dataclass(frozen=True)
class Inputs:
    q: Any
    weights: Any
    cache: Any
    table: Any
    lengths: Any
    positions: Any
    layer: Any
    rows_per_request: Any
    row_starts: Any

    def check(self) -> int:
        """Returns the number of rows."""
        rows, heads, _ = checks.array("q", self.q, checks.FLOATS, "rows", "heads", HEAD_DIM).shape
        if not 0 < heads <= MAX_HEADS:
            raise ValueError(f"q must have from 1 to {MAX_HEADS} heads, got {heads}")
        checks.array("weights", self.weights, checks.FLOATS, rows, heads)
        check_cache(self.cache, self.layer)
        tables.check(self.table, rows)
        check_lengths(self.lengths, self.positions, rows)
        groups.check(rows, self.rows_per_request, self.row_starts)
        return rows

    @property
    def rows(self) -> int:
        return self.q.shape[0]

    @property
    def _rows_each(self) -> int:
        """Of a request; of ragged ones, the mean."""
        if self.row_starts is None:
            return self.rows_per_request
        return -(-self.rows // requests) if (requests := self.row_starts.shape[0] - 1) else 1

    def is_coarse(self, launcher: Launcher) -> bool:
        """Whether one kernel serves all shapes. Prefill's change, and its work is too large for tuning to matter."""
        return launcher.is_coarse or self._rows_each > groups.MOST_DRAFTS or self.rows > 512

    def check_layout(self) -> None:
        check_pages(self.cache, self.layer)

    def context(self, candidates: Buffer | None = None, is_sorted: bool = False) -> Context:
        lengths = dataclasses.replace(self.positions if self.lengths is None else self.lengths, any_stride=True)
        return Context(tables.operand(self.table), lengths, self.lengths is None, elementwise(candidates), is_sorted)

    def _groups(self, launcher: Launcher) -> groups.Groups:
        most = config.most_rows(launcher.device, padded(self.q.shape[1]), self.table)
        if self.row_starts is not None:  # Some requests have more rows than the mean.
            size = most if launcher.is_coarse or self._rows_each > 1 else 1
            return groups.Groups(size, None, self.row_starts)
        size = most if self.rows_per_request > groups.MOST_DRAFTS else groups.even_size(self.rows_per_request, most)
        return groups.Groups(size, Size(self.rows_per_request))

    def score(
        self,
        launcher: Launcher,
        context: Context,
        scores: Buffer,
        maxima: Buffer | None = None,
        *,
        fill: bool = False,
        window: Window | None = None,
        width: int = 0,
    ) -> None:
        """The kernel is tuned for rows of `width`, by default that of `scores`."""
        cache = check_pages(self.cache, self.layer)
        if not self.rows:
            return
        heads, grouped = padded(self.q.shape[1]), self._groups(launcher)
        operands = dict(
            q=self.q,
            weights=elementwise(self.weights),
            cache=cache,
            layer=scalars.operand(self.layer),
            context=context,
            window=window,
            scores=scores,
            maxima=maxima,
            page_size=cache.shape[-1] // SLOT_BYTES,
            fill=fill,
        )
        body: Any = scorer.fp4_score
        if context.candidates is None and grouped.size > 1:
            body, chosen = group_scorer.fp4_score_groups, config.for_groups(launcher.device, heads, grouped.size)
            operands["groups"] = grouped
        else:
            work = bucket(scores.shape[0]), bucket(width or scores.shape[1])
            work = (checks.MAX_WIDTH,) * 2 if self.is_coarse(launcher) else work
            chosen = config.for_rows(launcher, heads, self.table, *work)
        launcher.launch(
            body,
            operands | {"config": dataclasses.replace(chosen, lacking=heads - self.q.shape[1])},
            updates=[x for x in (scores, maxima) if x],
            grid=chosen.blocks,
            threads=chosen.threads,
            shared=launcher.spreading(chosen.blocks, chosen.shared_words),
        )
