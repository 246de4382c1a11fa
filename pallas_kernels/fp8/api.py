"""The FP8 cache's public JAX functions. Docstrings are the contracts, for `bridge` and `reference` too."""

import jax

from pallas_kernels import dispatch
from pallas_kernels.fp8 import op
from pallas_kernels.op import Implementation
from pallas_kernels.records import Fp8Cache, Keys, LayerNorm, LeadingRope, RmsNorm, Rope


def store_fp8_keys(
    cache: Fp8Cache[jax.Array] | Keys[jax.Array],
    keys: jax.Array,
    slots: jax.Array,
    *,
    rope: LeadingRope[jax.Array] | Rope[jax.Array] | None = None,
    norm: LayerNorm[jax.Array] | RmsNorm[jax.Array] | None = None,
    hadamard: bool = False,
    round_scale: bool = True,
    fused: bool = False,
    skip_slot: int | None = None,
    distinct: bool = False,
    layer: int | jax.Array | None = None,
    implementation: Implementation = None,
) -> Fp8Cache[jax.Array] | Keys[jax.Array]:
    """Quantises `keys` `[n, 128]` into `slots` `[n]` and returns the cache, updated in place if it was donated.

    A key goes through `norm`, `rope` and the Hadamard transform, each if asked for. Its scale is then
    `max(largest magnitude, 1e-4) / 448`, and its values are `e4m3(x * (1 / scale))`. Slots outside the cache, and
    `skip_slot`, are skipped. Of several keys for one slot, the last is stored.

    Args:
        hadamard: Multiply by the Sylvester matrix of order 128, over its square root. Queries must get the same.
        round_scale: Round the scale up to a power of two.
        fused: Round to bfloat16 only once, before quantising, and not after each step.
        distinct: Promises that no slot is written twice, which saves the search for repeats.
    """
    call = op.StoreFp8Keys(cache, keys, slots, rope, norm, skip_slot, distinct, layer, hadamard, round_scale, fused)
    return dispatch.run_without_gradient(op.STORE_FP8_KEYS, call, implementation)


def prepare_fp8_queries(
    q: jax.Array,
    weights: jax.Array,
    *,
    weight_scale: float,
    rope: LeadingRope[jax.Array] | Rope[jax.Array] | None = None,
    hadamard: bool = False,
    round_scale: bool = True,
    fused: bool = False,
    implementation: Implementation = None,
) -> tuple[jax.Array, jax.Array]:
    """The float8_e4m3fn `q` and float32 `weights` that scoring takes, from the raw projections.

    Each head of `q`, floats `[rows, heads, 128]`, is treated as `store_fp8_keys` treats a key, except that `fused`
    never rounds to bfloat16. `weights`, floats `[rows, heads]`, is multiplied by `weight_scale`, and then by the head's
    scale.
    """
    call = op.PrepareQueries(q, weights, rope, weight_scale, hadamard, round_scale, fused)
    return dispatch.run_without_gradient(op.PREPARE_FP8_QUERIES, call, implementation)
