"""An indexer layer whose rows are shared among ranks: each selects for a run of them, and all gather the results."""

import dataclasses
from typing import Any

import jax

from pallas_kernels.indexer.layer import Layer
from pallas_kernels.op import Frontend, Op, checked
from pallas_kernels.ranks import Ranks


def select[Call: Layer](frontend: Frontend, op: Op[Call], call: Call, ranks: Ranks | None, out: object = None) -> Any:
    if ranks is None:
        return frontend.run(op, call, out)
    rows = checked(frontend, op, call, out).q.shape[0]  # Every rank raises alike, before any collective.
    mine = frontend.run(op, dataclasses.replace(call, rank=ranks.rank, world=ranks.world))

    def gather(wanted: object, part: jax.Array) -> jax.Array | None:
        return None if wanted is None else ranks.all_gather(part).reshape(-1, part.shape[1])[:rows] if rows else part

    whole = jax.tree.map(gather, mine if out is None else out, mine, is_leaf=lambda x: x is None)
    return frontend.deliver(out, whole)
