"""What both scorers of blocks do with a product: scaling, hiding, and the scores that are forced."""

import math

from pallas_kernels.blocks import reduction
from pallas_kernels.blocks.queries import Queries
from pallas_kernels.blocks.shard import Shard
from pallas_kernels.blocks.stream import KeyStream
from pallas_kernels.gpu import floats, lanes
from pallas_kernels.gpu.floats import Floats
from pallas_kernels.gpu.memory import Global
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.gpu.pytree import pytree, static

INITIAL, LOCAL, UNSEEN = map(floats.bits_of, (1e30, 1e29, -math.inf))


@pytree
class Rule:
    """How products become scores."""

    score: str = static()
    factor: Value
    """The bits of a positive float32."""
    init_blocks: Value
    local_blocks: Value
    skip_up_to: Value

    def reads(self, shard: Shard[Value], length: Value) -> Value:
        return shard.blocks(length) > self.skip_up_to

    def scaled(self, products: Floats) -> Floats:
        """Keeps their order, and raises NaN and -inf to the lowest float."""
        return floats.maximum(products * Floats([self.factor]), reduction.LOWEST)

    def override(self, score: Value, block: Value, blocks: Value) -> Value:
        forced = lanes.pick(blocks <= self.skip_up_to, 0, score)
        forced = lanes.pick(block < self.init_blocks, INITIAL, forced)
        forced = lanes.pick(block >= blocks - self.local_blocks, LOCAL, forced)
        return lanes.pick(score == UNSEEN, UNSEEN, forced)


def hide(products: list[Floats], keys: KeyStream, chunk: Value, visible: Value, lengths: list[Value]) -> list[Floats]:
    """Gives -inf to the keys that a query may not see. Without `lengths`, all see what the group does."""
    first = keys.position(chunk) + (keys.lane >> 2)
    room, visible = [n - first for n in lengths], visible >> (keys.lane >> 2)
    hidden = []
    for octet, x in enumerate(products):
        exists = visible & (1 << 8 * octet) != 0
        seen = [exists & (n > 8 * octet) for n in room] or [exists] * len(x)
        hidden.append(Floats([lanes.pick(where, word, UNSEEN) for where, word in zip(seen, x.words, strict=True)]))
    return hidden


def fill_unseen(lane: Value, warp: Value, warps: int, queries: Queries, shard: Shard[Value], scores: Global) -> None:
    @lanes.for_each(warp, shard.rows * queries.heads, warps)
    def _(index: Value) -> None:
        row, head = queries.split(index)
        out = queries.of_head(scores, head)[row]

        @lanes.for_each(shard.columns(shard.length(row)) + lane, out.shape[0], 32)
        def _(column: Value) -> None:
            out.at(column).store(4, [UNSEEN])
