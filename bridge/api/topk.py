"""The torch functions of top-k. Each takes its full docstring from `pallas_kernels.topk.api`."""

from typing import Literal, Unpack, overload

from torch import Tensor

from pallas_kernels.bridge import dispatch, ranks
from pallas_kernels.bridge.functions import mirrors
from pallas_kernels.op import Implementation
from pallas_kernels.records import Selection, Table
from pallas_kernels.topk import api, op, split
from pallas_kernels.topk.op import Order, Result


class Options(api.SharedOptions[Tensor], total=False):
    out: Result[Tensor | None] | None
    copy: bool
    group: ranks.Group | None
    rank: int | None
    world: int | None


# fmt: off
@overload
def top_k(
    scores: Tensor, k: int, lengths: Tensor | None = None, *,
    return_values: Literal[False] = False, table: None = None, **options: Unpack[Options],
) -> Tensor: ...
@overload
def top_k(
    scores: Tensor, k: int, lengths: Tensor | None = None, *,
    return_values: Literal[True], table: None = None, **options: Unpack[Options],
) -> tuple[Tensor, Tensor]: ...
@overload
def top_k(
    scores: Tensor, k: int, lengths: Tensor | None = None, *,
    return_values: Literal[False] = False, table: Table[Tensor], **options: Unpack[Options],
) -> Selection[Tensor]: ...
@overload
def top_k(
    scores: Tensor, k: int, lengths: Tensor | None = None, *,
    return_values: Literal[True], table: Table[Tensor], **options: Unpack[Options],
) -> tuple[Tensor, Selection[Tensor]]: ...
@overload
def top_k(
    scores: Tensor, k: int, lengths: Tensor | None = None, *,
    return_values: bool = False, table: Table[Tensor] | None = None, **options: Unpack[Options],
) -> Result[Tensor]: ...
# fmt: on
@mirrors(api.top_k, op.TOP_K, results=3, later=("order",))
def top_k(
    scores: Tensor,
    k: int,
    lengths: Tensor | None = None,
    *,
    starts: Tensor | None = None,
    return_values: bool = False,
    offsets: Tensor | None = None,
    table: Table[Tensor] | None = None,
    order: Order = "index",
    implementation: Implementation = None,
    out: Result[Tensor | None] | None = None,
    copy: bool = False,
    group: ranks.Group | None = None,
    rank: int | None = None,
    world: int | None = None,
) -> Result[Tensor]:
    """The indices of the best `k` scores of each row."""
    call = op.TopK(scores, k, lengths, starts, return_values, offsets, table, order)
    if (sharing := ranks.of(group, rank, world)) is None:
        return dispatch.run(op.TOP_K, call, out, implementation, copy)
    frontend = dispatch.Frontend(implementation, copy)
    return split.top_k(frontend, lambda part: frontend.run(op.TOP_K, part), call, sharing, out)
