"""The kernel that puts a row's picks in order of score. They arrive in order of index, which settles ties.

A CTA takes each row, and each thread keeps its picks to the end: what changes is their places. Within each run of 32,
a pick's place is the number that beat it. Then runs are merged in pairs, each pick finding by a binary search how many
of the other run's beat it:

    runs       9  7  4  1 | 8  7  2  0        the left 7 is beaten by one on the right, so moves from place 1 to 2
    merged     9  8  7  7   4  2  1  0        the right 7 is beaten by two on the left, since it loses the tie

Shared memory, in words:
    keys    k x 2    the ordinals at their present places; merges use the two in turn, which saves a second barrier

Small `k` is bound by the latency of reading the picks and then their scores. Large `k` is bound by the searches.
"""

import functools
from typing import NamedTuple

from jax import lax

from pallas_kernels.gpu import lanes
from pallas_kernels.gpu.buffer import bucket
from pallas_kernels.gpu.kernel import Cta
from pallas_kernels.gpu.launcher import Resources
from pallas_kernels.gpu.memory import Global, Shared
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.groups import last_at_most
from pallas_kernels.topk.ordinals import ABSENT
from pallas_kernels.topk.rows import Results, Rows

_LEAST_THREADS, _MOST_THREADS = 128, 1024


def room_for(k: int) -> int:
    return bucket(max(k, _LEAST_THREADS))


def resources(room: int) -> Resources:
    return Resources(min(room, _MOST_THREADS), shared={"keys": 2 * room})


def order_picks(
    cta: Cta,
    *,
    rows: Rows[Global],
    picks: Global,
    offsets: Global | None,
    results: Results[Global],
    by_score: bool,
    room: int,
) -> None:
    """Unless `by_score` the order stays that of the indices, and only a `Ranking`'s missing picks are added."""
    index, threads, k = cta.index, resources(room).threads, picks.shape[1]
    lanes.await_previous_kernel()
    starts = [first + cta.thread for first in range(0, room, threads)]
    mine = [picks.integer(index, i, where=i < k) for i in starts]
    scores = rows.row(index)
    destination, total = results.destination(rows, index, scores, offsets), scores.count_up_to(k)
    exist: list[Value] = [i < total for i in starts]
    if rows.ranking:
        mine = [
            lax.cond(exists & (x < 0), functools.partial(_missing, picks[index], i), lambda x=x: x)
            for x, i, exists in zip(mine, starts, exist, strict=True)
        ]
    if by_score:
        keys = list(map(scores.ordinal, mine, exist))
    else:
        keys = [lanes.pick(exists, -x, ABSENT) for x, exists in zip(mine, exist, strict=True)]
    destination.write_picks(_places(cta, room, keys, starts, total), mine, exist)
    destination.pad(total, cta.thread, threads)


def _missing(picks: Global, place: Value) -> Value:
    """The position for a place past the last pick, when those that were not picked follow in order."""
    found = last_at_most(0, place, lambda count: lanes.pick(picks.integer(count - 1) < 0, 1, 0))
    nth = place - found
    return nth + last_at_most(nth, found, lambda count: picks.integer(count - 1) - (count - 1))


class _Merge(NamedTuple):
    run: Value
    parity: Value
    places: list[Value]


def _places(cta: Cta, room: int, keys: list[Value], starts: list[Value], total: Value) -> list[Value]:
    """Where a stable descending sort moves keys that begin at `starts`. Those that are ABSENT are last already."""

    def publish(parity: Value, places: list[Value]) -> Shared:
        for place, key in zip(places, keys, strict=True):
            cta.shared.keys.store(parity * room + place, key)
        return cta.shared.keys + parity * room

    def unless_absent(places: list[Value]) -> list[Value]:
        return [lanes.pick(key == ABSENT, start, x) for key, start, x in zip(keys, starts, places, strict=True)]

    def merge(state: _Merge) -> _Merge:
        run, memory = state.run, publish(state.parity, state.places)
        lanes.sync_cta()  # Every run is in order.
        others = [(start ^ run) & -run for start in starts]
        bars = [key - lanes.pick(start & run == 0, 0, 1) for key, start in zip(keys, starts, strict=True)]
        ends = _first_at_most(memory, others, run, bars)
        moves = [end - other - (start & run) for end, other, start in zip(ends, others, starts, strict=True)]
        places = [place + move for place, move in zip(state.places, moves, strict=True)]
        return _Merge(2 * run, 1 - state.parity, unless_absent(places))

    unsorted = publish(0, starts)
    lanes.sync_warp()
    places = [_place_among_32(unsorted, start, key) for start, key in zip(starts, keys, strict=True)]
    first = _Merge(lanes.i32(32), lanes.i32(1), unless_absent(places))
    return lax.while_loop(lambda state: state.run < total, merge, first).places


def _place_among_32(keys: Shared, start: Value, key: Value) -> Value:
    first, earlier = start & -32, (1 << (start & 31)) - 1
    others = [x for i in range(0, 32, 4) for x in keys.load(first + i, 4)]
    above, at_least = (lanes.mask_above(others, bar, 0, 0) for bar in (key, key - 1))
    return first + lanes.count_bits(above | at_least & earlier)


def _first_at_most(keys: Shared, firsts: list[Value], run: Value, bars: list[Value]) -> list[Value]:
    """In descending runs, the first place whose key is at most the bar, or else the run's end."""

    def advance(step: Value, places: list[Value]) -> list[Value]:
        probes = [keys.load(place + (step - 1))[0] for place in places]
        return [x + lanes.pick(probe > bar, step, 0) for x, probe, bar in zip(places, probes, bars, strict=True)]

    _, places = lax.while_loop(lambda x: x[0] > 0, lambda x: (x[0] >> 1, advance(*x)), (run >> 1, firsts))
    return advance(1, places)
