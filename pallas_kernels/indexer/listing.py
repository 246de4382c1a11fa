"""A consumer's view of a row that was scored whole, as in a dense layer (`Context.reach`).

The scratch then has a score for every position, and the selection reads those of the listed blocks:

    list       0     2     3
    scratch    aaaa bbbb cccc dddd        are searched as    aaaa cccc dddd
"""

import dataclasses
from collections.abc import Sequence

from jax import lax

from pallas_kernels.gpu import lanes
from pallas_kernels.gpu.memory import Global
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.scoring.context import BLOCK, Context
from pallas_kernels.topk.ordinals import ABSENT, Octet, Row
from pallas_kernels.topk.team import Loader


@dataclasses.dataclass(frozen=True)
class Listing:
    ids: Global
    listed: Value
    """Of the ids, how many can be visible."""
    blocks: Value
    """In the row."""
    skips: Value
    """The row was scored whole, and its list leaves blocks out. Otherwise the scratch has just what is listed."""

    @classmethod
    def of(cls, context: Context, row: Value, length: Value) -> "Listing":
        assert context.candidates and context.reach is not None
        ids, blocks = context.candidates[row], lanes.divide_up(length, BLOCK)
        has_all = ids.integer(blocks - 1, where=lanes.below(blocks - 1, ids.shape[0])) == blocks - 1  # It is sorted.
        return cls(ids, lanes.least(blocks, ids.shape[0]), blocks, (length <= context.reach) & ~has_all)

    def scores(self, row: Row) -> Row:
        return _ListedRow(**vars(row), listing=self)

    def maxima(self, best: Global, load: Loader) -> Loader:
        """`load` is for a list that skips nothing."""

        size = best.dtype.itemsize
        shift = 32 - 8 * size  # A 16-bit maximum is the high half of its ordinal.

        def gather(octet: Value, wanted: Value) -> Octet:
            blocks, absent = [self.block(8 * octet + i, wanted) for i in range(8)], ABSENT >> shift
            return [best.at(x).load(size, where=lanes.below(x, self.blocks), other=absent)[0] << shift for x in blocks]

        return lambda octets, wanted: lax.cond(
            self.skips, lambda: list(map(gather, octets, wanted)), lambda: load(octets, wanted)
        )

    def block(self, index: Value, where: Value) -> Value:
        return self.ids.integer(index, where=where & (index < self.listed))


@dataclasses.dataclass(frozen=True, kw_only=True)
class _ListedRow(Row):
    """An octet is a block. The scorers write whole ones."""

    listing: Listing

    def load(self, octets: Sequence[Value], wanted: Sequence[Value]) -> list[Octet]:
        skips = self.listing.skips
        end = lanes.pick(skips, self.listing.blocks, self.listing.listed)
        blocks = [
            lanes.pick(skips, self.listing.block(x, want & skips), x) for x, want in zip(octets, wanted, strict=True)
        ]
        exist: list[Value] = [want & lanes.below(x, end) for x, want in zip(blocks, wanted, strict=True)]
        return Row(self.base, self.dtype, 0, BLOCK * end).load(blocks, exist)
