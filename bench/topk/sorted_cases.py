"""The drop-ins beside their originals and FlashInfer. All give values and indices, the best first."""

import importlib
from typing import Any

import jax
import torch

from bench.task import Call, Case, Task
from pallas_kernels import bridge, drop_in

SHAPES = {
    "sampling": [(1, 151936, 50), (64, 151936, 50), (7, 50257, 40), (64, 128256, 1000)],
    "retrieval": [(256, 100000, 10), (16, 10**6, 100), (1, 10**7, 100), (4, 10**7, 1000)],
    "beam search": [(8, 4 * 32000, 8), (32, 5 * 50257, 10)],
    "routing": [(32768, 256, 8), (64, 256, 8), (4097, 160, 6)],
}
"""Rows, width and `k`."""
_WIDEST_FOR_FLASHINFER = 2**21
"""CUB's limit. Its other back end waits for CTAs that hold a whole row in shared memory, which 10^7 scores overfill."""
_MOST_K_WITHOUT_SORT = 16
"""Up to here XLA has a kernel for wide rows."""


def _flashinfer(x: torch.Tensor, k: int, **options: bool) -> Any:
    return importlib.import_module("flashinfer").top_k(x, k, **options)


def _then_sorted(values: torch.Tensor, indices: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    values, order = values.sort(descending=True)
    return values, indices.gather(1, order)


def top_k(use: str, rows: int, width: int, k: int) -> Case:
    def check(x: torch.Tensor, name: str, got: tuple[torch.Tensor, torch.Tensor]) -> bool:
        values, indices = got[0], got[1].long()
        want = x.sort(descending=True, stable=True)
        is_best = torch.equal(values, want.values[:, :k]) and torch.equal(values, x.gather(1, indices))
        return is_best and (not name.startswith("ours") or torch.equal(indices, want.indices[:, :k]))

    graphed: dict[str, Call] = {
        "ours": lambda x: bridge.drop_in.topk(x, k),
        "torch": lambda x: torch.topk(x, k),
    }
    if width <= _WIDEST_FOR_FLASHINFER:
        graphed["FlashInfer"] = lambda x: _flashinfer(x, k, sorted=True)
        graphed["FlashInfer, deterministic"] = lambda x: _flashinfer(x, k, sorted=True, deterministic=True)
        # It uses CUB, often its fastest back end, only if it need not sort.
        graphed["FlashInfer, then sorted"] = lambda x: _then_sorted(*_flashinfer(x, k))
    jitted: dict[str, Call] = {"ours, jax": lambda x: drop_in.top_k(x, k), "xla": lambda x: jax.lax.top_k(x, k)}
    task = Task(rows * (4 * width + 12 * k), graphed, check, jitted, xla_sorts=k > _MOST_K_WITHOUT_SORT)
    return lambda: torch.randn(rows, width, device="cuda"), {"sorted top-k": task}
