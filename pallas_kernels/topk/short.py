"""The kernel for a few picks from short rows, as in routing tokens to experts. A warp takes each row.

Each lane loads one segment of the row, and keeps its best ordinal. A round finds the best of those and so the segment
that holds the next pick. The lanes then look at one ordinal of that segment each, strike the pick out, and find the
segment's new best:

    segments    3 1 | 9 2 | 4 4 | 8 9        bests 3 9 4 9: the second segment is the first with a 9
    struck      3 1 | . 2 | 4 4 | 8 9        bests 3 2 4 9

The highest lane has the first segment, and looks at a segment's first ordinal, since a vote's highest bit is the one
that an instruction finds.

Shared memory, in words, for each warp:
    segments    32 x (segment + 4)    the padding avoids bank conflicts, and holds ABSENT for the lanes that are over
    picks       32

Many rows are bound by memory and by the twenty or so instructions of a round. Few are bound by the rounds' latency.
"""

from typing import NamedTuple

from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.gpu import lanes
from pallas_kernels.gpu.buffer import bucket
from pallas_kernels.gpu.devices import Device
from pallas_kernels.gpu.kernel import Cta
from pallas_kernels.gpu.launcher import Resources
from pallas_kernels.gpu.memory import Global, Shared
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.topk.ordinals import ABSENT, Row
from pallas_kernels.topk.rows import Results, Rows

WARPS = 4
_LONGEST, _MOST_K = 1024, 32
_FEW_PICKS = 8
_PADDING = 4
_LAST_LANE = 31


def suits(device: Device, rows: int, longest: int, k: int, needs_order: bool) -> bool:
    """Beyond a few rounds a histogram has less latency, unless a second kernel would have to follow it."""
    is_quicker = needs_order or k <= _FEW_PICKS or rows > _MOST_K * device.multiprocessors
    return longest <= _LONGEST and k <= _MOST_K and is_quicker


def segment_for(longest: int) -> int:
    return max(bucket(longest) // 32, 8)


def resources(segment: int) -> Resources:
    return Resources(32 * WARPS, shared={"segments": WARPS * 32 * (segment + _PADDING), "picks": WARPS * 32})


def top_k_of_short_rows(
    cta: Cta,
    *,
    rows: Rows[Global],
    offsets: Global | None,
    results: Results[Global],
    k: Value,
    by_score: bool,
    segment: int,
) -> None:
    warp, lane = lanes.warp_index(cta.thread), cta.thread & 31
    index, picks = cta.index * WARPS + warp, cta.shared.picks + warp * 32
    lanes.await_previous_kernel()
    scores = rows.row(index)
    destination, total = results.destination(rows, index, scores, offsets), scores.count_up_to(k)
    found = _list_best(scores, total, lane, segment, cta.shared.segments + warp * (32 * (segment + _PADDING)), picks)
    if rows.ranking:
        pl.when(found < total)(lambda: _list_missing(scores, total, found, lane, picks))
    lanes.sync_warp()  # The list is complete.
    (mine,) = picks.load(lane)

    def count_if_earlier(i: Value, count: Value) -> Value:
        return count + lanes.pick(picks.load(i)[0] < mine, 1, 0)

    column = lane if by_score else lanes.repeat(0, total, 1, count_if_earlier, lanes.ZERO)
    destination.write_picks([column], [mine - scores.skew], [lane < total])
    destination.pad(total, lane, 32)


class _Round(NamedTuple):
    found: Value
    mine: Value
    """The best that is left in this lane's segment."""
    best: Value
    """In the row."""


def _list_best(scores: Row, total: Value, lane: Value, segment: int, segments: Shared, picks: Shared) -> Value:
    """Lists up to `total` positions, counted from the row's base, best first. Returns how many."""
    octets, stride = segment // 8, segment + _PADDING
    loaded = scores.load([(_LAST_LANE - lane) * octets + i for i in range(octets)], [True] * octets)
    ordinals = [x for octet in loaded for x in octet]
    for i in range(0, segment, 4):
        segments.store(lane * stride + i, *ordinals[i : i + 4])
    segments.store(lane * stride + segment, ABSENT)
    lanes.sync_warp()  # From here on each word is used by one lane only, or never changes.
    place = lanes.least_unsigned(segment - 1 - lane, segment)
    looked_at, in_last_segment = segments + place, _LAST_LANE * segment + place

    def take_best(state: _Round) -> _Round:
        owner = lanes.highest_bit(lanes.warp_ballot(state.mine == state.best))
        (x,) = looked_at.load(owner * stride)
        is_pick = lanes.shift_right(lanes.warp_ballot(x == state.best), lane) == 1
        looked_at.store(owner * stride, ABSENT, where=is_pick)
        picks.store(state.found, in_last_segment - owner * segment, where=is_pick)
        mine = lanes.pick(lane == owner, lanes.warp_reduce("max", lanes.pick(is_pick, ABSENT, x)), state.mine)
        return _Round(state.found + 1, mine, lanes.warp_reduce("max", mine))

    first = _Round(lanes.ZERO, mine := lanes.largest(ordinals), lanes.warp_reduce("max", mine))
    return lax.while_loop(lambda state: (state.found < total) & (state.best > ABSENT), take_best, first).found


def _list_missing(scores: Row, total: Value, found: Value, lane: Value, picks: Shared) -> None:
    """Adds the first positions with a `Ranking`'s lowest score. Enough of them lie among the first `total`."""
    is_missing = (lane < total) & (scores.ordinal(lane, lane < total) == ABSENT)
    place = found + lanes.count_bits(lanes.warp_ballot(is_missing) & ((1 << lane) - 1))
    picks.store(place, lane + scores.skew, where=is_missing & (place < total))
