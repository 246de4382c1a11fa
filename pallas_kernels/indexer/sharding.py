"""An indexer layer whose rows are shared among ranks: each selects for a run of them, and all gather the results."""

from typing import Any

import jax

from pallas_kernels.op import Frontend, Op
from pallas_kernels.ranks import Ranks


def select(frontend: Frontend, op: Op, ranks: Ranks | None, /, **arguments: Any) -> Any:
    if ranks is None:
        return frontend.call(op, **arguments)
    op.check(**frontend.describe(op, arguments))  # Every rank raises alike, before any collective.
    rows, out = arguments["q"].shape[0], arguments.pop("out")
    mine = frontend.call(op, rank=ranks.rank, world=ranks.world, out=None, **arguments)

    def gather(wanted: Any, part: Any) -> Any:
        return None if wanted is None else ranks.all_gather(part).reshape(-1, part.shape[1])[:rows] if rows else part

    whole = jax.tree.map(gather, mine if out is None else out, mine, is_leaf=lambda x: x is None)
    return frontend.deliver(out, whole)
