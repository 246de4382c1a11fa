"""The public JAX function of top-k. Docstrings are the contracts, for `bridge` and `reference` too."""

from typing import Literal, TypedDict, Unpack, overload

import jax

from pallas_kernels.op import Implementation
from pallas_kernels.records import Selection, Table
from pallas_kernels.topk import transforms
from pallas_kernels.topk.op import Result, TopK


class Options[A](TypedDict, total=False):
    """The keywords on which the type of the result does not depend."""

    starts: A | None
    offsets: A | None
    implementation: Implementation


# fmt: off
@overload
def top_k(
    scores: jax.Array, k: int, lengths: jax.Array | None = None, *,
    return_values: Literal[False] = False, table: None = None, **options: Unpack[Options[jax.Array]],
) -> jax.Array: ...
@overload
def top_k(
    scores: jax.Array, k: int, lengths: jax.Array | None = None, *,
    return_values: Literal[True], table: None = None, **options: Unpack[Options[jax.Array]],
) -> tuple[jax.Array, jax.Array]: ...
@overload
def top_k(
    scores: jax.Array, k: int, lengths: jax.Array | None = None, *,
    return_values: Literal[False] = False, table: Table[jax.Array], **options: Unpack[Options[jax.Array]],
) -> Selection[jax.Array]: ...
@overload
def top_k(
    scores: jax.Array, k: int, lengths: jax.Array | None = None, *,
    return_values: Literal[True], table: Table[jax.Array], **options: Unpack[Options[jax.Array]],
) -> tuple[jax.Array, Selection[jax.Array]]: ...
@overload
def top_k(
    scores: jax.Array, k: int, lengths: jax.Array | None = None, *,
    return_values: bool = False, table: Table[jax.Array] | None = None, **options: Unpack[Options[jax.Array]],
) -> Result[jax.Array]: ...
# fmt: on
def top_k(
    scores: jax.Array,
    k: int,
    lengths: jax.Array | None = None,
    *,
    starts: jax.Array | None = None,
    return_values: bool = False,
    offsets: jax.Array | None = None,
    table: Table[jax.Array] | None = None,
    implementation: Implementation = None,
) -> Result[jax.Array]:
    """The indices of the best `k` scores of each row.

    Args:
        scores: float32, bfloat16 or float16 `[rows, width]`, with `width` at most 2^21.
        k: From 1 to 4096.
        lengths: `[rows]`; how many of a row's scores compete, cut to what it holds. Negative means 0.
        starts: `[rows]`; the column at which each row's scores begin, cut to `[0, width]`. Indices count from it.
        return_values: Also return the chosen scores, padded with -inf. They are differentiable.
        offsets: `[rows]`; added to each of the row's indices. A sum that does not fit an int32 becomes -1.
        table: Also map the indices (before `offsets`) to slots. Lengths are cut to the table's capacity, and a
            negative entry gives slot -1.

    Returns:
        int32 `[rows, k]`, ascending, then -1; with `table`, a `Selection`. With `return_values`, `(values, that)`.
    """
    return transforms.top_k(TopK(scores, k, lengths, starts, return_values, offsets, table), implementation)
