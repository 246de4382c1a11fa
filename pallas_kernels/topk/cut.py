"""Finds where the best `k` keys of a row end, by histograms over a shrinking range of keys.

The first histogram spans the few binades below the row's maximum, which gives every BF16 value in them a bin of its
own. Each later one spans the bin that held the cut (or, if none did, everything lower). The search ends once that bin
is taken whole or can hold only one value. Nothing is buffered, so no distribution can overflow anything.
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
from pallas_kernels.topk.keys import ABSENT, LOWEST, Octet
from pallas_kernels.topk.team import Keys, Team

_BIN_BITS = 10
_BINS = 1 << _BIN_BITS
_TOTALS = _BINS + 32  # After the bins and one more, for keys out of range, comes the total of every 32 bins.
_HISTOGRAM = _TOTALS + 32
_BOUNDS, _VERDICT = 2 * _HISTOGRAM, 2 * _HISTOGRAM + 4
WORDS = _VERDICT + 8


class Cut(NamedTuple):
    """The winners are all keys above `high`, and the first `need` of the `ties` keys from `low` to `high`."""

    low: Value
    high: Value
    need: Value
    ties: Value
    above_before: Value
    """Keys above `high` in the team's earlier blocks."""
    ties_before: Value


@dataclasses.dataclass(frozen=True)
class KeyFormat:
    grain: int
    """Low bits that are zero in every key."""
    window: int
    """The first histogram spans `2 ** window` keys: eight binades."""
    ceiling: int | None = None
    """Keys from here up are a few forced winners, far above the rest. They must not set the first histogram's span."""

    @classmethod
    def of(cls, dtype_name: str, ceiling: int | None) -> "KeyFormat":
        return cls(0 if dtype_name.endswith("32") else 16, 29 if dtype_name == "float16" else 26, ceiling)


def prepare(thread: Value, threads: int, memory: Shared) -> None:
    """Must precede `find`, with a block barrier between."""
    _clear(thread, threads, memory)
    memory.store(_BOUNDS, ABSENT, 0, where=thread == 0)


