"""The dense layer over FP8 pages, beside DeepGEMM's logits and the better of SGLang's two top-k on the same bytes.

The peer's schedule and plan are not timed, nor is the gathering of its keys for prefill.
"""

import random
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch

import pallas_kernels as pk
from bench import checks, peers
from bench.fp8 import inputs
from bench.indexer.strongest import KS, PEER
from bench.inputs import CAPACITY, PAGE
from bench.task import Call, Case, Task
from pallas_kernels import bridge

_OTHER_PEER = f"{PEER}, DeepSelect"
_SAMPLED_ROWS, _SAMPLED_BLOCKS = 43, 64
_FP8_PRODUCTS = 2**-9
"""Of the largest score of a row."""


def _arguments(x: Any) -> tuple[Any, Any, Any, Any, Any]:
    return x.q, x.weights, x.cache, x.table, x.lengths


def _select(arguments: Sequence[Any], k: int, **options: Any) -> torch.Tensor:
    """Only slots, as the peer writes."""
    slots = torch.empty(len(arguments[0]), k, dtype=torch.int32, device="cuda")
    bridge.select_dense(*arguments, k=k, out=pk.Selection(None, slots), **options)
    return slots


def _check(x: Any, name: str, got: torch.Tensor, *, is_paged: bool) -> bool:
    """Some rows are scored by the gathering scorer, whose scores are in turn sampled against the reference."""
    rows = torch.arange(0, len(got), len(got) // _SAMPLED_ROWS or 1, device="cuda")
    lines = x.table.pages[x.requests[rows]]
    slots = (lines[..., None] * PAGE + torch.arange(PAGE, dtype=torch.int32, device="cuda")).flatten(1)
    q = x.q.view(torch.uint8)[rows].view(x.q.dtype)
    some = q, x.weights[rows], x.cache, pk.TokenTable(slots), x.lengths[rows]
    scores = bridge.index_scores(*some)
    blocks = (torch.rand(len(rows), _SAMPLED_BLOCKS, device="cuda") * (x.lengths[rows, None] // 8)).int()
    want = bridge.index_scores(*some, candidates=blocks, implementation="xla").nan_to_num(neginf=0)
    error = (checks.compact(scores, blocks).nan_to_num(neginf=0) - want).abs()
    positions = checks.stable_top_k(scores, got.shape[1]).long()
    picks = slots.gather(1, positions.clamp_min(0)) if is_paged else positions + x.starts[rows, None]
    picks = picks.where(positions >= 0, -1).int()
    is_right = torch.equal(got[rows], picks) if name.startswith("ours") else checks.mostly_shared(got[rows], picks)
    return is_right and bool((error <= _FP8_PRODUCTS * want.abs().amax(1, keepdim=True)).all())


def _task(heads: int, contexts: Sequence[int], counts: Sequence[int], k: int, calls: dict[str, Call]) -> Task:
    def check(x: Any, name: str, got: torch.Tensor) -> bool:
        return _check(x, name, got, is_paged=not hasattr(x, "starts") or name == "ours")

    pairs = sum(n * (context - (n - 1) / 2) for context, n in zip(contexts, counts, strict=True))
    return Task(132 * sum(contexts) + sum(counts) * (132 * heads + 4 * k), calls, check, flops=2 * 128 * heads * pairs)


def _decode(heads: int, drafts: int, contexts: Sequence[int]) -> Case:
    counts = [drafts] * len(contexts)

    def make() -> SimpleNamespace:
        x = inputs.layer(heads, contexts, counts, max(CAPACITY, *contexts))
        if peers.can_run(PEER):
            x.plan, x.row_pages, gemm = peers.plan(x.lengths), x.table.pages[x.requests], peers.deep_gemm()
            each = 2 - drafts % 2  # On Hopper it takes no more rows of a request at once.
            x.by_request = x.q.view(-1, each, heads, 128), x.lengths.view(-1, each), x.row_pages[::each].contiguous()
            x.schedule = gemm.get_paged_mqa_logits_metadata(x.by_request[1], PAGE, gemm.get_num_sms())
        return x

    def logits(x: Any) -> Any:
        (q, lengths, pages), cache = x.by_request, x.cache.pages.view(-1, PAGE, 1, 132)
        return peers.deep_gemm().fp8_paged_mqa_logits(q, cache, x.weights, lengths, pages, x.schedule, CAPACITY)

    def task(k: int) -> Task:
        calls: dict[str, Call] = {
            "ours": lambda x: _select(_arguments(x), k, rows_per_request=drafts),
            PEER: lambda x: peers.top_k_v2(logits(x), x.lengths, k, x.plan, x.row_pages),
            _OTHER_PEER: lambda x: peers.module("deep_select").topk_page_transform(
                logits(x), k, page_table=x.row_pages, page_size=PAGE, end=x.lengths
            ),
        }
        return _task(heads, contexts, counts, k, calls)

    return make, {f"k = {k}": task(k) for k in KS}


def decode(heads: int, drafts: int, requests: int, context: int) -> Case:
    return _decode(heads, drafts, [context] * requests)


def _uneven(count: int, least: int, most: int) -> list[int]:
    """Spread evenly in their logarithm."""
    draw = random.Random(count)
    return [int(least * (most / least) ** draw.random()) for _ in range(count)]


def ragged_decode(heads: int, drafts: int, requests: int, longest: int) -> Case:
    return _decode(heads, drafts, _uneven(requests, 500, longest))


def _prefill(heads: int, contexts: Sequence[int], counts: Sequence[int], *, by_span_too: bool) -> Case:
    def make() -> SimpleNamespace:
        x = inputs.layer(heads, contexts, counts, max(contexts))
        x.keys, x.starts = inputs.gathered(x, contexts)
        x.ends = x.starts + x.lengths
        return x

    def peer(x: Any, k: int) -> torch.Tensor:
        logits = peers.deep_gemm().fp8_mqa_logits(x.q, x.keys, x.weights, x.starts, x.ends)
        out = torch.empty(len(logits), k, dtype=torch.int32, device="cuda")
        top_k = peers.module("dsv4.topk").topk_transform_ragged_v2
        top_k(logits, x.lengths, out_offsets=x.starts, out_indices=out, row_starts=x.starts)
        return out

    def by_span(x: Any, k: int) -> torch.Tensor:
        arguments = x.q, x.weights, pk.Keys(*x.keys), pk.Span(x.starts, max(contexts)), x.lengths
        return _select(arguments, k, row_starts=x.row_starts)

    def task(k: int) -> Task:
        calls: dict[str, Call] = {
            "ours": lambda x: _select(_arguments(x), k, row_starts=x.row_starts),
            PEER: lambda x: peer(x, k),
        }
        if by_span_too and k == max(KS):
            calls["ours, span"] = lambda x: by_span(x, k)
        return _task(heads, contexts, counts, k, calls)

    return make, {f"k = {k}": task(k) for k in KS}


def prefill(heads: int, context: int, rows: int = 4096) -> Case:
    return _prefill(heads, [context], [rows], by_span_too=True)


def ragged_prefill(heads: int, requests: int, longest: int) -> Case:
    """About 4,096 rows, in chunks of uneven length."""
    shares, prefixes = _uneven(requests, 1, 100), reversed(_uneven(requests, 500, longest))
    counts = [-(-4096 * share // sum(shares)) for share in shares]
    contexts = [prefix + count for prefix, count in zip(prefixes, counts, strict=True)]
    return _prefill(heads, contexts, counts, by_span_too=False)
