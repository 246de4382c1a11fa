"""Finds where the best `k` ordinals of a row end, by histograms over a shrinking range.

The first histogram spans the few binades below the row's maximum, which gives every BF16 value in them a bin of its
own. Each later one spans the bin that held the cut (or, if none did, everything lower). The search ends once that bin
is taken whole or holds only one value. Nothing is buffered, so no distribution can overflow anything. A cluster only
guesses the maximum, from a sample. A bad guess costs it further passes, and changes no result.

An indexer's float32 scores have either sign, so their cut is often far below their maximum, and they need two passes
anyway. In a small batch their first histogram spans every value, which spares finding the maximum too.

    high                               low
    |  3  |  9  | 40  | 700 | ...      |        k = 100: 52 lie above the fourth bin, so 48 more are needed from it
                      /     \\
    |  0  |  2  |  1  | ...            |        the next pass splits that bin

Shared memory, in words:
    1,120 x 2    histograms, used in turn: 1,024 bins from high to low, a spare bin, padding, the total of every 32
                 bins, and for each lane the OR of its ordinals' depths below `high` (a register is not to be had)
    4            the row's maximum, and a count of forced winners
    8            the verdict on the latest histogram
"""

import functools
import operator
from typing import NamedTuple

from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.gpu import lanes
from pallas_kernels.gpu.memory import Shared
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.topk.ordinals import ABSENT, HIGHEST, LOWEST, Octet
from pallas_kernels.topk.team import Part, Team

_BIN_BITS = 10
_BINS = 1 << _BIN_BITS
_TOTALS = _BINS + 32
_DEPTHS = _TOTALS + 32
_HISTOGRAM = _DEPTHS + 32
_BOUNDS, _VERDICT = 2 * _HISTOGRAM, 2 * _HISTOGRAM + 4
WORDS = _VERDICT + 8

_ANY_RANGE = -1
"""As an unsigned number."""
_BINADE_BITS = {"float16": 26, "other": 23}
"""One binade holds 2 to this many ordinals."""
_FIRST_RANGE, _HEADROOM = 8, 3
"""The binades that the first histogram spans, and how many of them lie above the best of a sample."""
_WIDEST_BIN_BITS, _ROUNDING_BITS = 32 - _BIN_BITS, 6
_SHORT_BITS = 16
_COUNT_BITS = 22
"""Of a total. The bits above count lanes that saw a rough ordinal; see `_count`."""


class Cut(NamedTuple):
    """The winners are all ordinals above `high`, and the first `need` of the `ties` ones from `low` to `high`."""

    low: Value
    high: Value
    need: Value
    ties: Value
    above: Value
    """Ordinals above `high`."""
    above_before: Value
    """Those in the team's earlier CTAs."""
    ties_before: Value


class _Verdict(NamedTuple):
    """Where in a histogram the cut lies."""

    bin: Value
    """`_BINS` if it is below them all."""
    above: Value
    ties: Value
    """In the bin."""
    is_rough: Value
    """0 if no bin holds more than one value."""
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


def survey(team: Team, part: Part, memory: Shared, ceiling: int | None, k: Value) -> Value:
    """One pass for the row's maximum.

    Ordinals from `ceiling` up are a few forced winners, far above the rest, which must not set the first range. If all
    of them win, the result is just above the rest, and they may as well be cut to it.
    """
    reductions: list[lanes.Reduction] = ["max"] if ceiling is None else ["max", "add"]

    def step(octets: list[Octet], carry: list[Value]) -> list[Value]:
        flat = [x for octet in octets for x in octet]
        if ceiling is None:
            return [lanes.largest([*carry, *flat])]
        top = lanes.largest([carry[0], *(lanes.pick(x < ceiling, x, ABSENT) for x in flat)])
        return [top, sum((lanes.pick(x < ceiling, 0, 1) for x in flat), carry[1])]

    def of_each_cta() -> list[Value]:
        top, forced = memory.load(_BOUNDS, 2, member=team.lane & (team.config.cluster - 1))
        return [top, lanes.pick(team.lane < team.config.cluster, forced, 0)]

    def of_this_cta() -> list[Value]:
        top, forced = memory.load(_BOUNDS, 2)
        return [top, forced if team.spread is False else lanes.pick(team.lane == 0, forced, 0)]

    nothing: list[Value] = [lanes.i32(ABSENT), lanes.i32(0)]
    for i, mine in enumerate(part.fold(step, nothing[: len(reductions)])):
        memory.update(reductions[i], _BOUNDS + i, mine)  # The assembler reduces over the warp first.
    team.sync()  # Every CTA's results are there.
    found = team.either(of_each_cta, of_this_cta)
    if team.spread is not False:  # Outside the branch: see `lanes.warp_reduce`.
        found = list(map(lanes.warp_reduce, reductions, found))
    return found[0] if ceiling is None else lanes.pick(found[1] <= k, lanes.greatest(found[0] + 1, LOWEST), HIGHEST)


