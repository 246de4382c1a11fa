"""The public JAX functions. Their docstrings are the contracts, for `bridge` and `reference` too.

One selection rule holds everywhere: the higher score wins, then the lower index; -0 equals +0; NaN ranks as -inf.
Results ascend by index and end in -1. `implementation` is "pallas", "xla", or None for the kernels where they can run.
"""

from typing import Any, Literal

import jax

from pallas_kernels import dispatch
from pallas_kernels.fp4 import op as fp4
from pallas_kernels.indexer import op as indexer
from pallas_kernels.kda import op as kda
from pallas_kernels.op import Implementation
from pallas_kernels.records import KdaScratch, KdaState, KdaWeights, Selection, Table
from pallas_kernels.topk import transforms


def top_k(
    scores: jax.Array,
    k: int,
    lengths: jax.Array | None = None,
    *,
    starts: jax.Array | None = None,
    return_values: bool = False,
    offsets: jax.Array | None = None,
    table: Table | None = None,
    implementation: Implementation = None,
) -> Any:
    """The indices of the best `k` scores of each row.

    Args:
        scores: float32, bfloat16 or float16 `[rows, width]`, with `width` at most 2^21.
        k: From 1 to 4096.
        lengths: `[rows]`; how many scores each row ranks, cut to what it holds. Negative means 0.
        starts: `[rows]`; the column at which each row's scores begin, cut to `[0, width]`. Indices count from it.
        return_values: Also return the chosen scores, padded with -inf. They are differentiable.
        offsets: `[rows]`; added to each of the row's indices.
        table: Also map the indices (before `offsets`) to slots. Lengths are cut to the table's capacity, and a
            negative entry gives slot -1.

    Returns:
        int32 `[rows, k]`, ascending, then -1; with `table`, a `Selection`. With `return_values`, `(values, that)`.
    """
    arrays = dict(scores=scores, lengths=lengths, starts=starts, offsets=offsets, table=table)
    return transforms.top_k(k, return_values, implementation, **arrays)


def quantize_fp4(
    x: jax.Array, *, ties: Literal["even", "zero"] = "even", implementation: Implementation = None
) -> tuple[jax.Array, jax.Array]:
    """Packs `[..., 128]` floats as uint8 E2M1 codes `[..., 64]` and E8M0 scales `[..., 4]`.

    Each 32 elements share the least power-of-two scale, at least 2^-13, under which none exceeds 6. The even element
    of a pair is in the low nibble. A value halfway between two codes goes to the even one, or toward zero.
    """
    return dispatch.call(fp4.QUANTIZE_FP4, implementation, x=x, ties=ties)


def dequantize_fp4(payload: jax.Array, scales: jax.Array, *, implementation: Implementation = None) -> jax.Array:
    """The bfloat16 `[..., 128]` that the results of `quantize_fp4` stand for."""
    return dispatch.call(fp4.DEQUANTIZE_FP4, implementation, payload=payload, scales=scales)


