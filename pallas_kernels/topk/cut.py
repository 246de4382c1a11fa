"""Finds where the best `k` ordinals of a row end, by histograms over a shrinking range.

The first histogram spans the few binades below the row's maximum, which gives every BF16 value in them a bin of its
own. Each later one spans the bin that held the cut (or, if none did, everything lower). The search ends once that bin
is taken whole or can hold only one value. Nothing is buffered, so no distribution can overflow anything.

    high                               low
    |  3  |  9  | 40  | 700 | ...      |        k = 100: 52 lie above the fourth bin, so 48 more are needed from it
                      /     \\
    |  0  |  2  |  1  | ...            |        the next pass splits that bin

Shared memory, in words:
    1,088 x 2    histograms, used in turn: 1,024 bins from high to low, a spare bin, padding, the total of every 32 bins
    4            the row's maximum, and a second reduction
    8            the verdict on the latest histogram
"""

import dataclasses
import functools
import operator
from typing import NamedTuple

from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.gpu import lanes
from pallas_kernels.gpu.memory import Shared
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.topk.ordinals import ABSENT, LOWEST, Octet
from pallas_kernels.topk.team import Part, Team

_BIN_BITS = 10
_BINS = 1 << _BIN_BITS
_TOTALS = _BINS + 32
_HISTOGRAM = _TOTALS + 32
_BOUNDS, _VERDICT = 2 * _HISTOGRAM, 2 * _HISTOGRAM + 4
WORDS = _VERDICT + 8

_ANY_RANGE = -1
"""As an unsigned number."""
_BINADE_BITS = {"float16": 26, "other": 23}
"""One binade holds 2 to this many ordinals."""
_FIRST_RANGE_BITS = 3
"""The first histogram spans eight binades."""


class Cut(NamedTuple):
    """The winners are all ordinals above `high`, and the first `need` of the `ties` ones from `low` to `high`."""

    low: Value
    high: Value
    need: Value
    ties: Value
    above_before: Value
    """Ordinals above `high` in the team's earlier CTAs."""
    ties_before: Value


@dataclasses.dataclass(frozen=True)
class Spacing:
    """How the ordinals of a type of score are spread."""

    grain: int
    """Low bits that are zero in all of them."""
    first_range: int
    """The first histogram spans this many, less one."""
    ceiling: int | None = None
    """Ordinals from here up are a few forced winners, far above the rest. They must not set the first range."""

    @classmethod
    def of(cls, dtype_name: str, ceiling: int | None) -> "Spacing":
        bits = _BINADE_BITS.get(dtype_name, _BINADE_BITS["other"]) + _FIRST_RANGE_BITS
        return cls(0 if dtype_name.endswith("32") else 16, 2**bits - 1, ceiling)


class _Survey(NamedTuple):
    top: Value
    """The row's largest ordinal under the ceiling."""
    forced: Value
    """How many are not under it."""
    grain: Value


class _Verdict(NamedTuple):
    """Where in a histogram the cut lies."""

    bin: Value
    """`_BINS` if it is below them all."""
    above: Value
    ties: Value
    """In the bin."""
    above_before: Value
    ties_before: Value


class _Search(NamedTuple):
    cut: Cut
    widest: Value
    """The next histogram's range is at most this."""
    parity: Value
    """Which histogram is next."""
    done: Value


def prepare(thread: Value, threads: int, memory: Shared) -> None:
    """Must precede `find`, with a barrier of the CTA between."""
    _clear(thread, threads, memory)
    memory.store(_BOUNDS, ABSENT, 0, where=thread == 0)


def find(team: Team, part: Part, memory: Shared, spacing: Spacing, k: Value, floor: Value, all_win: Value) -> Cut:
    """The cut of the best `k` ordinals that are at least `floor`. `all_win` says that at most `k` positions compete."""
    top, forced, grain = _survey(team, part, memory, spacing)
    if spacing.ceiling is not None:  # If all forced ones win, they may as well be just above the rest.
        top = lanes.pick(forced <= k, lanes.greatest(top + 1, floor), -LOWEST)
        part.cap(top)
    zero = lanes.i32(0)
    everything = Cut(lanes.i32(floor), lanes.greatest(top, floor), lanes.i32(k), zero, zero, zero)
    first = _Search(everything, widest=lanes.i32(spacing.first_range), parity=zero, done=all_win)
    return lax.while_loop(lambda search: ~search.done, functools.partial(_narrow, team, part, memory, grain), first).cut


def _narrow(team: Team, part: Part, memory: Shared, grain: Value, search: _Search) -> _Search:
    """One pass."""
    # Choose bins, each 2 ** shift wide, that cover the range.
    cut = search.cut
    covered = lanes.least_unsigned(cut.high - cut.low, search.widest)
    shift = lanes.greatest(lanes.highest_bit(covered) + (1 - _BIN_BITS), 0)
    histogram = memory + search.parity * _HISTOGRAM
    bins = lanes.shift_right(covered, shift) + 1  # The last may reach below `low`, but never as far as ABSENT.

    _count(team, part, histogram, cut.high, bins, shift)
    team.sync()  # The totals are complete, and every CTA has left the other histogram.

    # One warp reads the histogram, while all clear the other one.
    @pl.when(team.warp == 0)
    def _() -> None:
        verdict = _locate(team, histogram, cut.need)
        memory.store(_VERDICT, *verdict[:4], where=team.lane == 0)
        memory.store(_VERDICT + 4, verdict[4], where=team.lane == 0)

    _clear(team.cta.thread, team.config.threads, memory + (1 - search.parity) * _HISTOGRAM)
    lanes.sync_cta()  # The verdict is there.
    verdict = _Verdict(*memory.load(_VERDICT, 4), *memory.load(_VERDICT + 4))

    # Go on within the bin that holds the cut, or else below all bins.
    found, need = verdict.bin < _BINS, cut.need - verdict.above
    high = cut.high - ((verdict.bin - _BINS + bins) << shift)
    low = lanes.pick(found, high - ((1 << shift) - 1), cut.low)
    done = lanes.pick(found, (shift <= grain) | (verdict.ties == need), high < low)
    cut = Cut(low, high, need, verdict.ties, cut.above_before + verdict.above_before, verdict.ties_before)
    return _Search(cut, widest=lanes.i32(_ANY_RANGE), parity=1 - search.parity, done=done)


