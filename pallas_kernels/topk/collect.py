"""Lists a block's winners in ascending order, given the cut."""

from collections.abc import Callable
from typing import NamedTuple

from jax import lax

from pallas_kernels.gpu import lanes, scan
from pallas_kernels.gpu.memory import Shared
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.topk.cut import Cut
from pallas_kernels.topk.keys import Octet
from pallas_kernels.topk.team import Keys, Team

WORDS = 2 * 32


class Winners(NamedTuple):
    count: Value
    """In this block."""
    before: Value
    """In the team's earlier blocks."""
    total: Value


def _mask(team: Team, octets: list[Octet], bar: Value) -> Value:
    """A bit for each key above `bar`, exchanged within the warp so that each lane has consecutive positions."""
    n, mask = len(octets), 0
    for i, octet in enumerate(octets):
        mask = lanes.mask_above(octet, bar, 8 * i, mask)
    if n == 1:
        return mask
    parts = [lanes.shuffle(mask, team.lane * n + i) for i in range(n)]
    selector = lanes.divide(team.lane * n, 32) * 0x11 + 0x40
    pairs = [lanes.permute_bytes(parts[i], parts[i + 1], selector) for i in range(0, n, 2)]
    return pairs[0] & 0xFFFF if n == 2 else lanes.permute_bytes(pairs[0], pairs[1], 0x5410)


def _lowest_bits(mask: Value, count: Value) -> Value:
    """The lowest `count` set bits of `mask`."""

    def search() -> Value:
        width = 0
        for step in (16, 8, 4, 2, 1):
            width += lanes.pick(lanes.count_bits(mask << (32 - step - width)) <= count, step, 0)
        return mask & ((1 << width) - 1)

    partly = (count > 0) & (count < lanes.count_bits(mask))
    return lax.cond(partly, search, lambda: lanes.pick(count > 0, mask, 0))


def collect(team: Team, keys: Keys, memory: Shared, cut: Cut, k: Value, winners: Shared) -> Winners:
    """Writes each winner's index within the block's keys to `winners`, and ends with a block barrier."""
    room = lanes.greatest(cut.need - cut.ties_before, 0)

    def chunk(start: Value, load: Callable[[], list[Octet]], seen: tuple[Value, Value]) -> tuple[Value, Value]:
        def masks() -> tuple[Value, Value]:
            octets = load()
            return _mask(team, octets, cut.high), _mask(team, octets, cut.low - 1)

        above, reached = lax.cond(start + keys.warp_start < keys.count, masks, lambda: (lanes.i32(0),) * 2)
        tied = reached & ~above
        mine = lanes.count_bits(above) + (lanes.count_bits(tied) << 16)
        sums = memory + (lanes.divide(start, keys.chunk) & 1) * 32  # Alternating saves a second barrier.
        before, total = scan.block_scan(team.block.thread, team.config.threads, sums, mine)
        ties_before = seen[1] + lanes.shift_right(before, 16)
        taken = above | _lowest_bits(tied, room - ties_before)
        end = seen[0] + (before & 0xFFFF) + lanes.least(ties_before, room) + lanes.count_bits(taken)
        first = (start + team.block.thread * team.config.octets) * 8
        scan.for_each_bit(taken, end, lambda bit, place: winners.store(place, first + bit))
        return seen[0] + (total & 0xFFFF), seen[1] + lanes.shift_right(total, 16)

    seen = chunk(0, lambda: keys.resident, (0, 0))
    if not keys.fits:
        seen = lanes.repeat(keys.chunk, keys.count, keys.chunk, lambda i, s: chunk(i, lambda: keys.load(i), s), seen)
    lanes.sync_block()
    count = seen[0] + lanes.least(seen[1], room)
    total = lanes.pick(team.spread, k - cut.need + lanes.least(cut.need, cut.ties), count)
    return Winners(count, cut.above_before + lanes.least(cut.need, cut.ties_before), total)
