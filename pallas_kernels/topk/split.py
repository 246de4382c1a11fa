"""`top_k` of rows whose columns are shared among ranks, as a split vocabulary is.

Each rank picks its own best `k`, and all gather those. Among equal candidates the earlier one has the lower index, in
either order, so a second `top_k` among them settles ties as one over whole rows would. Its table holds their indices.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

from pallas_kernels import checks
from pallas_kernels.op import Frontend, checked
from pallas_kernels.ranks import Ranks
from pallas_kernels.records import TokenTable
from pallas_kernels.topk.launch import MAX_WIDTH
from pallas_kernels.topk.op import TOP_K, TopK


def _check(call: TopK[Any], world: int) -> None:
    for name in ("starts", "offsets", "table"):
        if getattr(call, name) is not None:
            raise ValueError(f"{name} must be None when ranks share the columns")
    if (width := call.scores.shape[-1]) * world > MAX_WIDTH:
        raise ValueError(f"scores must cover at most {MAX_WIDTH} positions over all {world} ranks, got {width} each")
    checks.integer(f"k, over {world} ranks,", call.k, 1, checks.MAX_WIDTH // world)


def top_k(
    frontend: Frontend, run: Callable[[TopK[Any]], Any], call: TopK[Any], ranks: Ranks[Any], out: object = None
) -> Any:
    """`run` is the framework's `top_k`. Arrays are used only in ways that JAX and torch spell alike."""
    _check(checked(frontend, TOP_K, call, out), ranks.world)  # Every rank raises alike, before any collective.
    *leading, width = call.scores.shape
    rows, each, first = math.prod(leading), min(call.k, width), ranks.rank * width

    def side_by_side(mine: Any) -> Any:
        return ranks.all_gather(mine.reshape(rows, each)).swapaxes(0, 1).reshape(rows, ranks.world * each)

    lengths = None if call.lengths is None else call.lengths.clip(0, ranks.world * width).reshape(rows)
    own = None if lengths is None else lengths - first
    values, indices = run(dataclasses.replace(call, k=each, lengths=own, return_values=True, order="index"))
    values, indices = side_by_side(values), side_by_side(indices + first)
    if lengths is not None:  # Only the rank in which a row ends, and those after it, have padding.
        lengths = lengths // width * each + (lengths % width).clip(0, each)
    values, best = run(TopK(values, call.k, lengths, None, True, None, TokenTable(indices), call.order))
    values, indices = values.reshape(*leading, call.k), best.slots.reshape(*leading, call.k)
    return frontend.deliver(out, (values, indices) if call.return_values else indices)
