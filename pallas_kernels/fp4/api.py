"""The FP4 cache's public JAX functions. Docstrings are the contracts, for `bridge` and `reference` too."""

from typing import Literal

import jax

from pallas_kernels import dispatch
from pallas_kernels.fp4 import op
from pallas_kernels.op import Implementation
from pallas_kernels.records import RmsNorm, Rope, Table
from pallas_kernels.scoring.op import Scores


def quantize_fp4(
    x: jax.Array, *, ties: Literal["even", "zero"] = "even", implementation: Implementation = None
) -> tuple[jax.Array, jax.Array]:
    """Packs `[..., 128]` floats as uint8 E2M1 codes `[..., 64]` and E8M0 scales `[..., 4]`.

    Each 32 elements share the least power-of-two scale, at least 2^-13, under which none exceeds 6. The even element
    of a pair is in the low nibble. A value halfway between two codes goes to the even one, or toward zero.
    """
    return dispatch.run_without_gradient(op.QUANTIZE_FP4, op.Quantize(x, ties), implementation)


def dequantize_fp4(payload: jax.Array, scales: jax.Array, *, implementation: Implementation = None) -> jax.Array:
    """The bfloat16 `[..., 128]` that the results of `quantize_fp4` stand for."""
    return dispatch.run(op.DEQUANTIZE_FP4, op.Dequantize(payload, scales), implementation)


def store_fp4_keys(
    cache: jax.Array,
    keys: jax.Array,
    slots: jax.Array,
    *,
    ties: Literal["even", "zero"] = "even",
    rope: Rope[jax.Array] | None = None,
    norm: RmsNorm[jax.Array] | None = None,
    skip_slot: int | None = None,
    distinct: bool = False,
    layer: int | jax.Array | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """Quantises `keys` `[n, 128]` into `slots` `[n]` and returns the cache, updated in place if it was donated.

    Slots outside the cache, and `skip_slot`, are skipped. Of several keys for one slot, the last is stored.

    Args:
        norm: Applied first.
        rope: Applied next, and followed by the model's rounding onto the FP4 grid, as in `prepare_fp4_queries`.
        distinct: Promises that no slot is written twice, which saves the search for repeats.
    """
    call = op.StoreFp4Keys(cache, keys, slots, rope, norm, skip_slot, distinct, layer, ties)
    return dispatch.run_without_gradient(op.STORE_FP4_KEYS, call, implementation)


def prepare_fp4_queries(
    q: jax.Array,
    weights: jax.Array,
    *,
    rope: Rope[jax.Array],
    weight_scale: float,
    implementation: Implementation = None,
) -> tuple[jax.Array, jax.Array]:
    """The `q` and `weights` that scoring takes, both bfloat16, from the raw projections.

    `q`, floats `[rows, heads, 128]`, is turned by `rope` and rounded to what `quantize_fp4` could hold if its scales
    went down to 2^-126, with ties to even. `weights`, floats `[rows, heads]`, is multiplied in float32.
    """
    return dispatch.run_without_gradient(
        op.PREPARE_FP4_QUERIES, op.PrepareQueries(q, weights, rope, weight_scale), implementation
    )


def fp4_scores(
    q: jax.Array,
    weights: jax.Array,
    cache: jax.Array,
    table: Table[jax.Array],
    lengths: jax.Array | None = None,
    *,
    candidates: jax.Array | None = None,
    fill: bool = True,
    positions: jax.Array | None = None,
    layer: int | jax.Array | None = None,
    rows_per_request: int = 1,
    row_starts: jax.Array | None = None,
    q_scales: jax.Array | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """Scores each row's visible keys: `bf16(sum over heads of bf16(relu(bf16(q . key)) * weight))`, as float32.

    A key whose line, table entry or layer lies outside its array is invisible and scores -inf.

    Args:
        q: bfloat16 `[rows, heads, 128]`, with up to 64 heads. Other floats are rounded to that.
        weights: `[rows, heads]`, likewise.
        cache: uint8 `[pages, 68 * P]` or its `[pages, P, 1, 68]` view: `P` payloads of 64 bytes, then `P` scales of 4.
        table: Maps each row's keys to slots. Its capacity is at most 2^21.
        lengths: `[rows]`; the number of visible keys, cut to the capacity. Negative means 0.
        candidates: `[rows, B]`; score only these blocks of 8 positions. Any id of no visible block is padding.
        fill: Write -inf past each length. If False those scores are undefined, and the cost follows the lengths.
        positions: `[rows]`, in place of `lengths`; a token at `position` sees `(position + 1) // table.ratio` keys.
        layer: The index into the cache's leading layer axis, if it has one.
        rows_per_request: Promises that each run of this many rows has the same keys, which are then decoded once.
        row_starts: The same for ragged runs: ascending `[requests + 1]`, from 0. Rows past the last are each alone.
        q_scales: For queries that are already packed: they and `q` are then the results of `quantize_fp4`.

    Returns:
        `[rows, capacity]`; with `candidates`, `[rows, 8 * B]` in the lists' order, -inf wherever nothing is visible.
    """
    call = Scores(
        q, weights, cache, table, lengths, positions, layer, rows_per_request, row_starts, q_scales, candidates, fill
    )
    return dispatch.run(op.FP4_SCORES, call, implementation)
