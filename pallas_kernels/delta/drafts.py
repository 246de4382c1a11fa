"""Which tokens a request has, and which of them follows which. All of it is read on the device, and none is trusted."""

import dataclasses

from jax import lax

from pallas_kernels.gpu import lanes
from pallas_kernels.gpu.memory import Global
from pallas_kernels.gpu.ptx import Value


@dataclasses.dataclass(frozen=True)
class Drafts:
    """Where a request's tokens lie in the inputs and the output."""

    request: Value
    count: Value
    start: Value | None = None
    """Its first row, if the arrays have one axis for all requests' tokens."""
    unowned: tuple[tuple[Value, Value], ...] = ()
    """Ranges of rows that belong to no request, and that this one is to clear."""

    @classmethod
    def packed(cls, row_starts: Global, request: Value, rows: Value, most: int) -> "Drafts":
        start = lanes.clamp(row_starts.integer(request), 0, rows)
        stop = lanes.clamp(row_starts.integer(request + 1), start, rows)
        count, is_last = lanes.least(stop - start, most), request == row_starts.shape[0] - 2
        unowned = (0, lanes.pick(request == 0, start, 0)), (start + count, lanes.pick(is_last, rows, stop))
        return cls(request, count, start, unowned)

    def of(self, x: Global) -> Global:
        """The request's part, by token."""
        return x[self.request] if self.start is None else x.run(self.start, self.count)


type Nodes = list[Value]
"""A set of nodes: a bit for each, in as many words as the tree needs."""


def node_bit(node: Value, word: int) -> Value:
    return lanes.pick(node >> 5 == word, 1 << (node & 31), 0)


def has(nodes: Nodes, node: Value) -> Value:
    return sum(word & node_bit(node, i) for i, word in enumerate(nodes)) != 0


@dataclasses.dataclass(frozen=True)
class Tree:
    """Each warp holds it in its registers, so all its lanes must call the methods together."""

    parents: list[Value]
    """Lane `i` has those of nodes `i` and `32 + i`."""

    @classmethod
    def read(cls, parents: Global | None, lane: Value, count: int) -> "Tree":
        """By default a chain. A parent that does not precede its child counts as the root."""

        def parent(node: Value) -> Value:
            given = node - 1 if parents is None else parents.integer(node, where=node < count)
            return lanes.pick(lanes.below(given, node), given, 0)

        return cls([parent(first + lane) for first in range(0, count, 32)])

    def parent(self, node: Value) -> Value:
        """The root's is -1, whose own is -2: the tokens before it."""
        first, *second = (lanes.shuffle(x, node) for x in self.parents)
        return lanes.pick(node > 0, lanes.pick(node < 32, first, second[0]) if second else first, node - 1)

    def path(self, node: Value) -> Nodes:
        """The node and its ancestors. All lanes must ask for the same."""

        def climb(state: tuple[Value, Nodes]) -> tuple[Value, Nodes]:
            node, found = state
            return self.parent(node), [word | node_bit(node, i) for i, word in enumerate(found)]

        start: tuple[Value, Nodes] = lanes.i32(node), [lanes.ZERO] * len(self.parents)
        return lax.while_loop(lambda state: state[0] >= 0, climb, start)[1]


@dataclasses.dataclass(frozen=True)
class Path:
    """From the root to a node, with the steps numbered from 0. A warp holds it like a `Tree`."""

    nodes: Nodes
    reached: list[Value]
    """For each of a lane's nodes, how many steps go no further than it."""

    @classmethod
    def to(cls, tree: Tree, node: Value, lane: Value) -> "Path":
        nodes, reached, before = tree.path(node), [], lanes.ZERO
        for word in nodes:
            reached.append(before + lanes.count_bits(word << 31 - lane))
            before += lanes.count_bits(word)
        return cls(nodes, reached)

    def node_at(self, step: Value) -> Value:
        return sum(lanes.warp_count(x <= step) for x in self.reached)

    def step_of(self, node: Value) -> Value:
        """Of a node on the path."""
        return sum(lanes.pick(node >> 5 == i, lanes.shuffle(x, node), 0) for i, x in enumerate(self.reached)) - 1
