"""The threads that select from one row, and the ordinals that each of them holds."""

import dataclasses
from collections.abc import Callable, Sequence

from jax import lax

from pallas_kernels.gpu import lanes
from pallas_kernels.gpu.kernel import Cta
from pallas_kernels.gpu.memory import Shared
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.topk.config import Config
from pallas_kernels.topk.ordinals import Octet

type Loader = Callable[[Sequence[Value], Sequence[Value]], list[Octet]]
"""`load(octet indices, which of them exist)`."""


@dataclasses.dataclass(frozen=True)
class Team:
    """One CTA, or, if `spread`, every member of its cluster, each with a consecutive part of the row."""

    cta: Cta
    config: Config
    spread: Value
    warp: Value

    @property
    def lane(self) -> Value:
        return self.cta.thread & 31

    def either[T](self, spread: Callable[[], T], alone: Callable[[], T]) -> T:
        return alone() if self.spread is False else lax.cond(self.spread, spread, alone)

    def sync(self) -> None:
        self.either(lanes.sync_cluster, lanes.sync_cta)

    def part(self, octets: Value) -> tuple[Value, Value]:
        """This CTA's first octet (or other item), and how many it has."""
        if self.spread is False:
            return 0, octets
        each = lanes.pick(self.spread, lanes.divide_up(octets, self.config.cluster), octets)
        first = self.cta.member * each
        return first, lanes.clamp(octets - first, 0, each)

    def deal(self, lists: Shared, before: Value, total: Value, most: int, step: Value, into: Shared) -> Value:
        """Joins the members' lists, adding `member * step` to each word, and gives each member an equal part.

        `before` words precede this CTA's list, of at most `most` in all. `into` needs one word more than a part.
        Returns the length of this CTA's.
        """
        cluster, (first, count) = self.config.cluster, self.part(total)
        into.store(longest := -(-most // cluster), before, where=self.cta.thread == 0)
        lanes.sync_cluster()  # Every list, and where it starts, can be read.
        (starts,) = into.load(longest, member=self.lane & (cluster - 1))
        for base in range(0, longest, self.config.threads):
            i = base + self.cta.thread
            owner: Value = 0
            for bit in reversed(range(cluster.bit_length() - 1)):  # A binary search among the lanes' starts.
                owner += lanes.pick(lanes.shuffle(starts, owner + (1 << bit)) <= first + i, 1 << bit, 0)
            (word,) = lists.load(lanes.pick(i < count, first + i - lanes.shuffle(starts, owner), 0), member=owner)
            into.store(i, owner * step + word, where=i < count)
        lanes.sync_cta()  # This CTA's part is complete.
        return count

    def total(self, counts: Shared, index: Value) -> tuple[Value, Value]:
        """`counts[index]` summed over the team's CTAs, and over those before this one."""

        def spread() -> tuple[Value, Value]:
            each = [counts.load(index, member=member)[0] for member in range(self.config.cluster)]
            return sum(each), sum(lanes.pick(member < self.cta.member, x, 0) for member, x in enumerate(each[:-1]))

        return self.either(spread, lambda: (counts.load(index)[0], lanes.i32(0)))


class Part:
    """A CTA's `count` octets, in chunks of which the first stays in registers.

    Within a chunk each warp has a consecutive run, dealt to its lanes in turn so that loads coalesce. With two octets
    a thread:

        octet     0  1  ..  31 | 32  33  ..  63 | 64  65  ..
        thread    0  1  ..  31 |  0   1  ..  31 | 32  33  ..

    `most` is a static bound on `count`.
    """

    def __init__(self, team: Team, load: Loader, count: Value, most: int) -> None:
        self.team, self.count, self._load = team, count, load
        self.chunk = team.config.resident // 8
        self.fits = most <= self.chunk
        self.warp_start = team.warp * (32 * team.config.octets)
        unused = [[lanes.i32(0)] * 8] * team.config.octets
        self.resident: list[Octet] = lax.cond(self.warp_start < count, lambda: self.load(0), lambda: unused)

    def load(self, start: Value) -> list[Octet]:
        octets = [start + self.warp_start + self.team.lane + 32 * i for i in range(self.team.config.octets)]
        return self._load(octets, [octet < self.count for octet in octets])

    def cap(self, limit: Value) -> None:
        """From now on no ordinal exceeds `limit`."""

        def capped(octets: list[Octet]) -> list[Octet]:
            return [[lanes.least(x, limit) for x in octet] for octet in octets]

        load = self._load
        self.resident, self._load = capped(self.resident), lambda octets, wanted: capped(load(octets, wanted))

    def fold[T](self, step: Callable[[list[Octet], T], T], carry: T) -> T:
        """Passes each of this thread's chunks through `step`. Warps skip the chunks in which they have nothing."""
        carry = lax.cond(self.warp_start < self.count, lambda: step(self.resident, carry), lambda: carry)
        if self.fits:
            return carry
        stop = self.count - self.warp_start
        return lanes.repeat(self.chunk, stop, self.chunk, lambda start, c: step(self.load(start), c), carry)
