"""The torch functions of the FP4 cache. Each takes its full docstring from `pallas_kernels.fp4.api`."""

from typing import Literal

from torch import Tensor

from pallas_kernels.bridge import dispatch
from pallas_kernels.bridge.functions import mirrors
from pallas_kernels.fp4 import api, op
from pallas_kernels.op import Implementation
from pallas_kernels.records import RmsNorm, Rope, Table
from pallas_kernels.scoring.op import Scores


@mirrors(api.quantize_fp4, op.QUANTIZE_FP4, results=2)
def quantize_fp4(
    x: Tensor, *, ties: Literal["even", "zero"] = "even", implementation: Implementation = None, copy: bool = False
) -> tuple[Tensor, Tensor]:
    """Packs `[..., 128]` floats as uint8 E2M1 codes `[..., 64]` and E8M0 scales `[..., 4]`."""
    return dispatch.run(op.QUANTIZE_FP4, op.Quantize(x, ties), None, implementation, copy)


@mirrors(api.dequantize_fp4, op.DEQUANTIZE_FP4)
def dequantize_fp4(
    payload: Tensor, scales: Tensor, *, implementation: Implementation = None, copy: bool = False
) -> Tensor:
    """The bfloat16 `[..., 128]` that the results of `quantize_fp4` stand for."""
    return dispatch.run(op.DEQUANTIZE_FP4, op.Dequantize(payload, scales), None, implementation, copy)


@mirrors(api.store_fp4_keys, op.STORE_FP4_KEYS, results=0)
def store_fp4_keys(
    cache: Tensor,
    keys: Tensor,
    slots: Tensor,
    *,
    ties: Literal["even", "zero"] = "even",
    rope: Rope[Tensor] | None = None,
    norm: RmsNorm[Tensor] | None = None,
    skip_slot: int | None = None,
    distinct: bool = False,
    layer: int | Tensor | None = None,
    implementation: Implementation = None,
    copy: bool = False,
) -> Tensor:
    """Quantises `keys` `[n, 128]` into `slots` `[n]` of the cache, in place, and returns the cache."""
    call = op.StoreFp4Keys(cache, keys, slots, rope, norm, skip_slot, distinct, layer, ties)
    return dispatch.run(op.STORE_FP4_KEYS, call, None, implementation, copy)


@mirrors(api.prepare_fp4_queries, op.PREPARE_FP4_QUERIES, results=2)
def prepare_fp4_queries(
    q: Tensor,
    weights: Tensor,
    *,
    rope: Rope[Tensor],
    weight_scale: float,
    implementation: Implementation = None,
    out: tuple[Tensor, Tensor] | None = None,
    copy: bool = False,
) -> tuple[Tensor, Tensor]:
    """The `q` and `weights` that scoring takes, both bfloat16, from the raw projections."""
    return dispatch.run(
        op.PREPARE_FP4_QUERIES, op.PrepareQueries(q, weights, rope, weight_scale), out, implementation, copy
    )


@mirrors(api.fp4_scores, op.FP4_SCORES, later=("q_scales",))
def fp4_scores(
    q: Tensor,
    weights: Tensor,
    cache: Tensor,
    table: Table[Tensor],
    lengths: Tensor | None = None,
    *,
    candidates: Tensor | None = None,
    fill: bool = True,
    positions: Tensor | None = None,
    layer: int | Tensor | None = None,
    rows_per_request: int = 1,
    row_starts: Tensor | None = None,
    q_scales: Tensor | None = None,
    implementation: Implementation = None,
    out: Tensor | None = None,
    copy: bool = False,
) -> Tensor:
    """Scores each row's visible keys: `bf16(sum over heads of bf16(relu(bf16(q . key)) * weight))`, as float32."""
    call = Scores(
        q, weights, cache, table, lengths, positions, layer, rows_per_request, row_starts, q_scales, candidates, fill
    )
    return dispatch.run(op.FP4_SCORES, call, out, implementation, copy)
