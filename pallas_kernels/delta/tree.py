"""The kernel of verify for trees, and for chains too long for `step`, whose shared memory and arithmetic it has.

A thread keeps the state after the root, and runs each leaf's path from there. So a node has the bits of its path taken
as a chain, and no state is ever read back, whatever its type. Here nodes 1 and 3 are run twice, and recorded once:

    0 - 1 - 3 - 5        leaf 6: 1 3 6
     \\      \\            leaf 5: 1 3 5
      2 - 4   6          leaf 4: 2 4

With snapshots it is bound by its stores. With a ring it is bound by instruction issue, or if chunked by staging.
"""

import functools

from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.delta import chunk, drafts, output, windows
from pallas_kernels.delta.config import DIM, Config
from pallas_kernels.delta.drafts import Drafts, Nodes, Tree
from pallas_kernels.delta.place import Operands, Place, Pooled
from pallas_kernels.delta.recurrence import Rows
from pallas_kernels.delta.tokens import Run
from pallas_kernels.delta.windows import TAPS
from pallas_kernels.gpu import lanes
from pallas_kernels.gpu.kernel import Cta
from pallas_kernels.gpu.memory import Global
from pallas_kernels.gpu.ptx import Value

_RUN = 4
"""Nodes that a warpgroup stages at a time."""


def delta_tree(cta: Cta, *, operands: Operands, parents: Global | None, config: Config) -> None:
    place, inputs, norm = Place(cta, operands, config), operands.inputs, operands.norm

    @pl.when(place.request < operands.requests.count)
    def _() -> None:
        if config.prefetch:
            place.prefetch()
        lanes.await_previous_kernel()
        rows_of_pools, mine = place.read(), inputs.drafts(place.request)
        tree = Tree.read(parents and parents[place.request], place.worker.lane, inputs.tokens)
        if norm:
            output.fetch_norm(cta, config, inputs.tokens, norm, mine, place.head)
        pooled = place.find(*rows_of_pools)
        place.share.prefetch(pooled.matrix, pooled.live)
        _stage(place, pooled, mine, tree)
        if config.chunked:
            staged = place.worker.staged
            chunk.write_outputs(cta, staged, inputs.tokens, mine.count, tree.parent, pooled.matrix, pooled.live)
        else:
            fetched = place.share.fetch(place.share.within(pooled.matrix), pooled.live)
            lanes.sync_cta()  # The tokens are staged.
            pl.when(pooled.live & (mine.count > 0))(
                lambda: _run_paths(place, pooled, tree, mine.count, place.share.widen(fetched))
            )
        place.sync()  # The outputs are complete.
        output.write(cta, config, mine, norm, place.part, operands.out, place.head, pooled.live)


def _stage(place: Place, pooled: Pooled, mine: Drafts, tree: Tree) -> None:
    worker, parameters = place.worker, place.worker.fetch_parameters()
    fetched = pooled.history.fetch(worker.channel, pooled.live & worker.convolves)

    def lineage(node: Value) -> list[Value]:
        nodes = [node]
        for _ in range(TAPS):
            nodes.insert(0, tree.parent(nodes[0]))
        return nodes

    @lanes.for_each((worker.warp >> 2) * _RUN, mine.count, place.config.threads // 128 * _RUN)
    def _(first: Value) -> None:
        by_lane = lineage(first + worker.lane)[:TAPS]
        ancestors = [[lanes.shuffle(x, i) for x in by_lane] for i in range(_RUN)]
        raw = [worker.fetch_tokens(mine, [*nodes, first + i], other=0) for i, nodes in enumerate(ancestors)]
        scalars = worker.fetch_scalars(mine, first, _RUN)
        history = pooled.history.unpack(fetched, worker.inputs.qkv.dtype)
        inputs = [
            [*(windows.or_history(node, x, history) for node, x in zip(nodes, words, strict=False)), words[-1]]
            for nodes, words in zip(ancestors, raw, strict=True)
        ]
        run = Run(worker, place.recorder(mine), first, inputs)
        run.write_windows(functools.partial(place.window, pooled), pooled.row.exists)
        run.stage(parameters, scalars, pooled.ring, pooled.ring_row)


def _run_paths(place: Place, pooled: Pooled, tree: Tree, count: Value, committed: Rows) -> None:
    """Going down from the last node, one that no path has passed yet is a leaf."""
    share, staged = place.share, place.worker.staged

    def record(node: Value, rows: Rows) -> None:
        place.keep(pooled, node, rows)
        share.write_outputs(share.query(rows, staged[node]), place.worker.cta.shared.outputs + node * DIM, True)

    def run_word(rows: Rows, first: int, nodes: Value, done: Value) -> Rows:
        def take(state: tuple[Value, Rows]) -> tuple[Value, Rows]:
            left, rows = state
            lowest = left & -left
            rows = share.advance(rows, staged, node := first + lanes.highest_bit(lowest))
            pl.when(done & lowest == 0)(lambda: record(node, rows))
            return left - lowest, rows

        return lax.while_loop(lambda state: state[0] != 0, take, (nodes, rows))[1]

    def run_path(leaf: Value, done: Nodes) -> Nodes:
        path, rows = tree.path(leaf), after_root
        for i, nodes in enumerate(path):
            rows = run_word(rows, 32 * i, nodes & ~drafts.node_bit(0, i), done[i])
        return [a | b for a, b in zip(done, path, strict=True)]

    def visit(i: Value, done: Nodes) -> Nodes:
        return lax.cond(drafts.has(done, count - i), lambda: done, lambda: run_path(count - i, done))

    record(0, after_root := share.advance(committed, staged, 0))
    lanes.repeat(1, count, 1, visit, [lanes.ZERO] * len(tree.parents))
