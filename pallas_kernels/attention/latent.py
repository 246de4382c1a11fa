"""Slots of a latent cache, whose first 512 channels are both key and value. The three formats, in bytes:

BF16      a slot    | 1,024: the latent | 128: RoPE, if there is any |
scaled    a slot    | 512: e4m3 | 16: a float32 scale for each 128 channels | 128: RoPE in BF16 |
paged     a page    | for each slot 448: e4m3, and 128: BF16 | for each slot 8: exponents, one for each 64 |
"""

import dataclasses
import functools
from typing import Literal

import jax
from jax import lax

from pallas_kernels.attention import lists
from pallas_kernels.attention.rows import PIECE, TILE, Row, Run, Scales
from pallas_kernels.gpu import lanes
from pallas_kernels.gpu.memory import Global, Pointer
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.gpu.pytree import pytree, static

type Format = Literal["bf16", "scaled", "paged"]

LATENT, ROPE = 512, 64
SCALED_BYTES, PAGED_BYTES = 656, 584
_PIECES = LATENT // PIECE
_SCALE_BYTES, _EXPONENT_BYTES = 16, 8
_PAGED_ROW_BYTES = PAGED_BYTES - _EXPONENT_BYTES

type _Place = tuple[Value, Pointer, Pointer]
"""Whether a slot exists, where its row begins, and where its scales do."""


@pytree
class Selected:
    cache: Global
    """`[slots, width]`, or `[pages, page size, 584]`."""
    slots: Global

    def has(self, slot: Value) -> Value:
        *lead, _ = self.cache.shape
        return lanes.below(slot, lead[0] * lead[1] if len(lead) > 1 else lead[0])

    def entry(self, row: Value, place: Value) -> Value:
        return self.slots.integer(row, place, where=lanes.below(place, self.slots.shape[1]))

    def find(self, slot: Value, is_paged: bool) -> _Place:
        exists = self.has(slot)
        if not is_paged:
            return exists, self.cache.at(slot), self.cache.at(slot).advance(LATENT)
        size = self.cache.shape[1]
        page = lanes.divide(lanes.pick(exists, slot, 0), size)
        start, within = self.cache.at(page), slot - page * size
        exponents = start.advance(size, _PAGED_ROW_BYTES).advance(within, _EXPONENT_BYTES)
        return exists, start.advance(within, _PAGED_ROW_BYTES), exponents


@pytree
class LatentLists:
    """A `lists.Lists`. The tiles of `extra` come first."""

    main: Selected
    extra: Selected | None
    format: Format = static()
    key_pieces: int = static()

    @property
    def value_pieces(self) -> range:
        return range(_PIECES)

    @property
    def is_fp8(self) -> bool:
        return self.format != "bf16"

    @property
    def extra_tiles(self) -> Value:
        return lanes.divide_up(self.extra.slots.shape[1], TILE) if self.extra else 0

    def prefetch(self, row: Value, kv_head: Value, first: Value, stop: Value, thread: Value) -> None:
        for selected, before in (self.extra, 0), (self.main, self.extra_tiles):
            if selected:
                lists.prefetch(selected.slots[row], (first - before) * TILE, (stop - before) * TILE, thread)

    def open(self, row: Value, kv_head: Value) -> "_Listing":
        return _Listing(self, row)


@dataclasses.dataclass(frozen=True)
class _Listing:
    of: LatentLists
    index: Value
    """Of the row."""

    def stop(self, first: Value, stop: Value) -> Value:
        main, before = self.of.main, self.of.extra_tiles
        places = (lanes.greatest(tile - before, 0) * TILE for tile in (first, stop))
        used = lists.used(main.slots[self.index], next(places), next(places), main.has)
        return lanes.least(before + lanes.divide_up(used, TILE), stop)

    def entry(self, tile: Value, number: Value) -> Value:
        of = self.of
        slot = of.main.entry(self.index, (tile - of.extra_tiles) * TILE + number)
        if not of.extra:
            return slot
        return lanes.pick(tile < of.extra_tiles, of.extra.entry(self.index, tile * TILE + number), slot)

    def row(self, tile: Value, number: Value, entry: Value) -> Row:
        is_paged, of = self.of.format == "paged", self.of
        found = of.main.find(entry, is_paged)
        if of.extra:
            found = jax.tree.map(
                functools.partial(lax.select, tile < of.extra_tiles), of.extra.find(entry, is_paged), found
            )
        return self._row(*found)

    def _row(self, exists: Value, start: Pointer, scales: Pointer) -> Row:
        if self.of.format == "bf16":
            return Row(exists, [Run(start, self.of.key_pieces)])
        if self.of.format == "scaled":
            runs = [Run(start, _PIECES, is_fp8=True), Run(scales.advance(_SCALE_BYTES), 1)]
            return Row(exists, runs, Scales(scales, are_exponents=False))
        runs = [Run(start, _PIECES - 1, is_fp8=True), Run(start.advance(LATENT - PIECE), 1)]
        return Row(exists, runs, Scales(scales, are_exponents=True))
