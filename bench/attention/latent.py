"""Latent attention over 2,048 random slots a row, beside FlashMLA and SGLang's Triton kernel.

FlashMLA needs 64 heads or 128. Its queries are padded free of charge, and its schedule is made once.
"""

import functools
import importlib
from types import SimpleNamespace
from typing import Any

import torch

from bench import peers
from bench.task import Call, Case, Task
from pallas_kernels import bridge

SELECTED, SCALE = 2048, 192**-0.5
_PAGE, _PEER_HEADS = 64, 64
_BYTES = dict(bf16=1152, fp8=656)


def _make(cache: str, heads: int, requests: int, each: int, context: int) -> SimpleNamespace:
    with torch.device("cuda"):
        rows, values = requests * each, torch.randn(requests * context, 576, dtype=torch.bfloat16)
        if cache == "fp8":
            scales = values[:, :512].unflatten(1, (4, 128)).abs().amax(2).float() / 448
            codes = (values[:, :512].unflatten(1, (4, 128)) / scales[..., None]).to(torch.float8_e4m3fn)
            values = torch.cat([x.flatten(1).view(torch.uint8) for x in (codes, scales, values[:, 512:])], 1)
        picks = torch.rand(rows, context, dtype=torch.float16).topk(SELECTED, sorted=False).indices.sort().values
        slots = (picks + torch.arange(rows)[:, None] // each * context).int()
        padded = torch.randn(rows, max(heads, _PEER_HEADS), 576, dtype=torch.bfloat16)
    return SimpleNamespace(q=padded[:, :heads], padded=padded, cache=values[:, None], slots=slots)


def _ours(x: SimpleNamespace) -> Any:
    return bridge.sparse_attention(x.q, x.cache, x.slots, scale=SCALE)


def _flash_mla(schedule: list[Any], x: SimpleNamespace) -> Any:
    """With its older kernels, as in SGLang: the newer take no RoPE."""
    library, slots = importlib.import_module("flash_mla"), x.slots[:, None]
    if x.cache.dtype == torch.bfloat16:
        return library.flash_mla_sparse_fwd(x.padded, x.cache, slots, SCALE, use_legacy=True)[0][:, : x.q.shape[1]]
    schedule += [] if schedule else [library.get_mla_metadata()[0]]
    return library.flash_mla_with_kvcache(
        x.padded[:, None], x.cache.view(-1, _PAGE, 1, 656).view(torch.float8_e4m3fn), None, None, 512, schedule[0],
        softmax_scale=SCALE, is_fp8_kvcache=True, indices=slots, use_legacy=True,
    )[0][:, 0, : x.q.shape[1]]  # fmt: skip


def _triton(workspace: list[Any], x: SimpleNamespace) -> Any:
    keys = x.cache if x.cache.dtype == torch.bfloat16 else x.cache.view(torch.float8_e4m3fn)
    return peers.module("dsa.triton_sparse_mla_decode").triton_sparse_mla_decode_splitk(
        x.q[..., :512], x.q[..., 512:], keys, x.slots[:, None], SCALE, workspace=workspace
    )


def error(x: SimpleNamespace, got: torch.Tensor) -> float:
    """Against float64, in norm, over the last few rows."""
    keys = x.cache[x.slots[-8:], 0]
    if keys.dtype == torch.uint8:
        codes, scales, rope = (y.contiguous() for y in keys.split([512, 16, 128], 2))
        latent = codes.view(torch.float8_e4m3fn).double() * scales.view(torch.float32).repeat_interleave(128, 2)
        keys = torch.cat([latent, rope.view(torch.bfloat16)], 2)
    want = (SCALE * x.q[-8:].double() @ keys.double().mT).softmax(2) @ keys[..., :512].double()
    return float((got.reshape(len(x.q), -1, 512)[-8:] - want).norm() / want.norm())


def _case(name: str, cache: str, heads: int, requests: int, each: int, context: int, others: dict[str, Call]) -> Case:
    rows = requests * each
    least_bytes = min(rows * SELECTED, requests * context) * _BYTES[cache] + rows * heads * 2 * (576 + 512)
    calls: dict[str, Call] = {"ours": _ours, "FlashMLA": functools.partial(_flash_mla, []), **others}
    task = Task(least_bytes, calls, lambda x, _, got: error(x, got) < 0.01)
    return functools.partial(_make, cache, heads, requests, each, context), {name: task}


def decode(cache: str, heads: int, batch: int) -> Case:
    """The Triton kernel does not compile for much work."""
    others: dict[str, Call] = {"sglang, Triton": functools.partial(_triton, [])} if heads * batch <= 512 else {}
    return _case(f"{'few' if heads <= 32 else 'many'} heads", cache, heads, batch, 1, 8192, others)


def prefill(heads: int, rows: int = 4096) -> Case:
    return _case("latent prefill", "bf16", heads, 1, rows, 32768, {})
