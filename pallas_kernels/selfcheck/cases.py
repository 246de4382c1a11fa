"""One call of each op that has kernels, at the models' shapes, with ragged lengths and some bad indices.

Scores are built from few bits, so every order of summation gives the same result, and ties abound.
"""

import dataclasses
from typing import Any

import ml_dtypes
import numpy as np

from pallas_kernels.records import Fp8Cache, KdaRing, KdaSnapshots, KdaState, KdaWeights, LeadingRope, PageTable, Rope

type Cases = dict[str, dict[str, Any]]
"""Arguments in NumPy, by the op's name."""

_BF16, _E4M3 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn
_PAGE, _PAGES, _DRAFTS, _PREFILL_ROWS = 64, 256, 4, 90


def _coarse(rng: np.random.Generator, *shape: int, dtype: Any = _BF16) -> np.ndarray:
    return (rng.integers(-4, 5, shape) / 4).astype(dtype)


def _table(rng: np.random.Generator, requests: np.ndarray, context: int) -> PageTable:
    """Pages are shared, and a few lie outside the cache."""
    pages = rng.integers(-1, _PAGES + 1, (requests.max() + 1, context // _PAGE), np.int32)
    return PageTable(pages, _PAGE, requests.astype(np.int32))


def _as_fp8(rng: np.random.Generator, call: dict[str, Any]) -> dict[str, Any]:
    parts = _coarse(rng, _PAGES, 128 * _PAGE, dtype=_E4M3), 2 + _coarse(rng, _PAGES, _PAGE, dtype=np.float32)
    return call | dict(q=call["q"].astype(_E4M3), cache=Fp8Cache(np.hstack([x.view(np.uint8) for x in parts])))


def _indexer(rng: np.random.Generator, context: int) -> Cases:
    cache = rng.integers(0, 256, (_PAGES, 68 * _PAGE), np.uint8)
    cache[:, 64 * _PAGE :] = rng.integers(125, 130, (_PAGES, 4 * _PAGE))

    def layer(requests: Any, lengths: Any) -> dict[str, Any]:
        q, weights = _coarse(rng, len(lengths), 32, 128), _coarse(rng, len(lengths), 32)
        table = _table(rng, np.array(requests), context)
        return dict(q=q, weights=weights, cache=cache, table=table, lengths=np.array(lengths, np.int32))

    decode = layer([0, 1, 2], [context, 300, context // 3])
    verify = layer([0] * _DRAFTS, np.arange(-_DRAFTS, 0) + context) | dict(rows_per_request=_DRAFTS)
    prefill = layer([0] * 35 + [1] * 5, [*range(context // 8, context // 8 + 35), *range(1, 6)])
    row_starts, lists = np.array([0, 35, 40], np.int32), rng.integers(-1, context // 8, (40, 2048), np.int32)
    scores = dict(scores=rng.standard_normal((3, 2 * context), np.float32).round(2), lengths=2 * decode["lengths"])
    return {
        "top_k": scores | dict(k=2048, order="score"),
        "best_candidates": scores,
        "fp4_scores": verify,
        "index_scores": _as_fp8(rng, verify),
        "select_dense": prefill | dict(row_starts=row_starts),
        "select_and_publish": decode,
        "select_from_candidates": decode | dict(candidates=lists[:3]),
        "expand_pooled": dict(picks=lists[:3, :512].clip(0), lengths=decode["lengths"], pool_size=4),
        "keep_tails": dict(candidates=lists, row_starts=row_starts, tail_starts=np.array([0, 4, 8], np.int32), rows=8),
    }


def _writer(rng: np.random.Generator) -> Cases:
    vectors = rng.standard_normal((40, 32, 128), np.float32).astype(_BF16)
    keys, positions = vectors.reshape(-1, 128), rng.integers(0, 99, 40 * 32, np.int32)
    angles, cache = _coarse(rng, 99, 64, dtype=np.float32), np.zeros((16, 68 * _PAGE), np.uint8)
    slots = rng.integers(-1, 16 * _PAGE + 1, len(keys), np.int32)
    queries = dict(q=vectors, weights=_coarse(rng, 40, 32), rope=Rope(angles, positions[:40]), weight_scale=1 / 64)
    few_bits, leading = _coarse(rng, *vectors.shape), LeadingRope(angles, positions)
    fp8 = dict(cache=Fp8Cache(np.zeros((16, 132 * _PAGE), np.uint8)), keys=few_bits.reshape(-1, 128), rope=leading)
    return {
        "store_fp8_keys": fp8 | dict(slots=slots, hadamard=True),
        "prepare_fp8_queries": queries | dict(q=few_bits, hadamard=True, fused=True),
        "quantize_fp4": dict(x=vectors),
        "store_fp4_keys": dict(cache=cache, keys=keys, slots=slots, rope=Rope(angles, positions, 2)),
        "prepare_fp4_queries": queries,
    }


def _blocks(rng: np.random.Generator, context: int) -> Cases:
    def call(lengths: Any, dtype: Any) -> dict[str, Any]:
        q, keys = _coarse(rng, len(lengths), 4, 128), _coarse(rng, _PAGES * _PAGE, 128, dtype=dtype)
        table = _table(rng, np.zeros(len(lengths), int), context // 4)
        return dict(q=q, keys=keys, table=table, lengths=np.array(lengths, np.int32))

    scores = _coarse(rng, 4, 3, 1000, dtype=np.float32)
    ids = rng.permutation(scores.size).reshape(scores.shape)[..., :128].reshape(4, 3, 8, 16).transpose(2, 0, 1, 3)
    bits = _coarse(rng, *ids.shape, dtype=np.float32).view(np.int32)
    return {
        "select_blocks": call([context // 4, 130, 0], _E4M3),
        "block_scores": call(np.arange(40) + context // 16, _BF16) | dict(rows_per_request=40),
        "local_best_blocks": dict(scores=scores, rank=3, world=8),
        "merge_best_blocks": dict(candidates=np.ascontiguousarray(np.stack([bits, ids], -1), np.int32)),
    }


def _attention(rng: np.random.Generator, context: int) -> Cases:
    count, k = _PAGES * _PAGE // 8, context // 32
    parts = _coarse(rng, count, 512, dtype=_E4M3), 2 + _coarse(rng, count, 4, dtype=np.float32), _coarse(rng, count, 64)
    latent = dict(q=_coarse(rng, 3, 16, 576), cache=np.hstack([x.view(np.uint8) for x in parts]), scale=0.25)
    slots = np.where(np.arange(k) < np.array([[k], [70], [0]]), rng.integers(-1, count + 1, (3, k), np.int32), -1)
    pools = {name: _coarse(rng, count, 2, 128) for name in "kv"}
    pages = PageTable(rng.integers(-1, count // _PAGE + 1, (3, context // _PAGE), np.int32), _PAGE)
    blocks = rng.integers(-1, context // 128, (2, 3, -(-k // 128)), np.int32)
    over_blocks = dict(q=_coarse(rng, 3, 32, 128), table=pages, lengths=np.array([context, context - 99, 0], np.int32))
    return {
        "sparse_attention": latent | dict(slots=slots),
        "block_attention": over_blocks | pools | dict(blocks=blocks),
    }


def _kda(rng: np.random.Generator, heads: int) -> Cases:
    def normal(*shape: int, dtype: Any = _BF16) -> np.ndarray:
        return (rng.standard_normal(shape, np.float32) / 2).astype(dtype)

    slots, channels = np.array([2, -1, 0], np.int32), 3 * heads * 128
    state = KdaState(normal(3, heads, 128, 128, dtype=np.float32), normal(3, 3, channels))
    weights = KdaWeights(normal(channels, 4), normal(heads), normal(heads * 128), norm=normal(128))

    def step(*lead: int) -> dict[str, Any]:
        gates = dict(gate=normal(*lead, heads, 128), beta=normal(*lead, heads), norm_gate=normal(*lead, heads, 128))
        return dict(qkv=normal(*lead, channels), weights=weights, state=state, slots=slots, lower_bound=-5.0, **gates)

    windows, vectors = normal(3, _DRAFTS, 3, channels), (3, heads, _DRAFTS, 128)
    decays, betas = -rng.random(vectors, np.float32), rng.random(vectors[:-1], np.float32)
    ring = KdaRing(normal(*vectors), normal(*vectors), decays, betas, windows)
    snapshots = KdaSnapshots(np.zeros((3, _DRAFTS, heads, 128, 128), np.float32), windows)
    return {
        "kda_verify": step(3, _DRAFTS) | dict(scratch=snapshots),
        "kda_commit": dict(state=state, scratch=ring, slots=slots, accepted=np.array([3, 1, 4], np.int32)),
        "kda_decode": step(3),
        "kda_prefill": _as_prefill(step(_PREFILL_ROWS)),
    }


def _as_prefill(step: dict[str, Any]) -> dict[str, Any]:
    row_starts = np.array([0, 70, 75, _PREFILL_ROWS - 1], np.int32)
    weights = dataclasses.replace(step["weights"], norm=None)
    return {name: x for name, x in step.items() if name != "norm_gate"} | dict(weights=weights, row_starts=row_starts)


def _as_gdn(kda: dict[str, Any]) -> dict[str, Any]:
    """With one head of q and k for all of v's."""
    first = kda["qkv"].shape[-1] // 3 * 2 - 256
    weights, heads = kda["weights"], kda["beta"].shape[-1]
    call = {name: x for name, x in kda.items() if name != "lower_bound"}
    call |= dict(qkv=kda["qkv"][..., first:].copy(), gate=kda["gate"][..., 0].copy())
    call |= dict(weights=dataclasses.replace(weights, conv=weights.conv[first:], dt_bias=weights.dt_bias[:heads]))
    pools = (name for name in ("state", "scratch") if name in kda)
    return call | {name: dataclasses.replace(kda[name], conv=kda[name].conv[..., first:].mT.copy()) for name in pools}


def _delta(rng: np.random.Generator, heads: int) -> Cases:
    cases = _kda(rng, heads)
    cases |= {f"gdn_{phase}": _as_gdn(cases[f"kda_{phase}"]) for phase in ("verify", "decode", "prefill")}
    cases["gdn_verify"]["parents"] = np.array([[-1, 0, 0, 1], [-1, 0, 0, 0], [-1, 0, 1, 1]], np.int32)
    return cases


def make(context: int, kda_heads: int) -> Cases:
    """`context` is a multiple of 1,024."""
    rng = np.random.default_rng(0)
    cases = _indexer(rng, context) | _writer(rng) | _blocks(rng, context) | _delta(rng, kda_heads)
    return cases | _attention(rng, context)
