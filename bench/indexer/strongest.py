"""The dense layer beside what a Hopper user would pick instead: DeepGEMM's FP8 logits, and SGLang's top-k v2.

The peer has the same values in FP8, at 132 bytes a key to our 68. Its schedule, its plan and the conversion of its
queries are not timed.
"""

import dataclasses
import functools
from types import SimpleNamespace
from typing import Any

import torch

from bench import checks, inputs, keys, peers
from bench.inputs import PAGE, K
from bench.task import Call, Case, Task
from pallas_kernels import bridge

PEER = "sglang, DeepGEMM"
KS = 512, 2048
_OUTLIERS = {"usual": keys.USUAL_OUTLIERS, "outliers of 8x": 8, "outliers of 64x": 64, "queries off the grid": 1}
DATA = tuple(_OUTLIERS)


def _make(heads: int, drafts: int, requests: int, context: int, data: str = "usual") -> SimpleNamespace:
    has_peer = peers.can_run(PEER)
    layer = inputs.layer(heads, [context] * requests, drafts, outliers=_OUTLIERS[data], in_fp8_too=has_peer)
    if data == "queries off the grid":
        layer = dataclasses.replace(layer, q=torch.randn_like(layer.q))
    x = SimpleNamespace(layer=layer, counter=torch.zeros(1, device="cuda"))
    if has_peer:
        x.q, x.weights = layer.q.to(torch.float8_e4m3fn).view(requests, drafts, heads, 128), layer.weights.float()
        x.lengths, x.plan = layer.lengths.view(requests, drafts), peers.plan(layer.lengths)
        x.schedule = peers.deep_gemm().get_paged_mqa_logits_metadata(x.lengths, PAGE, peers.deep_gemm().get_num_sms())
    return x


def _peer_scores(x: Any) -> Any:
    cache, pages = x.layer.fp8_cache.view(-1, PAGE, 1, 132), x.layer.pages.pages
    return peers.deep_gemm().fp8_paged_mqa_logits(x.q, cache, x.weights, x.lengths, pages, x.schedule, x.layer.capacity)


def _flops(heads: int, drafts: int, requests: int, context: int) -> float:
    return 2 * 128 * heads * drafts * requests * context


def _layer(heads: int, drafts: int, requests: int, context: int, k: int) -> Task:
    def check(x: Any, name: str, got: torch.Tensor) -> bool:
        want = checks.slots(x.layer, checks.dense_scores(x.layer), k=k)
        return torch.equal(got, want) if name.startswith("ours") else checks.mostly_shared(got, want)

    calls: dict[str, Call] = {
        "ours": lambda x: bridge.select_dense(*x.layer.arguments(), k=k, rows_per_request=drafts).slots,
        PEER: lambda x: peers.top_k_v2(_peer_scores(x), x.layer.lengths, k, x.plan, x.layer.row_pages),
    }
    least_bytes = requests * (68 * context + drafts * (258 * heads + 4 * k))
    return Task(least_bytes, calls, check, flops=_flops(heads, drafts, requests, context))


def decode(heads: int, drafts: int, requests: int, context: int) -> Case:
    shape = heads, drafts, requests, context
    return functools.partial(_make, *shape), {f"dense layer, k = {k}": _layer(*shape, k) for k in KS}


def by_data(heads: int, drafts: int, requests: int, context: int, data: str) -> Case:
    """Only usual keys and queries are multiplied in INT8 throughout."""
    shape = heads, drafts, requests, context
    task = _layer(*shape, K)
    if drafts > 2:  # DeepGEMM takes no more on Hopper.
        task = dataclasses.replace(task, graphed={"ours": task.graphed["ours"]})
    return functools.partial(_make, *shape, data), {"dense layer, by data": task}


def apart(heads: int, drafts: int, requests: int, context: int) -> Case:
    """As a server runs layers: after a kernel that lets nothing start early. Every time includes that kernel's."""

    def after_another(call: Call, x: Any) -> Any:
        x.counter.add_(1)
        return call(x)

    shape = heads, drafts, requests, context
    task = _layer(*shape, K)
    calls: dict[str, Call] = {name: functools.partial(after_another, call) for name, call in task.graphed.items()}
    return functools.partial(_make, *shape), {"dense layer, apart": dataclasses.replace(task, graphed=calls)}
