"""FP8 keys and queries as GLM-5 makes them, in shuffled pages."""

import functools
import itertools
from collections.abc import Sequence
from types import SimpleNamespace

import torch

import pallas_kernels as pk
from bench.inputs import PAGE
from pallas_kernels import bridge

PAGE_BYTES = 132 * PAGE
_STOCK_PAGES, _ANGLES = 2**14, 16384


def rope(tokens: int, interleaved: bool = True) -> pk.LeadingRope[torch.Tensor]:
    angles, positions = 100 * torch.rand(_ANGLES, 32, device="cuda"), torch.randint(_ANGLES, (tokens,), device="cuda")
    return pk.LeadingRope(torch.cat([angles.cos(), angles.sin()], 1), positions, interleaved)


def norm() -> pk.LayerNorm[torch.Tensor]:
    return pk.LayerNorm(1 + 0.2 * torch.randn(128, device="cuda"), 0.1 * torch.randn(128, device="cuda"))


@functools.cache
def _stock() -> torch.Tensor:
    count = _STOCK_PAGES * PAGE
    with torch.device("cuda"):
        pages, keys = torch.empty(_STOCK_PAGES, PAGE_BYTES, dtype=torch.uint8), torch.randn(count, 128).bfloat16()
        slots = torch.arange(count)
    bridge.store_fp8_keys(pk.Fp8Cache(pages), keys, slots, rope=rope(count), norm=norm(), round_scale=False, fused=True)
    return pages


def layer(heads: int, contexts: Sequence[int], counts: Sequence[int], capacity: int) -> SimpleNamespace:
    """Each request has its count of rows, which see one key more each. Its last sees its whole context."""
    with torch.device("cuda"):
        ends, each = torch.tensor(contexts, dtype=torch.int32), torch.tensor(counts)
        row_starts = torch.tensor([0, *itertools.accumulate(counts)], dtype=torch.int32)
        requests = torch.arange(len(counts), dtype=torch.int32).repeat_interleave(each)
        used = torch.arange(-(-capacity // PAGE)) * PAGE < ends[:, None]
        places = torch.randperm(sum(-(-context // PAGE) for context in contexts), dtype=torch.int32)
        contents = (places.argsort() + torch.randint(_STOCK_PAGES, ())) % _STOCK_PAGES
        pages = torch.zeros(used.shape, dtype=torch.int32).masked_scatter(used, places)
        lengths = (ends[requests] + 1 + torch.arange(len(requests)) - row_starts[requests + 1]).int()
        q, weights = torch.randn(len(requests), heads, 128).bfloat16(), torch.randn(len(requests), heads)
    q, weights = bridge.prepare_fp8_queries(q, weights, weight_scale=0.01, round_scale=False)
    cache = pk.Fp8Cache(_stock().view(torch.int64)[contents].view(torch.uint8))
    table = pk.PageTable(pages, PAGE, None if max(counts) == 1 else requests)
    return SimpleNamespace(
        q=q, weights=weights, cache=cache, table=table, lengths=lengths, requests=requests, row_starts=row_starts
    )


def gathered(x: SimpleNamespace, contexts: Sequence[int]) -> tuple[tuple[torch.Tensor, torch.Tensor], torch.Tensor]:
    """All requests' values and scales, one after another, and where each row's begin."""
    lines = [line[: -(-context // PAGE)] for line, context in zip(x.table.pages, contexts, strict=True)]
    pages = x.cache.pages[torch.cat(lines).long()]
    values, scales = pages[:, : 128 * PAGE].reshape(-1, 128), pages[:, 128 * PAGE :].reshape(-1)
    starts = torch.tensor([0, *itertools.accumulate(PAGE * len(line) for line in lines)], device="cuda")
    return (values.view(torch.float8_e4m3fn), scales.view(torch.float32)), starts[x.requests].int()
