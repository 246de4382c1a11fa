"""Sums a chunk's log decays, and splits the decay between two tokens into a factor for each.

With `G` the sum so far, to base 2, token j has decayed by `2 ** (G_i - G_j)` at token i. A decay by channel must go
into the operands of a product, and `2 ** -G_j` alone would overflow. So each block of 16 tokens has a centre `m`:

    2 ** (G_i - G_j)  =  2 ** (G_i - m_i)  x  2 ** (m_j - G_j)  x  h x h,    h = 2 ** ((m_i - m_j) / 2)

A centre is an even integer, so `h` is a power of two, which rounds nothing. The first two factors fit because no token
is let decay by more than 2^-13. What a stronger gate would have wiped out thus survives at a 32nd of BF16's rounding.
"""

import itertools
from typing import NamedTuple

from pallas_kernels.delta.config import DIM
from pallas_kernels.delta.prefill import chunks
from pallas_kernels.delta.prefill.chunks import CHUNK
from pallas_kernels.delta.prefill.sources import RUN, Reader
from pallas_kernels.delta.prefill.team import WARPS, Team
from pallas_kernels.delta.windows import CHANNELS
from pallas_kernels.gpu import floats, lanes
from pallas_kernels.gpu.floats import Floats
from pallas_kernels.gpu.memory import Global
from pallas_kernels.gpu.ptx import Value

BLOCK = 2 * RUN
BLOCKS = CHUNK // BLOCK
SHARED_WORDS = {"totals": WARPS * DIM, "bridges": BLOCKS * BLOCKS * DIM // 2}

_STRONGEST_BY_CHANNEL = -13.0
_STRONGEST_BY_HEAD = -48.0
"""It only keeps the sums small enough to subtract."""
_TO_EVEN = 1.5 * 2**24
"""Float32's step is 2 here."""


def bridge_index(later: Value, earlier: Value) -> Value:
    """Where shared memory has the `h` of two blocks, as BF16 pairs."""
    return (later * BLOCKS + earlier) * (DIM // 2)


class ByChannel(NamedTuple):
    """For a lane's channels."""

    since_centre: list[Floats]
    """For each of its tokens."""
    start_to_centre: Floats
    centre_to_end: Floats


def _bounded(log_decay: Floats, exists: Value, strongest: float) -> Floats:
    return floats.pick(exists, floats.maximum(log_decay, strongest), Floats.full(len(log_decay), 0))


def by_channel(team: Team, reader: Reader, head: Value, logits: list[list[Value]], gates: Global) -> ByChannel:
    """Also stores the chunk's decay in `gates`, and every `h`, which a barrier of the team must follow."""
    source, warp, lane = reader.source.gates, team.warp, reader.lane
    steps = source.log2_decays([floats.widen(x, source.logits.dtype) for x in logits], head, lane)
    sums = list(itertools.accumulate(_bounded(x, reader.exists(i), _STRONGEST_BY_CHANNEL) for i, x in enumerate(steps)))
    team.shared.totals.store(CHANNELS * team.thread, *sums[-1].words)
    team.sync()  # Every warp's total is there.

    totals = [Floats(team.shared.totals.load(i * DIM + CHANNELS * lane, CHANNELS)) for i in range(WARPS)]
    ends, before = list(itertools.accumulate(totals)), Floats.full(CHANNELS, 0)
    centres = [x + _TO_EVEN - _TO_EVEN for x in ends[::2]]
    centre = centres[0]
    for i in range(1, WARPS):
        before = floats.pick(warp == i, ends[i - 1], before)
    for i in range(1, BLOCKS):
        centre = floats.pick(warp >> 1 == i, centres[i], centre)
    for i, other in enumerate(centres):
        bridge = floats.exp2((centre - other) * 0.5).pack()
        team.shared.bridges.store(bridge_index(warp >> 1, i) + 2 * lane, *bridge, where=warp & 1 == i & 1)
    gates.at(CHANNELS * lane).store(4 * CHANNELS, floats.exp2(ends[-1]).words, where=warp == 0)
    offset = before - centre
    return ByChannel([floats.exp2(x + offset) for x in sums], floats.exp2(centre), floats.exp2(ends[-1] - centre))


def store_scalars(reader: Reader, head: Value, gates: Global) -> None:
    """A chunk's first warp stores what a head has for each of the chunk's tokens. A lane has two."""
    source, lane = reader.source.gates, reader.lane
    tokens = 2 * lane, 2 * lane + 1
    exist, beta = list(map(reader.exists, tokens)), Floats.join(reader.beta(head, token) for token in tokens)

    def store(place: int, values: Floats) -> None:
        gates.at(place + 2 * lane).store(8, values.words)

    store(chunks.BETA, beta)
    if not source.per_channel:
        steps = source.log2_decays([reader.scalar(source.logits, head, token) for token in tokens], head, lane)
        even, odd = (_bounded(x, where, _STRONGEST_BY_HEAD) for x, where in zip(steps, exist, strict=True))
        total = even + odd
        for distance in (1 << i for i in range(5)):
            lower = Floats([lanes.pick(lane >= distance, lanes.shuffle(total.words[0], lane - distance), 0)])
            total += lower
        sums = Floats.join([total - odd, total])
        store(chunks.SINCE_START, floats.exp2(sums))
        store(chunks.TO_END, floats.exp2(Floats([lanes.shuffle(total.words[0], 31)]) - sums) * beta)
        store(chunks.LOG_DECAY, sums)
