"""The cases of the cache writer and of preparing queries. Ours must give SGLang's bytes."""

from types import SimpleNamespace
from typing import Any

import torch

import pallas_kernels as pk
from bench import checks, peers
from bench.inputs import PAGE
from bench.task import Call, Case, Task
from pallas_kernels import bridge

_POSITIONS, _HEADS = 16384, 32


def _rope(tokens: int, ratio: int = 1) -> pk.Rope:
    angles = 100 * torch.rand(_POSITIONS, 32, device="cuda")
    positions = torch.randint(_POSITIONS, (tokens,), device="cuda")
    return pk.Rope(torch.stack([angles.cos(), angles.sin()], -1).flatten(1), positions, ratio)


def store(ratio: int, tokens: int) -> Case:
    def make() -> SimpleNamespace:
        pages = tokens // PAGE + 9
        with torch.device("cuda"):
            return SimpleNamespace(
                cache=torch.zeros(pages, 68 * PAGE, dtype=torch.uint8),
                keys=torch.randn(tokens, 128, dtype=torch.bfloat16),
                slots=1 + torch.randperm(pages * PAGE - 1)[:tokens],
                norm=pk.RmsNorm(1 + 0.2 * torch.randn(128, dtype=torch.bfloat16)),
                rope=_rope(tokens, ratio),
            )

    def ours(x: Any, **options: Any) -> torch.Tensor:
        return bridge.store_fp4_keys(x.cache, x.keys, x.slots, rope=x.rope, norm=x.norm, skip_slot=0, **options)

    def fused(x: Any) -> Any:
        arguments = x.keys, x.norm.weight, x.norm.eps, x.rope.table, x.rope.positions, x.slots, x.cache
        peers.module("dsv4.fp4_indexer_rope").index_k_norm_rope_pack_store(*arguments, ratio=ratio)
        return x.cache

    def matches_unfused(x: Any) -> bool:
        """SGLang's Triton writer has no norm, and is not timed."""
        theirs, table = x.cache.clone(), torch.view_as_complex(x.rope.table.view(-1, 32, 2))
        options = dict(positions=x.rope.positions // ratio * ratio, cache=theirs, loc=x.slots)
        peers.module("dsv4.fp4_indexer").index_k_rope_pack(x.keys, table, 64, **options)
        return torch.equal(bridge.store_fp4_keys(x.cache.clone(), x.keys, x.slots, rope=x.rope), theirs)

    def check(x: Any, name: str, got: torch.Tensor) -> bool:
        fresh = SimpleNamespace(**vars(x) | {"cache": x.cache.clone()})
        if name.startswith("ours"):
            return checks.differing(got, ours(fresh, implementation="xla")) < 1e-4
        return torch.equal(got, ours(fresh)) and matches_unfused(x)

    graphed: dict[str, Call] = {"ours": ours, "ours, distinct": lambda x: ours(x, distinct=True), "sglang": fused}
    return make, {"store": Task(tokens * (256 + 256 + 68 + 16), graphed, check, updates=True)}


def queries(rows: int) -> Case:
    """SGLang's kernel packs the queries for DeepGEMM, so it writes a quarter of our bytes."""

    def make() -> SimpleNamespace:
        q = torch.randn(rows, _HEADS, 128, dtype=torch.bfloat16, device="cuda")
        return SimpleNamespace(q=q, weights=torch.randn_like(q[..., 0]).contiguous(), rope=_rope(rows))

    def ours(x: Any, **options: Any) -> Any:
        return bridge.prepare_fp4_queries(x.q, x.weights, rope=x.rope, weight_scale=1 / 64, **options)

    def peer(x: Any) -> Any:
        pack = peers.module("dsv4.fp4_indexer_rope").index_q_rope_pack_weights
        return pack(x.q, x.rope.table, x.rope.positions, x.weights, 1 / 64)

    def check(x: Any, name: str, got: Any) -> bool:
        if name == "ours":
            return max(map(checks.differing, got, ours(x, implementation="xla"))) < 1e-4
        q, weights = ours(x)
        unpacked = bridge.dequantize_fp4(got[0].view(torch.uint8), got[1].view(torch.uint8).view(-1, 4))
        return torch.equal(unpacked.view_as(q), q) and torch.equal(got[2], weights.float())

    return make, {"queries": Task(rows * (_HEADS * 516 + 264), {"ours": ours, "sglang": peer}, check)}
