"""The cases of the indexer layers in prefill, and SGLang 1.0.1's kernels for them."""

import dataclasses
import functools
from types import SimpleNamespace
from typing import Any

import torch

import pallas_kernels as pk
from bench import checks, inputs, keys, peers
from bench.indexer.strongest import KS, PEER
from bench.inputs import CANDIDATES, PAGE, K, Layer
from bench.task import Call, Case, Task
from pallas_kernels import bridge

_HEADS, _BUDGET = 32, 2**28
_SAMPLE = slice(5, None, 97)


def _chunk(rows: int, requests: int, context: int, heads: int = _HEADS) -> Layer:
    """The last `rows / requests` tokens of each request."""
    return inputs.layer(heads, [context] * requests, rows // requests, capacity=-(-context // PAGE) * PAGE)


def _sampled(x: Layer) -> Layer:
    """Some rows, for the decode kernels to answer."""
    pages = dataclasses.replace(x.pages, requests=x.requests[_SAMPLE].clone())
    tokens = dataclasses.replace(x.tokens, requests=pages.requests)
    q, weights, lengths = (y[_SAMPLE].clone() for y in (x.q, x.weights, x.lengths))
    return dataclasses.replace(x, q=q, weights=weights, pages=pages, tokens=tokens, lengths=lengths)


def _check(x: Layer, name: str, got: torch.Tensor, blocks: torch.Tensor | None = None, k: int = K) -> bool:
    """Peers give positions, and we give slots too."""
    some = _sampled(x)
    want = checks.slots(some, checks.dense_scores(some), None if blocks is None else blocks[_SAMPLE], k)
    if name.startswith("ours"):
        return torch.equal(got[_SAMPLE], want)
    return checks.mostly_shared(torch.where(got[_SAMPLE] >= 0, x.tokens.slots[0, got[_SAMPLE].long()], -1), want)


def _flops(rows: int, requests: int, context: int, heads: int = _HEADS) -> float:
    return 2 * 128 * heads * rows * (context - (rows // requests - 1) / 2)


def _peer_top_k(scores: torch.Tensor, lengths: torch.Tensor, zeros: torch.Tensor, k: int = K) -> torch.Tensor:
    out = torch.empty(len(scores), k, dtype=torch.int32, device="cuda")
    peers.module("dsv4.topk").topk_transform_ragged_v2(scores, lengths, out_offsets=zeros, out_indices=out)
    return out


def _for_peers(layer: Layer) -> SimpleNamespace:
    """They are given their keys gathered and widened, and their queries in FP8, free of charge."""
    x = SimpleNamespace(
        layer=layer, keys=keys.values(layer.cache[layer.pages.pages[0].long()]), zeros=0 * layer.lengths
    )
    x.fp8_q, x.fp8_keys = layer.q.to(torch.float8_e4m3fn), x.keys.to(torch.float8_e4m3fn)
    x.key_scales, x.fp32_weights = torch.ones(len(x.keys), device="cuda"), layer.weights.float()
    return x


def _peer_dense(x: Any, k: int = K) -> torch.Tensor:
    arguments = x.fp8_q, (x.fp8_keys, x.key_scales), x.fp32_weights, x.zeros, x.layer.lengths
    return _peer_top_k(peers.deep_gemm().fp8_mqa_logits(*arguments), x.layer.lengths, x.zeros, k)


def _peer_consumer(x: Any) -> torch.Tensor:
    return _peer_top_k(peers.bf16_candidate_scores(x.layer, x.keys, x.blocks), x.columns, x.zeros)


def dense(heads: int, context: int, rows: int = 4096) -> Case:
    def task(k: int) -> Task:
        calls: dict[str, Call] = {
            "ours": lambda x: bridge.select_dense(*x.layer.arguments(), k=k, rows_per_request=rows).slots,
            PEER: functools.partial(_peer_dense, k=k),
        }
        least_bytes, flops = 68 * context + rows * (258 * heads + 4 * k), _flops(rows, 1, context, heads)
        return Task(least_bytes, calls, lambda x, name, got: _check(x.layer, name, got, k=k), flops=flops)

    return lambda: _for_peers(_chunk(rows, 1, context, heads)), {f"dense prefill, k = {k}": task(k) for k in KS}


def one_request(rows: int, context: int) -> Case:
    hint: dict[str, Any] = dict(rows_per_request=rows)

    def make() -> SimpleNamespace:
        x = _for_peers(layer := _chunk(rows, 1, context))
        x.listed = pk.SlotList(layer.tokens.slots[0, :context].long(), x.zeros, layer.capacity)
        x.blocks = bridge.select_and_publish(*layer.with_new_queries().arguments(), **hint)[1]
        x.columns = 8 * ((x.blocks >= 0).sum(1, dtype=torch.int32) - 1) + (layer.lengths - 1) % 8 + 1
        return x

    def check_consumer(x: Any, name: str, got: torch.Tensor) -> bool:
        if not name.startswith("ours"):
            got = torch.where(got >= 0, 8 * x.blocks.gather(1, got.clamp(min=0).long() // 8) + got % 8, -1)
        return _check(x.layer, name, got, x.blocks)

    def listed(x: Any) -> tuple[Any, Any, Any, Any, Any]:
        return x.layer.q, x.layer.weights, x.layer.cache, x.listed, x.layer.lengths

    dense: dict[str, Call] = {
        "ours": lambda x: bridge.select_dense(*x.layer.arguments(), **hint).slots,
        "ours, slot list": lambda x: bridge.select_dense(*listed(x), **hint).slots,
        "ours, as source": lambda x: bridge.select_and_publish(*x.layer.arguments(), **hint)[0].slots,
        PEER: _peer_dense,
    }
    consume: Any = functools.partial(bridge.select_from_candidates, is_sorted=True, **hint)
    consumer: dict[str, Call] = {
        "ours": lambda x: consume(*x.layer.arguments(), x.blocks).slots,
        "ours, slot list": lambda x: consume(*listed(x), x.blocks).slots,
        "sglang": _peer_consumer,
    }
    least_bytes, flops = 68 * context + rows * (258 * _HEADS + 4 * K), _flops(rows, 1, context)
    return make, {
        "prefill, dense": Task(least_bytes, dense, lambda x, *rest: _check(x.layer, *rest), flops=flops),
        "prefill, consumer": Task(
            least_bytes, consumer, check_consumer, flops=min(flops, _flops(rows, rows, 8 * CANDIDATES))
        ),
    }


def budgeted(rows: int, requests: int, context: int) -> Case:
    """A dense layer within 256 MiB of scratch."""

    def select(ops: Any, x: Layer) -> Any:
        return ops.select_dense(*x.arguments(), rows_per_request=rows // requests, memory_budget=_BUDGET)

    task = Task(
        68 * requests * context + rows * (258 * _HEADS + 4 * K),
        {"ours": functools.partial(select, bridge)},
        lambda x, name, got: _check(x, name, got.slots),
        {"ours, jax.jit": functools.partial(select, pk)},
        lambda x: dataclasses.replace(x, tokens=None, row_pages=None),
        flops=_flops(rows, requests, context),
        weighed=True,
    )
    return functools.partial(_chunk, rows, requests, context), {"prefill within 256 MiB": task}
