"""Keys and queries as a model makes them. The scorers' speed depends on how far a key's four scales lie apart."""

import functools

import torch

import pallas_kernels as pk
from pallas_kernels import bridge

PAGE = 64
USUAL_OUTLIERS = 4
"""How many times the others' size the norm gives its few outlier channels."""
_OUTLIER_CHANNELS = [5, 40, 77]
_STOCK_PAGES, _ANGLES = 2**14, 4096
_GRID = 0, 0.5, 1, 1.5, 2, 3, 4, 6


def _rope(tokens: int) -> pk.Rope[torch.Tensor]:
    turns = torch.polar(torch.ones(_ANGLES, 32, device="cuda"), 7 * torch.rand(_ANGLES, 32, device="cuda"))
    return pk.Rope(torch.view_as_real(turns).flatten(1), torch.randint(_ANGLES, (tokens,), device="cuda"))


@functools.cache
def stock(outliers: int) -> torch.Tensor:
    """Pages of normal vectors that the writer has normed, turned and quantised. No request needs more."""
    count = _STOCK_PAGES * PAGE
    with torch.device("cuda"):
        weight = 1 + 0.1 * torch.randn(128)
        weight[_OUTLIER_CHANNELS] *= outliers
        cache, slots = torch.empty(_STOCK_PAGES, 68 * PAGE, dtype=torch.uint8), torch.arange(count)
        keys, norm = torch.randn(count, 128, dtype=torch.bfloat16), pk.RmsNorm(weight.bfloat16())
    return bridge.store_fp4_keys(cache, keys, slots, rope=_rope(count), norm=norm, distinct=True)


def widened(payloads: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """FP4 vectors as bfloat16 `[vectors, 128]`, by torch alone."""
    payloads, scales = payloads.reshape(-1, 4, 16), scales.reshape(-1, 4, 1)
    grid = torch.tensor([*_GRID, *(-x for x in _GRID)], dtype=torch.bfloat16, device=payloads.device)
    codes = torch.stack([payloads & 15, payloads >> 4], -1).flatten(2)
    return (grid[codes.int()] * torch.exp2(scales - 127.0).bfloat16()).flatten(1)


def values(pages: torch.Tensor) -> torch.Tensor:
    """The pages' keys, in order."""
    return widened(pages[:, : 64 * PAGE], pages[:, 64 * PAGE :])


@functools.cache
def stock_in_fp8(outliers: int) -> torch.Tensor:
    """The same values in DeepGEMM's pages, with scales of 1."""
    parts = [values(pages).to(torch.float8_e4m3fn).view(len(pages), -1) for pages in stock(outliers).split(2048)]
    ones = torch.ones(_STOCK_PAGES, PAGE, device="cuda")
    return torch.cat([torch.cat(parts).view(torch.uint8), ones.view(torch.uint8)], 1)


def queries(rows: int, heads: int) -> tuple[torch.Tensor, torch.Tensor]:
    """With their weights."""
    q, weights = (torch.randn(rows, heads, *last, dtype=torch.bfloat16, device="cuda") for last in ([128], []))
    return bridge.prepare_fp4_queries(q, weights, rope=_rope(rows), weight_scale=0.1)
