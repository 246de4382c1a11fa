"""The cases of the FP8 writer and of preparing FP8 queries, as each model runs them. Ours must give SGLang's bytes."""

from types import SimpleNamespace
from typing import Any

import torch

import pallas_kernels as pk
from bench import checks, peers
from bench.fp8 import inputs
from bench.inputs import PAGE
from bench.task import Case, Task
from pallas_kernels import bridge

KEY_OPTIONS: dict[str, dict[str, Any]] = {
    "deepseek-v3.2": dict(hadamard=True, round_scale=False),
    "glm-5": dict(round_scale=False, fused=True),
}
QUERY_OPTIONS: dict[str, dict[str, Any]] = KEY_OPTIONS | {
    "deepseek-v3.2": dict(hadamard=True),
    "deepseek-v4": dict(hadamard=True, round_scale=False, fused=True),
}
_HEADS, _WEIGHT_SCALE = 64, 64**-0.5 * 128**-0.5
_MOST_DIFFERENT = 0.02
"""Of the bytes, from the reference, whose sums have another order."""


def _turn_and_mix(x: torch.Tensor, rope: pk.LeadingRope[torch.Tensor]) -> torch.Tensor:
    """DeepSeek-V3.2's separate kernels, on `[tokens, heads, 128]`. The first works in place, and wants keys too."""
    turn = peers.module("rope").apply_rope_with_cos_sin_cache_inplace
    turn(q=x[..., :64], k=x.new_empty(len(x), 1, 64), cos_sin_cache=rope.table, positions=rope.positions, is_neox=True)
    return peers.module("hadamard", "quantization").hadamard_transform(x, scale=128**-0.5)


def sglang_store(model: str, x: Any) -> Any:
    """For DeepSeek-V3.2 the norm is that of GLM-5's kernel, with a turn by nothing."""
    norm, fused = (x.norm.weight, x.norm.bias, x.norm.eps), peers.module("dsa.indexer_k")
    if model == "glm-5":
        fused.fused_k_indexer_norm_rope_store(x.keys, x.pages, x.slots, *norm, x.rope.table, x.rope.positions, PAGE)
    else:
        keys = _turn_and_mix(fused.fused_k_indexer_norm_rope(x.keys, *norm, x.still, x.rope.positions)[:, None], x.rope)
        peers.module("dsa_fused_store_index_cache", "kvcache").fused_store_index_k_cache(keys[:, 0], x.pages, x.slots)
    return x.pages


def sglang_queries(model: str, x: Any) -> tuple[torch.Tensor, torch.Tensor]:
    given, table = (x.q, x.weights, _WEIGHT_SCALE), x.rope.table
    if model == "glm-5":
        q, weights = peers.module("dsa.indexer_q").fused_q_indexer_rope_first_quant(*given, table, x.rope.positions)
    elif model == "deepseek-v4":
        turns = torch.view_as_complex(table.view(-1, 32, 2))
        q, weights = peers.module("dsv4.norm_rope").fused_q_indexer_rope_hadamard_quant(*given, turns, x.rope.positions)
    else:
        q, scales = peers.module("act_quant_triton", "quantization").act_quant(_turn_and_mix(x.q, x.rope), 128, "ue8m0")
        weights = scales * x.scaled_weights
    return q, weights[..., 0]


def store(model: str, tokens: int) -> Case:
    def make() -> SimpleNamespace:
        count, rope = tokens // PAGE + 9, inputs.rope(tokens, interleaved=model == "glm-5")
        with torch.device("cuda"):
            x = SimpleNamespace(pages=torch.zeros(count, inputs.PAGE_BYTES, dtype=torch.uint8), rope=rope)
            x.keys, x.slots = torch.randn(tokens, 128).bfloat16(), torch.randperm(count * PAGE)[:tokens]
            x.norm, x.still = inputs.norm(), (torch.arange(64) < 32).float().repeat(len(rope.table), 1)
        return x

    def ours(x: Any, **options: Any) -> Any:
        options |= dict(rope=x.rope, norm=x.norm, distinct=True, **KEY_OPTIONS[model])
        bridge.store_fp8_keys(pk.Fp8Cache(x.pages), x.keys, x.slots, **options)
        return x.pages

    def check(x: Any, name: str, got: torch.Tensor) -> bool:
        fresh = SimpleNamespace(**vars(x) | {"pages": x.pages.clone()})
        if name == "ours":
            return checks.differing(got, ours(fresh, implementation="xla")) < _MOST_DIFFERENT
        return torch.equal(got, ours(fresh))

    calls = {"ours": ours, "sglang": lambda x: sglang_store(model, x)}
    return make, {"fp8 store": Task(tokens * (256 + 256 + 132 + 16), calls, check, updates=True)}


def queries(model: str, rows: int) -> Case:
    def make() -> SimpleNamespace:
        q, rope = torch.randn(rows, _HEADS, 128, device="cuda").bfloat16(), inputs.rope(rows, model == "glm-5")
        x = SimpleNamespace(q=q, weights=torch.randn_like(q[..., 0]).contiguous(), rope=rope)
        x.scaled_weights = x.weights[..., None].float() * _WEIGHT_SCALE
        if model == "deepseek-v4":
            x.rope = pk.Rope(rope.table.view(-1, 2, 32).mT.flatten(1), rope.positions)
        return x

    def ours(x: Any, **options: Any) -> Any:
        options |= dict(rope=x.rope, weight_scale=_WEIGHT_SCALE, **QUERY_OPTIONS[model])
        return bridge.prepare_fp8_queries(x.q, x.weights, **options)

    def check(x: Any, name: str, got: Any) -> bool:
        if name == "ours":
            q, weights = ours(x, implementation="xla")
            return checks.differing(got[0], q) < _MOST_DIFFERENT and torch.allclose(got[1], weights, rtol=2**-7)
        return not any(map(checks.differing, got, ours(x)))

    calls = {"ours": ours, "sglang": lambda x: sglang_queries(model, x)}
    return make, {"fp8 queries": Task(rows * (_HEADS * 390 + 264), calls, check, updates=True)}
