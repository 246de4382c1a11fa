"""Checks of the answers that are about to be timed."""

import functools
import math
from typing import Any

import jax
import torch

from bench.inputs import CANDIDATES, K, Layer
from pallas_kernels import bridge


def stable_top_k(values: torch.Tensor, k: int) -> torch.Tensor:
    """By a stable sort; -inf counts as absent."""
    best = values.sort(descending=True, stable=True)
    picks = torch.where(best.values[:, :k] > -math.inf, best.indices[:, :k], 2**30).sort().values
    return torch.where(picks < 2**30, picks, -1).int()


def same_values(values: torch.Tensor, picks: torch.Tensor) -> bool:
    """For peers, which may order and break ties as they like."""
    distinct = bool((picks.sort().values.diff() > 0).all())
    chosen = values.gather(1, picks.long()).sort(descending=True).values
    return distinct and torch.equal(chosen, values.topk(picks.shape[1]).values)


def nearly_all_equal(got: torch.Tensor, want: torch.Tensor) -> bool:
    """Where `want` is finite. Another order of summation may change the last bit of a few scores."""
    return bool((got == want)[want.isfinite()].float().mean() >= 0.999)


def mostly_shared(got: torch.Tensor, want: torch.Tensor) -> bool:
    """For a peer's selection, which may differ among the ties at the cut."""
    apart = torch.arange(len(got), device=got.device)[:, None] << 32
    return bool(torch.isin(got + apart, want + apart).float().mean() >= 0.9)


def compact(scores: torch.Tensor, blocks: torch.Tensor) -> torch.Tensor:
    """The candidates' columns of dense scores."""
    picked = scores.view(len(scores), -1, 8).gather(1, blocks.clamp(min=0).long()[..., None].expand(-1, -1, 8))
    return picked.masked_fill(blocks[..., None] < 0, -math.inf).flatten(1)


def dense_scores(x: Layer) -> torch.Tensor:
    """Our scores, once a sample of them has matched the XLA reference."""
    scores = bridge.fp4_scores(*x.arguments())
    sample = (torch.rand(len(scores), 512, device="cuda") * (x.lengths[:, None] // 8)).int()
    want = bridge.fp4_scores(*x.arguments(), candidates=sample, implementation="xla")
    if not nearly_all_equal(compact(scores, sample), want):
        raise AssertionError("the scores differ from the reference")
    return scores


def slots(x: Layer, scores: torch.Tensor, blocks: torch.Tensor | None = None, k: int = K) -> torch.Tensor:
    """What a layer must select, given its scores."""
    if blocks is not None:
        listed = torch.zeros(len(scores), x.capacity // 8 + 1, dtype=torch.bool, device="cuda")
        listed.scatter_(1, blocks.long() + 1, True)
        scores = scores.masked_fill(~listed[:, 1:].repeat_interleave(8, 1), -math.inf)
    positions, table = stable_top_k(scores, k).long(), x.tokens
    return torch.where(positions >= 0, table.slots[x.requests[:, None], positions * table.ratio] // table.ratio, -1)


def published(x: Layer, scores: torch.Tensor) -> torch.Tensor:
    maxima = scores.view(len(scores), -1, 8).amax(2)
    return stable_top_k(maxima.scatter(1, (x.lengths[:, None].long() - 1) // 8, math.inf), CANDIDATES)


def differing(got: torch.Tensor, want: torch.Tensor) -> float:
    """The share of elements that have other bits."""
    bits = getattr(torch, f"int{8 * got.itemsize}")
    return (got.view(bits) != want.view(bits)).float().mean().item()


def close_in_norm(contender: str, got: Any, want: Any) -> bool:
    """For results of the delta rule, array by array. Peers round in other places than the reference."""
    limit = 1e-3 if contender.startswith("ours") else 1e-2
    norm = functools.partial(torch.linalg.vector_norm, dtype=torch.float32)
    pairs = zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True)
    return all(norm(a.reshape(b.shape) - b) < limit * norm(b) for a, b in pairs)
