"""The arguments that every FP4 scoring op shares: their checks, and the scorer's launch."""

import dataclasses
from typing import Any

from pallas_kernels import checks, scalars, tables
from pallas_kernels.fp4 import scorer, stream
from pallas_kernels.fp4.context import BLOCK, SLOT_BYTES, Context
from pallas_kernels.fp4.decode import HEAD_DIM
from pallas_kernels.gpu.kernel import Buffer, Launcher, bucket
from pallas_kernels.records import Table

MAX_HEADS = 64


def check_cache(cache: Any, layer: Any) -> Buffer:
    """Returns the cache as `[(layers,) pages, bytes]`, which an engine's `[pages, P, 1, 68]` view stands for."""
    if isinstance(cache, Buffer) and cache.ndim >= 4 and cache.shape[-2:] == (1, SLOT_BYTES):
        if (cache.strides[-3], cache.strides[-1]) != (SLOT_BYTES, 1):
            raise ValueError(f"cache must be contiguous within a page, got strides {cache.strides}")
        shape = (*cache.shape[:-3], cache.shape[-3] * SLOT_BYTES)
        cache = dataclasses.replace(cache, shape=shape, strides=(*cache.strides[:-3], 1))
    cache = scalars.check_pool("cache", cache, layer, ["uint8"], "pages", "68 * page size")
    pages, (size, rest) = cache.shape[-2], divmod(cache.shape[-1], SLOT_BYTES)
    if rest or size < BLOCK or size.bit_count() != 1:
        raise ValueError(
            f"cache must have pages of 68 * P bytes, with P a power of two from 8 up, got {cache.shape[-1]} bytes"
        )
    if not 0 < pages * size <= 2**30:
        raise ValueError(f"cache must hold from 1 to {2**30} slots, got {pages * size}")
    return cache


def check_lengths(lengths: Any, positions: Any, rows: int) -> None:
    if (lengths is None) == (positions is None):
        raise TypeError("give either lengths (visible keys) or positions (of the rows' tokens), and not both")
    checks.optional("lengths", lengths, checks.INDEX, rows)
    checks.optional("positions", positions, checks.INDEX, rows)


def check_candidates(candidates: Any, rows: int) -> None:
    listed = checks.array("candidates", candidates, ["int32"], rows, "blocks").shape[1]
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

    def check(self) -> int:
        """Returns the number of rows."""
        rows, heads, _ = checks.array("q", self.q, ["bfloat16"], "rows", "heads", HEAD_DIM).shape
        if heads % 8 or not 0 < heads <= MAX_HEADS:
            raise ValueError(f"q must have a multiple of 8 heads, at most {MAX_HEADS}, got {heads}")
        checks.array("weights", self.weights, ["bfloat16", "float32"], rows, heads)
        check_cache(self.cache, self.layer)
        tables.check(self.table, rows)
        check_lengths(self.lengths, self.positions, rows)
        return rows

    @property
    def rows(self) -> int:
        return int(self.q.shape[0])

    def context(self, candidates: Buffer | None = None, is_sorted: bool = False) -> Context:
        from_positions = self.lengths is None
        return Context(
            self.table, self.positions if from_positions else self.lengths, from_positions, candidates, is_sorted
        )

    def score(
        self, launcher: Launcher, context: Context, scores: Buffer, maxima: Buffer | None = None, fill: bool = False
    ) -> None:
        cache = check_cache(self.cache, self.layer)
        if not cache.aligned:
            raise ValueError(
                "cache must have contiguous pages that start on multiples of 16 bytes, got strides "
                f"{cache.strides} and an address of {cache.misalignment} modulo 16"
            )
        if not self.rows:
            return
        config = choose_config(launcher, self.q.shape[1], self.table, bucket(self.rows), bucket(scores.shape[1]))
        launcher.launch(
            scorer.fp4_score,
            dict(
                q=self.q,
                weights=self.weights,
                cache=cache,
                layer=scalars.operand(self.layer),
                context=context,
                scores=scores,
                maxima=maxima,
                page_size=cache.shape[-1] // SLOT_BYTES,
                fill=fill,
                config=config,
            ),
            writes=[scores, maxima],
            grid=config.blocks,
            threads=scorer.THREADS,
            shared=config.shared_words,
        )


def choose_config(launcher: Launcher, heads: int, table: Table, rows: int, columns: int) -> scorer.Config:
    """Little work is cut finer, so that it still reaches every multiprocessor. Measured on an H100."""
    # Unless launches overlap, starting the last two blocks of each multiprocessor costs a small job more than it gains.
    blocks = (4 if launcher.overlaps or rows * columns > 2**18 else 2) * launcher.device.multiprocessors
    tiles = 1 if rows * columns <= 64 * blocks else 2 if rows * columns <= 512 * blocks else 4
    if heads > 32 and not stream.has_runs(table):  # An entry for each of eight keys would pass 128 registers.
        tiles = min(tiles, 2)
    return scorer.Config(heads, tiles, 2, blocks, prefetch=launcher.overlaps and rows <= 8)
