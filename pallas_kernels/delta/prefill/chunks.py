"""How packed sequences are cut into chunks, and what the kernels hand on for each chunk.

A request's chunks start with its first token, so its bits do not depend on the batch. They are numbered from
`first row // 64 + request`, which needs no sum over the requests, and leaves at most one number unused for each:

    rows       |0 . . . 64 . . 100|100 . 130|130 . . 194 . 200|
    chunks     |   0   |    1     |    2    |    4    |   5    |
"""

from typing import NamedTuple

from jax import lax

from pallas_kernels import scalars
from pallas_kernels.gpu import lanes
from pallas_kernels.gpu.memory import Global
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.gpu.pytree import pytree

CHUNK = 64

QUERIES, KEYS, KEYS_TO_END = (i * CHUNK for i in range(3))
"""Where `Chunks.vectors` has each. With a decay for each channel, the first two have decayed since the chunk's start,
and the third are the keys times beta, as they will have decayed by its end. Otherwise there are only the first two."""
OF_KEYS, OF_QUERIES = 0, CHUNK
"""Where `Chunks.products`, and the mixers that `solve` makes of them, have their two matrices."""
SINCE_START, TO_END, BETA, LOG_DECAY = (i * CHUNK for i in range(4))
"""Where `Chunks.gates` has each, by token. The decay to the end is times beta. The logarithm is to base 2, and summed
since the chunk's start. With a decay for each channel there is only beta, after the whole chunk's decay by channel."""
DECAY_WORDS, GATE_WORDS = BETA, LOG_DECAY + CHUNK


@pytree
class Chunks[A]:
    """The scratch. Each array but `used` has an entry for every chunk and head, with zeros past a request's end."""

    vectors: A
    """`[128 or 192, 128]`. With one decay a head, a group has one entry here and in `products`."""
    values: A
    """`[64, 128]`."""
    products: A
    """float16 `[128, 64]`; those of the keys, and of the queries, with the keys. Above the diagonals they are junk."""
    gates: A
    used: A


def vector_rows(per_channel: bool) -> int:
    """Of an entry of `Chunks.vectors`."""
    return KEYS_TO_END + CHUNK * per_channel


def count(rows: int, requests: int) -> int:
    return rows // CHUNK + requests


class Target(NamedTuple):
    """A slot that is to get a request's state after some of its tokens."""

    slot: Value
    length: Value
    exists: Value


class Sequence(NamedTuple):
    start: Value
    first_chunk: Value
    own: Target
    """Its length is the request's."""
    tracked: Target | None
    has_state: Value
    layer: Value | None


@pytree
class Sequences:
    """Nothing that they read on the device is trusted."""

    row_starts: Global | Value
    """Or else the number of each request's rows."""
    rows: Value
    requests: Value
    slots: Global | None = None
    """By default each request has the slot of its number."""
    held: Value = 0
    """Slots in the pool."""
    skip_slot: Value = -1
    layer: scalars.Scalar | None = None
    layers: Value = 1
    has_state: Global | None = None
    track_slots: Global | None = None
    track_lengths: Global | None = None

    def start(self, request: Value, where: Value = True) -> Value:
        if not isinstance(self.row_starts, Global):
            return request * self.row_starts
        return lanes.clamp(self.row_starts.integer(request, where=where), 0, self.rows)

    def read(self, request: Value) -> Sequence:
        start, layer = self.start(request), None if self.layer is None else scalars.read(self.layer)
        length, held = lanes.greatest(self.start(request + 1) - start, 0), self.held
        if layer is not None:
            held = lanes.pick(lanes.below(layer, self.layers), held, 0)

        def target(slots: Global, length: Value, where: Value) -> Target:
            slot = slots.integer(request)
            return Target(slot, length, where & lanes.below(slot, held) & (slot != self.skip_slot))

        own, tracked = target(self.slots, length, length > 0) if self.slots else Target(request, length, True), None
        if self.track_slots and self.track_lengths:
            part = self.track_lengths.integer(request)
            tracked = target(
                self.track_slots, part, own.exists & lanes.below(part - 1, length) & (part & CHUNK - 1 == 0)
            )
        has_state = self.has_state is None or self.has_state.integer(request) != 0
        return Sequence(start, lanes.divide(start, CHUNK) + request, own, tracked, own.exists & has_state, layer)

    def find(self, chunk: Value, lane: Value) -> Value:
        """The last request whose chunks start no later. A warp tries 32 at a time."""

        def narrow(span: tuple[Value, Value]) -> tuple[Value, Value]:
            first, stop = span
            step = lanes.divide_up(stop - first, 32)
            mine = first + lane * step
            is_passed = (mine < stop) & (lanes.divide(self.start(mine, mine < stop), CHUNK) + mine <= chunk)
            first += lanes.greatest(lanes.warp_count(is_passed) - 1, 0) * step
            return first, lanes.least(first + step, stop)

        whole: tuple[Value, Value] = lanes.ZERO, lanes.i32(self.requests)
        return lax.while_loop(lambda span: span[1] - span[0] > 1, narrow, whole)[0]