def _clear(thread: Value, threads: int, histogram: Shared) -> None:
    for start in range(0, _BINS, 4 * threads):
        histogram.store(start + 4 * thread, 0, 0, 0, 0, where=thread < _BINS // 4)


def _survey(team: Team, part: Part, memory: Shared, spacing: Spacing) -> _Survey:
    """One pass for the maximum. Beside it goes a count of forced winners, or the OR of all ordinals, or nothing."""
    ceiling = spacing.ceiling
    reductions: list[lanes.Reduction] = ["max"]
    if ceiling is not None or spacing.grain == 0:  # BF16 values are often held as FP32, which the OR shows.
        reductions.append("or" if ceiling is None else "add")

    def step(octets: list[Octet], carry: list[Value]) -> list[Value]:
        (top, *others), flat = carry, [x for octet in octets for x in octet]
        if ceiling is None:
            return [lanes.largest([top, *flat]), *(functools.reduce(operator.or_, flat, bits) for bits in others)]
        top = lanes.largest([top, *(lanes.pick(x < ceiling, x, ABSENT) for x in flat)])
        return [top, sum((lanes.pick(x < ceiling, 0, 1) for x in flat), others[0])]

    def of_each_cta() -> list[Value]:
        top, other = memory.load(_BOUNDS, 2, member=team.lane & (team.config.cluster - 1))
        return [top, lanes.pick(team.lane < team.config.cluster, other, 0)]

    def of_this_cta() -> list[Value]:
        top, other = memory.load(_BOUNDS, 2)
        return [top, other if team.spread is False else lanes.pick(team.lane == 0, other, 0)]

    nothing: list[Value] = [lanes.i32(ABSENT), lanes.i32(0)]
    for i, mine in enumerate(part.fold(step, nothing[: len(reductions)])):
        memory.update(reductions[i], _BOUNDS + i, mine)  # The assembler reduces over the warp first.
    team.sync()  # Every CTA's results are there.
    top, other = found = team.either(of_each_cta, of_this_cta)
    if team.spread is not False:  # Outside the branch: see `lanes.warp_reduce`.
        top, other = (lanes.warp_reduce(reductions[i], x) if i < len(reductions) else x for i, x in enumerate(found))
    if "or" in reductions:  # `~x & (x - 1)` has a bit for each of the trailing zeros of `x`.
        return _Survey(top, forced=0, grain=lanes.count_bits(~other & (other - 1)))
    return _Survey(top, forced=0 if ceiling is None else other, grain=spacing.grain)


def _count(team: Team, part: Part, histogram: Shared, high: Value, bins: Value, shift: Value) -> None:
    """Counts ordinals from `high` down in the last `bins` bins, each `2 ** shift` wide, and totals every 32 bins."""
    used, width = histogram + (_BINS - bins), bins << shift
    low = high - width + 1

    def count(octet: Octet) -> None:
        for x in octet:  # A predicate would cost a branch each; adding to the spare bin costs nothing.
            used.update("add", lanes.least_unsigned(lanes.shift_right(high - x, shift), bins), 1)

    def step(octets: list[Octet], _: None) -> None:
        for octet in octets:  # Most have no ordinal within the range, and are skipped.
            nearest = functools.reduce(lanes.least_unsigned, [x - low for x in octet])
            pl.when(lanes.below(nearest, width))(functools.partial(count, octet))

    part.fold(step, None)
    lanes.sync_cta()  # The bins are complete.
    starts = range(0, _BINS, team.config.threads)
    counts = [histogram.load(start + team.cta.thread)[0] for start in starts]
    for start, mine in zip(starts, counts, strict=True):
        histogram.store(_TOTALS + start // 32 + team.warp, lanes.warp_reduce("add", mine), where=team.lane == 0)


def _locate(team: Team, histogram: Shared, need: Value) -> _Verdict:
    """One warp finds the `need`-th ordinal: with a lane for each 32 bins, and then for each bin of those."""
    lane = team.lane
    coarse, coarse_before = team.total(histogram, _TOTALS + lane)
    passed = lanes.warp_scan(coarse) < need
    run = lanes.warp_count(passed)
    fine, fine_before = team.total(histogram, (run & 31) * 32 + lane)
    above = lanes.warp_reduce("add", lanes.pick(passed, coarse, 0))
    fine, fine_before = (lanes.pick(run < 32, x, 0) for x in (fine, fine_before))
    fine_passed = (above + lanes.warp_scan(fine) < need) & (run < 32)
    index = lanes.warp_count(fine_passed)
    above += lanes.warp_reduce("add", lanes.pick(fine_passed, fine, 0))
    before: tuple[Value, Value] = 0, 0
    if team.spread is not False:
        mine = lanes.pick(passed, coarse_before, 0) + lanes.pick(fine_passed, fine_before, 0)
        before = lanes.warp_reduce("add", mine), lanes.shuffle(fine_before, index)
    return _Verdict(run * 32 + index, above, lanes.shuffle(fine, index), *before)