class Goal(NamedTuple):
    """The best `k` ordinals of those from `floor` to `top`."""

    k: Value
    floor: Value
    top: Value
    all_win: Value = False
    """At most `k` positions compete."""
    spare: int = 0
    """So many more may win, if that saves a pass."""
    is_guess: Value = False
    """Some ordinals may exceed `top`."""
    is_wide: bool = False
    """Ordinals may be any int32, which leaves no margin for rounding a range."""
    spans_all: Value = False
    """The first histogram reaches down to the floor."""


def _binade(dtype_name: str) -> int:
    return 1 << _BINADE_BITS.get(dtype_name, _BINADE_BITS["other"])


def guess(sample: list[Value], dtype_name: str) -> Value:
    """In place of `survey`, which costs a cluster a barrier. Every warp must have the same sample."""
    headroom = _HEADROOM * _binade(dtype_name)
    return lanes.least(lanes.warp_reduce("max", lanes.largest(sample)), HIGHEST - headroom) + headroom


def guess_from_floor(floor: Value) -> Value:
    """For float32 scores whose cut is likely to lie just above the floor: most of a binade, so that bins are narrow."""
    reach = _binade("float32") * 7 // 8
    return lanes.least(floor, HIGHEST - reach) + reach


def find(team: Team, part: Part, memory: Shared, dtype_name: str, goal: Goal) -> Cut:
    """`dtype_name` is that of the scores."""
    first_range = lanes.pick(goal.spans_all, _ANY_RANGE, _FIRST_RANGE * _binade(dtype_name) - 1)
    top, zero = lanes.greatest(goal.top, goal.floor), lanes.i32(0)
    # With the range starting at a round number, round ordinals such as 0 and -inf are on their bins' edges in any pass.
    bits = _bin_bits(lanes.least_unsigned(top - goal.floor, first_range)) + _ROUNDING_BITS
    high = -(-top & -1 << lanes.least(bits, _WIDEST_BIN_BITS))
    if goal.is_wide:
        high = lanes.greatest(high, top)
    everything = Cut(lanes.i32(goal.floor), high, lanes.i32(goal.k), zero, zero, zero, zero)
    first = _Search(everything, widest=lanes.i32(first_range), parity=zero, done=goal.all_win)
    narrow = functools.partial(_narrow, team, part, memory, goal, dtype_name == "int16")
    return lax.while_loop(lambda search: ~search.done, narrow, first).cut


def _bin_bits(covered: Value) -> Value:
    return lanes.greatest(lanes.highest_bit(covered) + (1 - _BIN_BITS), 0)


def _narrow(team: Team, part: Part, memory: Shared, goal: Goal, are_short: bool, search: _Search) -> _Search:
    """One pass. Short ordinals, the layers' own, are known to be multiples of 2^16, so nobody need look."""
    # Choose bins, each 2 ** shift wide, that cover the range.
    cut = search.cut
    covered = lanes.least_unsigned(cut.high - cut.low, search.widest)
    shift = _bin_bits(covered)
    histogram = memory + search.parity * _HISTOGRAM
    bins = lanes.shift_right(covered, shift) + 1  # The last may reach below `low`, but never as far as ABSENT.
    if goal.is_wide:  # One that would is left for the next pass.
        bins = lanes.least_unsigned(bins, lanes.shift_right(cut.high - ABSENT, shift))

    # After a guess, the first bin of the first pass is open: it has all that lies above it too.
    is_open = goal.is_guess is not False and goal.is_guess & (search.widest != _ANY_RANGE)
    if is_open is not False:
        pl.when(is_open)(lambda: _count_above(part, histogram + (_BINS - bins), cut.high))
    _count(team, part, histogram, cut.high, bins, shift, looks=not are_short)
    team.sync()  # The totals are complete, and every CTA has left the other histogram.

    # One warp reads the histogram, while all clear the other one.
    @pl.when(team.warp == 0)
    def _() -> None:
        verdict = _locate(team, histogram, cut.need)
        memory.store(_VERDICT, *verdict[:4], where=team.lane == 0)
        memory.store(_VERDICT + 4, *verdict[4:], where=team.lane == 0)

    _clear(team.cta.thread, team.config.threads, memory + (1 - search.parity) * _HISTOGRAM)
    lanes.sync_cta()  # The verdict is there.
    verdict = _Verdict(*memory.load(_VERDICT, 4), *memory.load(_VERDICT + 4, 2))

    # Go on within the bin that holds the cut, or else below all bins.
    found, need = verdict.bin < _BINS, cut.need - verdict.above
    high = cut.high - ((verdict.bin - _BINS + bins) << shift)
    low = lanes.pick(found, high - ((1 << shift) - 1), cut.low)
    if goal.spare:
        need = lanes.pick(lanes.below(verdict.ties - need, goal.spare + 1), verdict.ties, need)
    is_smooth: Value = shift <= _SHORT_BITS if are_short else verdict.is_rough == 0
    if is_open is not False:
        is_too_low = is_open & (high == cut.high)
        high = lanes.pick(is_too_low, lanes.INT_MAX if goal.is_wide else HIGHEST, high)
        is_smooth &= ~is_too_low
    done = lanes.pick(found, is_smooth | (verdict.ties == need), high < low)
    above, above_before = cut.above + verdict.above, cut.above_before + verdict.above_before
    cut = Cut(low, high, need, verdict.ties, above, above_before, verdict.ties_before)
    return _Search(cut, widest=lanes.i32(_ANY_RANGE), parity=1 - search.parity, done=done)


