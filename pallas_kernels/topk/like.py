"""The op behind both drop-ins: a sorted top-k by the rule of `lax.top_k` or of `torch.topk`."""

import math
from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels import axes, checks
from pallas_kernels.gpu.buffer import Buffer
from pallas_kernels.gpu.launcher import Launcher
from pallas_kernels.op import Empty, Op, arguments
from pallas_kernels.topk import launch
from pallas_kernels.topk.op import DTYPES, check_scores
from pallas_kernels.topk.ordinals import Ranking
from pallas_kernels.topk.rows import Results

type Library = Literal["jax", "torch"]
_INDICES = {"jax": "int32", "torch": "int64"}

# Where the originals were measured to be as fast, on an H100.
_SELECTIVE = 8
_MOST_K_UNLESS_SELECTIVE = {"jax": 16, "torch": 1024}
"""If over an eighth of a row is wanted, there is little to select and the better sort wins."""
_NARROWEST_FOR_JAX = 8
_SCANNED_BY_XLA = {"float32": 1025, "bfloat16": 2**16}
"""From these widths XLA finds the best one or two in a single pass, and we need a second kernel."""
_FEW_ROWS, _WIDE = 64, 2**17
"""But it gives a row to one CTA, so that a few wide ones leave the GPU idle."""


@arguments
class TopKLike[A]:
    scores: A
    k: int
    library: Library
    largest: bool = True


def would_lose(library: Library, dtype_name: str, size: int, width: int, k: int) -> bool:
    if k > _MOST_K_UNLESS_SELECTIVE[library] and width < _SELECTIVE * k:
        return True
    if library == "torch":
        return False
    is_scanned = k <= 2 and width >= _SCANNED_BY_XLA.get(dtype_name, math.inf)
    return width < _NARROWEST_FOR_JAX or (is_scanned and (width < _WIDE or size > _FEW_ROWS * width))


def applies(library: Library, dtype_name: str, size: int, width: int, k: int) -> bool:
    """Whether the kernels take a call on `size` scores. All others, the faulty ones too, are the original's."""
    is_possible = dtype_name in DTYPES and 1 <= k <= checks.MAX_K and k <= width <= launch.MAX_WIDTH
    return is_possible and not would_lose(library, dtype_name, size, width, k)


def _check(call: TopKLike[Buffer], out: tuple[Buffer, Buffer] | None) -> None:
    check_scores(call.scores)
    checks.integer("k", call.k, 1, min(checks.MAX_K, call.scores.shape[-1]))


def _results(empty: Empty, call: TopKLike[Buffer]) -> tuple[Buffer, Buffer]:
    shape = *call.scores.shape[:-1], call.k
    return empty(shape, call.scores.dtype), empty(shape, _INDICES[call.library])


def _launch(launcher: Launcher, call: TopKLike[Buffer], out: tuple[Buffer, Buffer]) -> None:
    ranking = Ranking(nan_is_largest=call.library == "torch", reverse=not call.largest)
    launch.launch(launcher, launch.Request(call.scores, call.k, True, ranking), Results(out[1], values=out[0]))


def _reference(scores: jax.Array, k: int, library: Library, largest: bool) -> tuple[jax.Array, jax.Array]:
    if library == "jax" and largest:
        values, indices = lax.top_k(scores, k)
        return values, indices
    keys, is_float = scores, jnp.issubdtype(scores.dtype, jnp.floating)
    if is_float and library == "torch":
        keys = jnp.where(jnp.isnan(scores), jnp.nan, scores)
    indices = lax.top_k(keys if largest else -keys if is_float else ~keys, k)[1]
    return jnp.take_along_axis(scores, indices, -1), indices.astype(_INDICES[library])


TOP_K_LIKE: Op[TopKLike] = Op.of(
    "drop_in", TopKLike, _check, _results, _launch, _reference,
    row_axes=lambda call: axes.RowAxes(axes.leading("scores"), count=call.scores.ndim - 1),
)  # fmt: skip
