"""DeepGEMM's two FP8 logits functions."""

import math

import torch
from torch import Tensor

from pallas_kernels import checks
from pallas_kernels.bridge import api
from pallas_kernels.records import Fp8Cache, Keys, PageTable, Span
from pallas_kernels.scoring.context import BLOCK
from pallas_kernels.scoring.format import SCALE_BYTES
from pallas_kernels.scoring.op import MAX_HEADS
from pallas_kernels.scoring.vectors import HEAD_DIM

_PITCH = 256
"""DeepGEMM's rows are a multiple of this many scores apart, and engines' top-k kernels rely on that."""


def _require_axes(**tensors: tuple[object, int]) -> None:
    for name, (x, axes) in tensors.items():
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} must be a torch tensor, got {type(x).__name__}")
        if x.ndim != axes:
            raise ValueError(f"{name} must have {axes} axes, got {list(x.shape)}")


def _applies(q: Tensor, width: int) -> bool:
    return q.shape[-2] <= MAX_HEADS and q.shape[-1] == HEAD_DIM and 0 < width <= checks.MAX_WIDTH


def _logits(like: Tensor, rows: int, width: int) -> Tensor:
    return like.new_empty(rows, -(-width // _PITCH) * _PITCH, dtype=torch.float32)


def _in_torch(q: Tensor, weights: Tensor, keys: Tensor, scales: Tensor) -> Tensor:
    """`[..., rows, keys]`, a head at a time."""
    keys, total = keys.float().mT, q.new_zeros(*q.shape[:-2], keys.shape[-2], dtype=torch.float32)
    for head, weight in zip(q.float().unbind(-2), weights.unbind(-1), strict=True):
        total += (head @ keys).relu_() * weight[..., None]
    return total * scales[..., None, :]


def fp8_paged_mqa_logits(
    q: Tensor,
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    schedule_meta: object,
    max_context_len: int,
    clean_logits: bool = False,
    indices: object = None,
) -> Tensor:
    """DeepGEMM's function of this name: float32 `[requests * T, max_context_len]`, as `index_scores` defines them.

    Args:
        q: float8_e4m3fn `[requests, T, heads, 128]`.
        kv_cache: uint8 `[pages, P, 1, 132]`, laid out as an `Fp8Cache` is.
        weights: `[requests * T, heads]`.
        context_lens: `[requests, T]`; or `[requests]`, of each request's last row.
        block_table: `[requests, pages a request]`.
        schedule_meta: Ignored, like `indices`. The kernel shares the work out for itself.
        clean_logits: Write -inf past each length. Otherwise those columns are undefined.
    """
    _require_axes(q=(q, 4), kv_cache=(kv_cache, 4), weights=(weights, 2), block_table=(block_table, 2))
    (requests, each), size = q.shape[:2], kv_cache.shape[1]
    pages = block_table[:, : -(-checks.integer("max_context_len", max_context_len, 0, 2**31 - 1) // size)]
    if context_lens.ndim == 1 and each > 1:
        context_lens = context_lens[:, None] + torch.arange(1 - each, 1, device=q.device)
    logits = _logits(q, requests * each, max(max_context_len, width := pages.shape[1] * size))
    if clean_logits and width < max_context_len:
        logits[:, width:] = -math.inf
    if _applies(q, width) and size % BLOCK == 0:
        lines = None if each == 1 else torch.arange(requests * each, device=q.device) // each
        given = q.flatten(0, 1), weights, Fp8Cache(kv_cache), PageTable(pages, size, lines), context_lens
        api.index_scores(*given, fill=clean_logits, rows_per_request=each, out=logits[:, :width])
    else:
        held = kv_cache.flatten(1)[pages.clamp(0, len(kv_cache) - 1)]
        keys, scales = held.split([size * q.shape[-1], size * SCALE_BYTES], -1)
        keys = keys.reshape(requests, width, q.shape[-1]).view(torch.float8_e4m3fn)
        scores = _in_torch(q, weights.unflatten(0, (requests, each)), keys, scales.flatten(1).view(torch.float32))
        visible = torch.arange(width, device=q.device) < context_lens.reshape(-1, 1)
        logits[:, :width] = scores.flatten(0, 1).where(visible, -math.inf)
    return logits[:, :max_context_len]


def _row_starts(starts: Tensor) -> Tensor:
    """Rows that start at one key are a request. Only the device knows how many there are, so the rest are empty."""
    requests = (starts != starts.roll(1)).cumsum(0)
    return torch.searchsorted(requests - requests[:1], torch.arange(len(starts) + 1, device=starts.device))


def fp8_mqa_logits(
    q: Tensor,
    kv: tuple[Tensor, Tensor],
    weights: Tensor,
    ks: Tensor,
    ke: Tensor,
    clean_logits: bool = False,
    max_seqlen_k: int = 0,
) -> Tensor:
    """DeepGEMM's function of this name: float32 `[rows, K]`, of which row `r` has the columns `ks[r] <= j < ke[r]`.

    Args:
        q: float8_e4m3fn `[rows, heads, 128]`.
        kv: float8_e4m3fn `[K, 128]` and float32 `[K]`.
        weights: `[rows, heads]`.
        clean_logits: Write -inf in the other columns, which are otherwise undefined.
        max_seqlen_k: Unless 0, the result is this wide, and each row's scores begin at column 0.
    """
    checks.pair("kv", tuple(kv), "(keys, scales)")
    _require_axes(q=(q, 3), weights=(weights, 2), ks=(ks, 1), ke=(ke, 1), **{"kv[0]": (kv[0], 2), "kv[1]": (kv[1], 1)})
    held = len(kv[0])
    width, ks = checks.integer("max_seqlen_k", max_seqlen_k, 0, 2**31 - 1) or held, ks.clamp_min(0)
    logits = _logits(q, len(q), width)[:, :width]
    if not held:
        return logits.fill_(-math.inf)
    if _applies(q, width):
        given = q, weights, Keys(*kv), Span(ks, width), ke.clamp_min(0) - ks
        starts = None if max_seqlen_k else ks
        return api.index_scores(*given, starts=starts, fill=clean_logits, row_starts=_row_starts(ks), out=logits)
    columns = torch.arange(width, device=q.device).expand(len(q), -1) + (ks[:, None] if max_seqlen_k else 0)
    visible = (ks[:, None] <= columns) & (columns < ke[:, None].clamp_max(held))
    return logits.copy_(_in_torch(q, weights, *kv).gather(1, columns.clamp_max(held - 1)).where(visible, -math.inf))