def _clear(thread: Value, threads: int, histogram: Shared) -> None:
    for start in range(0, _BINS, 4 * threads):
        histogram.store(start + 4 * thread, 0, 0, 0, 0, where=thread < _BINS // 4)
    histogram.store(_DEPTHS + thread, 0, where=thread < 32)


def _count_above(part: Part, first_bin: Shared, high: Value) -> None:
    def step(octets: list[Octet], _: None) -> None:
        flat = [x for octet in octets for x in octet]

        def count() -> None:
            first_bin.update("add", 0, sum(lanes.pick(x > high, 1, 0) for x in flat))

        pl.when(lanes.largest(flat) > high)(count)

    part.fold(step, None)


def _count(team: Team, part: Part, histogram: Shared, high: Value, bins: Value, shift: Value, looks: bool) -> None:
    """Counts ordinals from `high` down in the last `bins` bins, each `2 ** shift` wide, and totals every 32 bins.

    An ordinal is "rough" unless it is its bin's highest. None is if BF16 values are held as float32, or if all that
    is left is a mask's -inf or a ReLU's zeros. Only if it `looks` does this count rough ones.
    """
    used, width = histogram + (_BINS - bins), bins << shift
    low = high - width + 1

    def count(octet: Octet) -> None:
        depths = [lanes.least_unsigned(high - x, width) for x in octet]
        for depth in depths:  # A predicate would cost a branch each; adding to the spare bin costs nothing.
            used.update("add", lanes.shift_right(depth, shift), 1)
        if looks:
            histogram.update("or", _DEPTHS + team.lane, functools.reduce(operator.or_, depths))

    def step(octets: list[Octet], _: None) -> None:
        for octet in octets:  # Most have no ordinal within the range, and are skipped.
            nearest = functools.reduce(lanes.least_unsigned, [x - low for x in octet])
            pl.when(lanes.below(nearest, width))(functools.partial(count, octet))

    part.fold(step, None)
    lanes.sync_cta()  # The bins are complete.
    is_rough = looks and histogram.load(_DEPTHS + team.lane)[0] & ((1 << shift) - 1) != 0
    rough = lanes.pick(is_rough, 1 << _COUNT_BITS, 0)
    starts = range(0, _BINS, team.config.threads)
    counts = [histogram.load(start + team.cta.thread)[0] for start in starts]
    for start, mine in zip(starts, counts, strict=True):
        total = lanes.warp_reduce("add", mine + rough)
        histogram.store(_TOTALS + start // 32 + team.warp, total, where=team.lane == 0)


def _locate(team: Team, histogram: Shared, need: Value) -> _Verdict:
    """One warp finds the `need`-th ordinal: with a lane for each 32 bins, and then for each bin of those."""
    lane = team.lane
    totals = team.total(histogram, _TOTALS + lane)
    is_rough = lanes.warp_ballot(lanes.shift_right(totals[0], _COUNT_BITS) != 0)
    coarse, coarse_before = (x & (1 << _COUNT_BITS) - 1 for x in totals)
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
    return _Verdict(run * 32 + index, above, lanes.shuffle(fine, index), is_rough, *before)
