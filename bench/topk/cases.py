"""The cases of top-k."""

from types import SimpleNamespace
from typing import Any

import torch

from bench import checks, inputs, peers
from bench.task import Call, Case, Task
from pallas_kernels import bridge


def top_k(k: int, rows: int, length: int, scores: str) -> Case:
    def make() -> SimpleNamespace:
        lengths = torch.full((rows,), length, dtype=torch.int32, device="cuda")
        planned = peers.plan(lengths) if peers.available() else None
        return SimpleNamespace(scores=inputs.scores(rows, length, scores), lengths=lengths, plan=planned)

    def check(x: Any, name: str, got: torch.Tensor) -> bool:
        return (
            torch.equal(got, checks.stable_top_k(x.scores, k)) if name == "ours" else checks.same_values(x.scores, got)
        )

    graphed: dict[str, Call] = {"ours": lambda x: bridge.top_k(x.scores, k, x.lengths)}
    if scores in ("normal", "low"):
        graphed |= {
            "sglang, top-k v2": lambda x: peers.top_k_v2(x.scores, x.lengths, k, x.plan),
            "sglang, deterministic": lambda x: peers.top_k_v2(x.scores, x.lengths, k, x.plan, deterministic=True),
            "sglang, deep_select": lambda x: peers.deep_select(x.scores, x.lengths, k),
            "torch": lambda x: torch.topk(x.scores, k, sorted=False).indices,
        }
    return make, {"top-k": Task(rows * (length + k) * 4, graphed, check)}