def _clear(thread: Value, threads: int, histogram: Shared) -> None:
    for start in range(0, _BINS, 4 * threads):
        histogram.store(start + 4 * thread, 0, 0, 0, 0, where=thread < _BINS // 4)


def _bounds(team: Team, keys: Keys, memory: Shared, key_format: KeyFormat) -> tuple[Value, Value, Value]:
    """The row's largest key under the ceiling, how many are not under it, and how many low bits are zero in all."""
    ceiling = key_format.ceiling
    reductions: list[lanes.Reduction] = ["max"]
    if ceiling is not None or key_format.grain == 0:  # BF16 values are often held as FP32.
        reductions.append("or" if ceiling is None else "add")

    def step(octets: list[Octet], carry: list[Value]) -> list[Value]:
        flat = [key for octet in octets for key in octet]
        if ceiling is None:
            return [lanes.largest([carry[0], *flat]), *(functools.reduce(operator.or_, flat, x) for x in carry[1:])]
        top = lanes.largest([carry[0], *(lanes.pick(key < ceiling, key, ABSENT) for key in flat)])
        return [top, sum((lanes.pick(key < ceiling, 0, 1) for key in flat), carry[1])]

    def each_block() -> list[Value]:
        top, other = memory.load(_BOUNDS, 2, rank=team.lane & (team.config.cluster - 1))
        return [top, lanes.pick(team.lane < team.config.cluster, other, 0)]

    def this_block() -> list[Value]:
        top, other = memory.load(_BOUNDS, 2)
        return [top, other if team.spread is False else lanes.pick(team.lane == 0, other, 0)]

    for i, mine in enumerate(keys.fold(step, [lanes.i32(ABSENT), lanes.i32(0)][: len(reductions)])):
        memory.update(reductions[i], _BOUNDS + i, mine)  # The assembler reduces over the warp first.
    team.sync()
    top, other = found = team.either(each_block, this_block)
    if team.spread is not False:  # Outside the branch: see `lanes.warp_reduce`.
        top, other = (lanes.warp_reduce(reductions[i], x) if i < len(reductions) else x for i, x in enumerate(found))
    if "or" in reductions:
        return top, 0, lanes.count_bits(~other & (other - 1))
    return top, 0 if ceiling is None else other, key_format.grain


def _count(team: Team, keys: Keys, histogram: Shared, high: Value, bins: Value, shift: Value) -> None:
    """Counts keys from `high` down in the last `bins` bins, each `2 ** shift` wide, and totals every 32 bins."""
    used, width = histogram + (_BINS - bins), bins << shift
    low = high - width + 1

    def count(octet: Octet) -> None:
        for key in octet:  # A predicate would cost a branch each; adding to one spare bin costs nothing.
            used.update("add", lanes.least_unsigned(lanes.shift_right(high - key, shift), bins), 1)

    def step(octets: list[Octet], _: None) -> None:
        for octet in octets:
            nearest = functools.reduce(lanes.least_unsigned, [key - low for key in octet])
            pl.when(lanes.below(nearest, width))(functools.partial(count, octet))

    keys.fold(step, None)
    lanes.sync_block()
    starts = range(0, _BINS, team.config.threads)
    counts = [histogram.load(start + team.block.thread)[0] for start in starts]
    for start, count in zip(starts, counts, strict=True):
        histogram.store(_TOTALS + start // 32 + team.warp, lanes.warp_reduce("add", count), where=team.lane == 0)


def _locate(team: Team, histogram: Shared, need: Value) -> list[Value]:
    """One warp finds the bin that holds the `need`-th key (1024 if none does).

    Returns it, the keys above and in it, and the same two counts for the earlier blocks.
    """
    lane = team.lane
    coarse, coarse_before = team.total(histogram, _TOTALS + lane)
    passed = lanes.warp_scan(coarse) < need
    group = lanes.warp_count(passed)
    fine, fine_before = team.total(histogram, (group & 31) * 32 + lane)
    above = lanes.warp_reduce("add", lanes.pick(passed, coarse, 0))
    fine, fine_before = (lanes.pick(group < 32, x, 0) for x in (fine, fine_before))
    fine_passed = (above + lanes.warp_scan(fine) < need) & (group < 32)
    index = lanes.warp_count(fine_passed)
    above += lanes.warp_reduce("add", lanes.pick(fine_passed, fine, 0))
    before = [0, 0]
    if team.spread is not False:
        mine = lanes.pick(passed, coarse_before, 0) + lanes.pick(fine_passed, fine_before, 0)
        before = [lanes.warp_reduce("add", mine), lanes.shuffle(fine_before, index)]
    return [group * 32 + index, above, lanes.shuffle(fine, index), *before]


def find(team: Team, keys: Keys, memory: Shared, key_format: KeyFormat, k: Value, floor: Value, all_win: Value) -> Cut:
    """The cut of the best `k` keys that are at least `floor`. `all_win` says that there are at most `k` positions."""
    top, forced, grain = _bounds(team, keys, memory, key_format)
    if key_format.ceiling is not None:  # If all of them win, they may as well be just above the rest.
        top = lanes.pick(forced <= k, lanes.greatest(top + 1, floor), -LOWEST)
        keys.cap(top)

    def narrow(state: tuple[Cut, Value, Value, Value]) -> tuple[Cut, Value, Value, Value]:
        cut, widest, parity = state[:3]
        span = lanes.least_unsigned(cut.high - cut.low, widest)
        shift = lanes.greatest(lanes.highest_bit(span) + (1 - _BIN_BITS), 0)
        histogram = memory + parity * _HISTOGRAM
        bins = lanes.shift_right(span, shift) + 1  # The last may reach below `low`, but never as far as ABSENT.
        _count(team, keys, histogram, cut.high, bins, shift)
        team.sync()  # The totals are complete, and every block has left the other histogram.

        @pl.when(team.warp == 0)
        def _() -> None:
            verdict = _locate(team, histogram, cut.need)
            memory.store(_VERDICT, *verdict[:4], where=team.lane == 0)
            memory.store(_VERDICT + 4, verdict[4], where=team.lane == 0)

        _clear(team.block.thread, team.config.threads, memory + (1 - parity) * _HISTOGRAM)
        lanes.sync_block()
        index, above, ties, above_before = memory.load(_VERDICT, 4)
        (ties_before,) = memory.load(_VERDICT + 4)
        found, need = index < _BINS, cut.need - above
        high = cut.high - ((index - _BINS + bins) << shift)
        low = lanes.pick(found, high - ((1 << shift) - 1), cut.low)
        done = lanes.pick(found, (shift <= grain) | (ties == need), high < low)
        return Cut(low, high, need, ties, cut.above_before + above_before, ties_before), lanes.i32(-1), 1 - parity, done

    zero = lanes.i32(0)
    start = Cut(lanes.i32(floor), lanes.greatest(top, floor), lanes.i32(k), zero, zero, zero)
    state = start, lanes.i32(2**key_format.window - 1), zero, all_win
    return Cut(*lax.while_loop(lambda state: ~state[3], narrow, state)[0])
