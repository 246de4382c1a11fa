"""The torch functions of top-k. Each takes its full docstring from `pallas_kernels.topk.api`."""

from typing import Literal, Unpack, overload

from torch import Tensor

from pallas_kernels.bridge import dispatch
from pallas_kernels.bridge.functions import mirrors
from pallas_kernels.op import Implementation
from pallas_kernels.records import Selection, Table
from pallas_kernels.topk import api, op
from pallas_kernels.topk.op import Result


class Options(api.Options[Tensor], total=False):
    out: Result[Tensor | None] | None
    copy: bool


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
@mirrors(api.top_k, op.TOP_K, results=3)
def top_k(
    scores: Tensor,
    k: int,
    lengths: Tensor | None = None,
    *,
    starts: Tensor | None = None,
    return_values: bool = False,
    offsets: Tensor | None = None,
    table: Table[Tensor] | None = None,
    implementation: Implementation = None,
    out: Result[Tensor | None] | None = None,
    copy: bool = False,
) -> Result[Tensor]:
    """The indices of the best `k` scores of each row."""
    call = op.TopK(scores, k, lengths, starts, return_values, offsets, table)
    return dispatch.run(op.TOP_K, call, out, implementation, copy)
