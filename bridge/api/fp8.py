"""The torch functions of the FP8 cache. Each takes its full docstring from `pallas_kernels.fp8.api`."""

from torch import Tensor

from pallas_kernels.bridge import dispatch
from pallas_kernels.bridge.functions import mirrors
from pallas_kernels.fp8 import api, op
from pallas_kernels.op import Implementation
from pallas_kernels.records import Fp8Cache, Keys, LayerNorm, LeadingRope, RmsNorm, Rope


@mirrors(api.store_fp8_keys, op.STORE_FP8_KEYS, results=0)
def store_fp8_keys(
    cache: Fp8Cache[Tensor] | Keys[Tensor],
    keys: Tensor,
    slots: Tensor,
    *,
    rope: LeadingRope[Tensor] | Rope[Tensor] | None = None,
    norm: LayerNorm[Tensor] | RmsNorm[Tensor] | None = None,
    hadamard: bool = False,
    round_scale: bool = True,
    fused: bool = False,
    skip_slot: int | None = None,
    distinct: bool = False,
    layer: int | Tensor | None = None,
    implementation: Implementation = None,
    copy: bool = False,
) -> Fp8Cache[Tensor] | Keys[Tensor]:
    """Quantises `keys` `[n, 128]` into `slots` `[n]` of the cache, in place, and returns the cache."""
    call = op.StoreFp8Keys(cache, keys, slots, rope, norm, skip_slot, distinct, layer, hadamard, round_scale, fused)
    return dispatch.run(op.STORE_FP8_KEYS, call, None, implementation, copy)


@mirrors(api.prepare_fp8_queries, op.PREPARE_FP8_QUERIES, results=2)
def prepare_fp8_queries(
    q: Tensor,
    weights: Tensor,
    *,
    weight_scale: float,
    rope: LeadingRope[Tensor] | Rope[Tensor] | None = None,
    hadamard: bool = False,
    round_scale: bool = True,
    fused: bool = False,
    implementation: Implementation = None,
    out: tuple[Tensor, Tensor] | None = None,
    copy: bool = False,
) -> tuple[Tensor, Tensor]:
    """The float8_e4m3fn `q` and float32 `weights` that scoring takes, from the raw projections."""
    call = op.PrepareQueries(q, weights, rope, weight_scale, hadamard, round_scale, fused)
    return dispatch.run(op.PREPARE_FP8_QUERIES, call, out, implementation, copy)
