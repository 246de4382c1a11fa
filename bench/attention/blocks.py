"""MiniMax-M3's attention over 16 blocks a row, beside SGLang's Triton kernels. A KV head has 16 heads of q."""

import functools
from types import SimpleNamespace
from typing import Any

import torch

import pallas_kernels as pk
from bench import peers
from bench.blocks.cases import BLOCK, DTYPES, K
from bench.task import Call, Case, Task
from pallas_kernels import bridge

_GROUP = 16


def _make(keys: str, kv_heads: int, requests: int, each: int, context: int) -> SimpleNamespace:
    """A row's own block is among its random ones, as the model has it."""
    x, rows, count = SimpleNamespace(each=each), requests * each, -(-context // BLOCK)
    with torch.device("cuda"):
        pages = torch.randperm(requests * count, dtype=torch.int32).view(requests, count)
        x.slots, row = (pages[..., None] * BLOCK + torch.arange(BLOCK)).flatten(1).int(), torch.arange(rows)
        x.requests, x.lengths = row // each, (context - each + 1 + row % each).int()
        x.k, x.v = torch.randn(2, x.slots.numel(), kv_heads, 128, dtype=torch.bfloat16).to(DTYPES[keys])
        x.q, last = torch.randn(rows, kv_heads * _GROUP, 128, dtype=torch.bfloat16), (x.lengths[:, None] - 1) // BLOCK
        draws = torch.rand(kv_heads, rows, count).where(torch.arange(count) < last, 2 * (torch.arange(count) == last))
        x.blocks = draws.topk(K).indices.sort().values.int()
        x.starts, x.first = (torch.arange(requests + 1) * each).int(), x.lengths[::each] - 1
        x.lines, x.ends = x.requests[::each].contiguous(), x.first + each
    return x


def _ours(x: SimpleNamespace, rows: slice = slice(None), **options: Any) -> Any:
    table = pk.TokenTable(x.slots, x.requests[rows])
    return bridge.block_attention(x.q[rows], x.k, x.v, table, x.lengths[rows], x.blocks[:, rows], **options)


def _peer_decode(x: SimpleNamespace) -> Any:
    return peers.module("minimax_sparse.decode.topk_sparse").flash_decode_with_gqa_share_sparse(
        x.q, None, x.k, x.v, x.slots, x.lengths, x.requests, BLOCK, x.blocks, page_size=BLOCK
    )


def _peer_prefill(x: SimpleNamespace) -> Any:
    return peers.module("minimax_sparse.prefill.topk_sparse").flash_prefill_with_gqa_share_sparse(
        x.q, x.k, x.v, None, x.slots, x.lines, x.blocks, 1, BLOCK, x.starts, x.ends, x.first, x.each,
        cu_seqblocks_q=x.starts, max_seqblock_q=x.each,
    )  # fmt: skip


def _check(x: SimpleNamespace, name: str, got: torch.Tensor) -> bool:
    want = _ours(x, slice(-8, None), implementation="xla").float()
    return bool((got[-8:] - want).norm() < 0.01 * want.norm())


def _case(name: str, peer: Call, keys: str, kv_heads: int, requests: int, each: int, context: int) -> Case:
    keys_read = requests * min(each * K * BLOCK, context)
    least_bytes = kv_heads * (keys_read * 256 * DTYPES[keys].itemsize + requests * each * _GROUP * 512)
    task = Task(least_bytes, {"ours": _ours, "sglang, Triton": peer}, _check)
    return functools.partial(_make, keys, kv_heads, requests, each, context), {name: task}


def decode(keys: str, kv_heads: int, batch: int) -> Case:
    return _case("block attention", _peer_decode, keys, kv_heads, batch, 1, 8003)


def prefill(keys: str, kv_heads: int) -> Case:
    return _case("block prefill", _peer_prefill, keys, kv_heads, 1, 4096, 32768)