def store_fp4_keys(
    cache: jax.Array,
    keys: jax.Array,
    slots: jax.Array,
    *,
    ties: Literal["even", "zero"] = "even",
    skip_slot: int | None = None,
    layer: int | jax.Array | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """Quantises `keys` `[n, 128]` into `slots` `[n]` and returns the cache, updated in place if it was donated.

    Slots outside the cache, and `skip_slot`, are skipped. Of several keys for one slot, the last is stored.
    """
    return dispatch.call(
        fp4.STORE_FP4_KEYS,
        implementation,
        cache=cache,
        keys=keys,
        slots=slots,
        ties=ties,
        skip_slot=skip_slot,
        layer=layer,
    )


def fp4_scores(
    q: jax.Array,
    weights: jax.Array,
    cache: jax.Array,
    table: Table,
    lengths: jax.Array | None = None,
    *,
    candidates: jax.Array | None = None,
    fill: bool = True,
    positions: jax.Array | None = None,
    layer: int | jax.Array | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """Scores each row's visible keys: `bf16(sum over heads of bf16(relu(bf16(q . key)) * weight))`, as float32.

    A key whose line, table entry or layer lies outside its array is invisible and scores -inf.

    Args:
        q: bfloat16 `[rows, heads, 128]`, with 8, 16, ... or 64 heads.
        weights: bfloat16 `[rows, heads]`, or float32, which is rounded to that.
        cache: uint8 `[pages, 68 * P]` or its `[pages, P, 1, 68]` view: `P` payloads of 64 bytes, then `P` scales of 4.
        table: Maps each row's keys to slots. Its capacity is at most 2^21.
        lengths: `[rows]`; the number of visible keys, cut to the capacity. Negative means 0.
        candidates: int32 `[rows, B]`; score only these blocks of 8 positions. Any id of no visible block is padding.
        fill: Write -inf past each length. If False those scores are undefined, and the cost follows the lengths.
        positions: `[rows]`, in place of `lengths`; a token at `position` sees `(position + 1) // table.ratio` keys.
        layer: The index into the cache's leading layer axis, if it has one.

    Returns:
        `[rows, capacity]`; with `candidates`, `[rows, 8 * B]` in the lists' order, -inf wherever nothing is visible.
    """
    inputs = dict(q=q, weights=weights, cache=cache, table=table, lengths=lengths, positions=positions, layer=layer)
    return dispatch.call(fp4.FP4_SCORES, implementation, candidates=candidates, fill=fill, **inputs)


def best_candidates(
    scores: jax.Array, lengths: jax.Array, *, num_candidates: int = 2048, implementation: Implementation = None
) -> jax.Array:
    """Each row's best blocks of 8 positions by their largest visible score, always with the newest block.

    `scores` and `lengths` are as for `top_k`. Returns int32 `[rows, num_candidates]`, ascending, then -1.
    """
    return dispatch.call(
        indexer.BEST_CANDIDATES, implementation, scores=scores, lengths=lengths, num_candidates=num_candidates
    )


def select_dense(
    q: jax.Array,
    weights: jax.Array,
    cache: jax.Array,
    table: Table,
    lengths: jax.Array | None = None,
    *,
    k: int = 512,
    positions: jax.Array | None = None,
    layer: int | jax.Array | None = None,
    implementation: Implementation = None,
) -> Selection:
    """A dense layer: each row's best `k` visible keys (at most 4096) by `fp4_scores`, whose arguments it takes."""
    inputs = dict(q=q, weights=weights, cache=cache, table=table, lengths=lengths, positions=positions, layer=layer)
    return dispatch.call(indexer.SELECT_DENSE, implementation, k=k, **inputs)


def select_and_publish(
    q: jax.Array,
    weights: jax.Array,
    cache: jax.Array,
    table: Table,
    lengths: jax.Array | None = None,
    *,
    k: int = 512,
    num_candidates: int = 2048,
    positions: jax.Array | None = None,
    layer: int | jax.Array | None = None,
    implementation: Implementation = None,
) -> tuple[Selection, jax.Array]:
    """A source layer: the results of `select_dense` and of `best_candidates`, from one pass over the keys."""
    inputs = dict(q=q, weights=weights, cache=cache, table=table, lengths=lengths, positions=positions, layer=layer)
    return dispatch.call(indexer.SELECT_AND_PUBLISH, implementation, k=k, num_candidates=num_candidates, **inputs)


def select_from_candidates(
    q: jax.Array,
    weights: jax.Array,
    cache: jax.Array,
    table: Table,
    lengths: jax.Array | None = None,
    candidates: jax.Array | None = None,
    *,
    k: int = 512,
    is_sorted: bool = False,
    positions: jax.Array | None = None,
    layer: int | jax.Array | None = None,
    implementation: Implementation = None,
) -> Selection:
    """A consumer layer: each row's best `k` among the visible keys of its candidate blocks.

    Args:
        candidates: Required: int32 `[rows, B]` block ids in any order. Any id of no visible block is padding.
        is_sorted: Promises distinct ascending ids with the padding last, as `select_and_publish` gives; saves a kernel.
    """
    inputs = dict(q=q, weights=weights, cache=cache, table=table, lengths=lengths, positions=positions, layer=layer)
    return dispatch.call(
        indexer.SELECT_FROM_CANDIDATES, implementation, candidates=candidates, k=k, is_sorted=is_sorted, **inputs
    )


def kda_verify(
    qkv: jax.Array,
    gate: jax.Array,
    beta: jax.Array,
    weights: KdaWeights,
    state: KdaState,
    slots: jax.Array,
    scratch: KdaScratch,
    *,
    lower_bound: float | None,
    scratch_rows: jax.Array | None = None,
    ring_rows: jax.Array | None = None,
    norm_gate: jax.Array | None = None,
    norm_eps: float = 1e-5,
    chunked: bool = False,
    round_conv: bool = True,
    layer: int | jax.Array | None = None,
    implementation: Implementation = None,
) -> tuple[jax.Array, KdaScratch]:
    """Takes `T` speculative tokens of `N` requests through a KDA layer, leaving the committed state as it is.

    Args:
        qkv: bfloat16 `[N, T, 3 * H * 128]`, raw projections; `T` is from 1 to 16.
        gate: bfloat16 `[N, T, H, 128]`, the raw decay gate.
        beta: bfloat16 or float32 `[N, T, H]`, the update's logit.
        slots: `[N]`; each request's slot in `state`. One outside the pool is padding: it writes nothing and outputs 0.
        scratch: Receives what `kda_commit` needs to accept any prefix of the tokens.
        lower_bound: The log decay is `lower_bound * sigmoid(exp(a_log) * z)` with `z = gate + dt_bias`; if None, it is
            `-exp(a_log) * softplus(z)`.
        scratch_rows: `[at least N]`; each request's row of the snapshots and conv windows. By default its position.
        ring_rows: `[at least N]`; each request's row of a ring. By default its slot. Rows that do not exist are
            not written, and live requests must not share one.
        norm_gate: bfloat16 `[N, T, H, 128]`. With `weights.norm`, the output passes through the gated RMSNorm.
        chunked: Allows, in ring mode, a form whose output may differ from the sequential one's. No kernel uses that
            freedom at present.
        round_conv: Round to bfloat16 after SiLU. Without that, committing from a ring only approximates a snapshot.
        layer: The index into the leading layer axis of `state`, `scratch` or both. Outside it, all is padding.

    Returns:
        bfloat16 `[N, T, H, 128]`, and the scratch, updated in place if it was donated.
    """
    inputs = dict(qkv=qkv, gate=gate, beta=beta, weights=weights, state=state, slots=slots, layer=layer)
    options = dict(lower_bound=lower_bound, norm_gate=norm_gate, norm_eps=norm_eps, round_conv=round_conv)
    rows = dict(scratch_rows=scratch_rows, ring_rows=ring_rows)
    return dispatch.call(kda.KDA_VERIFY, implementation, scratch=scratch, chunked=chunked, **inputs, **options, **rows)


def kda_commit(
    state: KdaState,
    scratch: KdaScratch,
    slots: jax.Array,
    accepted: jax.Array,
    *,
    scratch_rows: jax.Array | None = None,
    ring_rows: jax.Array | None = None,
    track_slots: jax.Array | None = None,
    track_steps: jax.Array | None = None,
    implementation: Implementation = None,
) -> KdaState:
    """Advances each request's state by its accepted tokens, in all layers; in place if the state was donated.

    `slots`, `scratch_rows` and `ring_rows` are those given to `kda_verify`. A request is skipped if one of them, or its
    count, is out of range. No two requests may write the same slot.

    Args:
        accepted: `[N]`; from 1 to `T`, counting the bonus token.
        track_slots: `[N]`; a second slot, for a prefix cache. One outside the pool is skipped.
        track_steps: `[N]`; that slot gets the state after this token, counted from 0. One not accepted is skipped.
    """
    rows = dict(scratch_rows=scratch_rows, ring_rows=ring_rows, track_slots=track_slots, track_steps=track_steps)
    return dispatch.call(
        kda.KDA_COMMIT, implementation, state=state, scratch=scratch, slots=slots, accepted=accepted, **rows
    )


def kda_decode(
    qkv: jax.Array,
    gate: jax.Array,
    beta: jax.Array,
    weights: KdaWeights,
    state: KdaState,
    slots: jax.Array,
    *,
    lower_bound: float | None,
    norm_gate: jax.Array | None = None,
    norm_eps: float = 1e-5,
    round_conv: bool = True,
    layer: int | jax.Array | None = None,
    implementation: Implementation = None,
) -> tuple[jax.Array, KdaState]:
    """`kda_verify` and `kda_commit` of one token, with no `T` axis and no scratch. Live slots must be distinct.

    Returns bfloat16 `[N, H, 128]`, and the state, updated in place if it was donated.
    """
    inputs = dict(qkv=qkv, gate=gate, beta=beta, weights=weights, state=state, slots=slots, layer=layer)
    options = dict(lower_bound=lower_bound, norm_gate=norm_gate, norm_eps=norm_eps, round_conv=round_conv)
    return dispatch.call(kda.KDA_DECODE, implementation, **inputs, **options)


def default_implementation() -> tuple[Literal["pallas", "xla"], str]:
    """What `implementation=None` runs on JAX's default device for an op that has kernels, and why."""
    target, obstacle = dispatch.find_target()
    return (
        ("xla", obstacle or "") if obstacle or target is None else ("pallas", f"{target.device.name} is a Hopper GPU")
    )
