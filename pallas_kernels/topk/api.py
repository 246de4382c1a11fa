"""The public JAX function of top-k. Docstrings are the contracts, for `bridge` and `reference` too."""

import functools
from collections.abc import Hashable
from typing import Literal, TypedDict, Unpack, overload

import jax

from pallas_kernels import dispatch, ranks
from pallas_kernels.op import Implementation
from pallas_kernels.records import Selection, Table
from pallas_kernels.topk import split, transforms
from pallas_kernels.topk.op import Order, Result, TopK


class SharedOptions[A](TypedDict, total=False):
    """The keywords on which the type of the result does not depend."""

    starts: A | None
    offsets: A | None
    order: Order
    implementation: Implementation


class Options(SharedOptions[jax.Array], total=False):
    axis_name: Hashable | None


# fmt: off
@overload
def top_k(
    scores: jax.Array, k: int, lengths: jax.Array | None = None, *,
    return_values: Literal[False] = False, table: None = None, **options: Unpack[Options],
) -> jax.Array: ...
@overload
def top_k(
    scores: jax.Array, k: int, lengths: jax.Array | None = None, *,
    return_values: Literal[True], table: None = None, **options: Unpack[Options],
) -> tuple[jax.Array, jax.Array]: ...
@overload
def top_k(
    scores: jax.Array, k: int, lengths: jax.Array | None = None, *,
    return_values: Literal[False] = False, table: Table[jax.Array], **options: Unpack[Options],
) -> Selection[jax.Array]: ...
@overload
def top_k(
    scores: jax.Array, k: int, lengths: jax.Array | None = None, *,
    return_values: Literal[True], table: Table[jax.Array], **options: Unpack[Options],
) -> tuple[jax.Array, Selection[jax.Array]]: ...
@overload
def top_k(
    scores: jax.Array, k: int, lengths: jax.Array | None = None, *,
    return_values: bool = False, table: Table[jax.Array] | None = None, **options: Unpack[Options],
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
    order: Order = "index",
    implementation: Implementation = None,
    axis_name: Hashable | None = None,
) -> Result[jax.Array]:
    """The indices of the best `k` scores of each row. For `lax.top_k`'s contract, see `drop_in`.

    Args:
        scores: float32, bfloat16, float16, int32 or int16 `[..., width]`. Every leading axis counts as rows.
        k: From 1 to 4096.
        lengths: `[...]`; how many of a row's scores compete, cut to what it holds. Negative means 0.
        starts: `[...]`; the column at which each row's scores begin, cut to `[0, width]`. Indices count from it.
        return_values: Also return the chosen scores, padded with -inf (integers with -1). They are differentiable.
        offsets: `[...]`; added to each of the row's indices. A sum that does not fit an int32 becomes -1.
        table: Also map the indices (before `offsets`) to slots. Lengths are cut to the table's capacity, and a
            negative entry gives slot -1.
        order: "index" for ascending indices, or "score" for the best first, and the lower index among equals.
        axis_name: An axis of the surrounding `shard_map` whose devices hold equal, consecutive parts of each row.
            Indices and `lengths` then count in whole rows, and every device gets the whole result. It excludes
            `starts`, `offsets` and `table`.

    Returns:
        int32 `[..., k]`, then -1 where a row has fewer; with `table`, a `Selection`. With `return_values`,
        `(values, that)`.
    """
    call = TopK(scores, k, lengths, starts, return_values, offsets, table, order)
    run = functools.partial(transforms.top_k, implementation=implementation)
    sharing = ranks.along(axis_name, "invarying")
    return split.top_k(dispatch.Frontend(implementation), run, call, sharing) if sharing else run(call)
