"""Lists a CTA's winners in ascending order, given the cut.

Each thread marks its winners and its ties in two masks. One scan over the CTA then tells it how many of each precede
its own, and so which ties win and where to write.

Shared memory, in words:
    32 x 2    the scan's sum for each warp; chunks use the two in turn, which saves a second barrier
"""

from collections.abc import Callable
from typing import NamedTuple

from jax import lax

from pallas_kernels.gpu import lanes, scan
from pallas_kernels.gpu.memory import Shared
from pallas_kernels.gpu.packed import LOW_HALF
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.topk.cut import Cut
from pallas_kernels.topk.ordinals import Octet
from pallas_kernels.topk.team import Part, Team

WORDS = 2 * 32

_FIRST_BYTES, _NEXT_BYTES = 0x40, 0x11
"""The selector for byte 0 of each of two words, and what moves it on to their next bytes."""


class Winners(NamedTuple):
    here: Value
    """In this CTA."""
    before: Value
    """In the team's earlier CTAs."""
    total: Value


class _Seen(NamedTuple):
    """In the CTA's earlier chunks."""

    above: Value
    ties: Value


def collect(team: Team, part: Part, memory: Shared, cut: Cut, winners: Shared) -> Winners:
    """Writes each winner's index within the CTA's part to `winners`, and ends with a barrier of the CTA."""
    room = lanes.greatest(cut.need - cut.ties_before, 0)  # For ties.

    def list_chunk(start: Value, load: Callable[[], list[Octet]], seen: _Seen) -> _Seen:
        def masks() -> tuple[Value, Value]:
            octets = load()
            return _mask(team, octets, cut.high), _mask(team, octets, cut.low - 1)

        above, reached = lax.cond(start + part.warp_start < part.count, masks, lambda: (lanes.i32(0),) * 2)
        tied = reached & ~above
        # One scan serves both counts: those above the cut in the low half of a word, and the ties in the high half.
        mine = lanes.count_bits(above) + (lanes.count_bits(tied) << 16)
        sums = memory + (lanes.divide(start, part.chunk) & 1) * 32
        before, total = scan.cta_scan(team.cta.thread, team.config.threads, sums, mine)
        ties_before = seen.ties + lanes.shift_right(before, 16)
        taken = above | _lowest_bits(tied, room - ties_before)
        end = seen.above + (before & LOW_HALF) + lanes.least(ties_before, room) + lanes.count_bits(taken)
        first = (start + team.cta.thread * team.config.octets) * 8
        scan.for_each_bit(taken, end, lambda bit, place: winners.store(place, first + bit))
        return _Seen(seen.above + (total & LOW_HALF), seen.ties + lanes.shift_right(total, 16))

    def list_later_chunk(start: Value, seen: _Seen) -> _Seen:
        return list_chunk(start, lambda: part.load(start), seen)

    seen = list_chunk(0, lambda: part.resident, _Seen(0, 0))
    if not part.fits:
        seen = lanes.repeat(part.chunk, part.count, part.chunk, list_later_chunk, seen)
    lanes.sync_cta()  # The list is complete.
    here = seen.above + lanes.least(seen.ties, room)
    total = lanes.pick(team.spread, cut.above + lanes.least(cut.need, cut.ties), here)
    return Winners(here, cut.above_before + lanes.least(cut.need, cut.ties_before), total)


def _mask(team: Team, octets: list[Octet], bar: Value) -> Value:
    """A bit for each ordinal above `bar`, exchanged within the warp so that each lane has consecutive positions.

    A byte of a mask is an octet. With two octets a thread:

        lane          0         1              16         31
        as loaded     0, 32     1, 33    ..    16, 48     31, 63
        as wanted     0, 1      2, 3     ..    32, 33     62, 63
    """
    count = len(octets)
    mask: Value = 0
    for i, octet in enumerate(octets):
        mask = lanes.mask_above(octet, bar, 8 * i, mask)
    if count == 1:
        return mask
    holders = [lanes.shuffle(mask, team.lane * count + i) for i in range(count)]
    selector = lanes.divide(team.lane * count, 32) * _NEXT_BYTES + _FIRST_BYTES
    pairs = [lanes.permute_bytes(holders[i], holders[i + 1], selector) for i in range(0, count, 2)]
    return pairs[0] & LOW_HALF if count == 2 else lanes.permute_bytes(pairs[0], pairs[1], lanes.LOW_HALVES)


def _lowest_bits(mask: Value, count: Value) -> Value:
    """The lowest `count` set bits of `mask`."""

    def search() -> Value:
        """By halving, for the most low bits among which at most `count` are set."""
        width: Value = 0
        for step in (16, 8, 4, 2, 1):
            width += lanes.pick(lanes.count_bits(mask << (32 - step - width)) <= count, step, 0)
        return mask & ((1 << width) - 1)

    partly = (count > 0) & (count < lanes.count_bits(mask))
    return lax.cond(partly, search, lambda: lanes.pick(count > 0, mask, 0))
