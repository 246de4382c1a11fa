"""Random inputs of a KDA layer on the GPU, by default at Kimi-K3's sizes on one of eight ranks."""

import dataclasses
import functools
from typing import Any

import torch

import pallas_kernels as pk

HEADS, RING_LENGTH, LOWER_BOUND = 12, 16, -5.0


@dataclasses.dataclass
class Layer:
    qkv: Any
    gate: Any
    beta: Any
    weights: pk.KdaWeights
    state: pk.KdaState
    slots: Any
    scratch: Any
    norm_gate: Any
    norm: Any
    accepted: Any
    rows: Any
    last_steps: Any
    token_offsets: Any
    weights_by_tap: list[Any]
    """These four restate, in the form that SGLang takes, what our functions assume or are given."""

    @functools.cached_property
    def first_token(self) -> tuple[Any, Any, Any]:
        return self.qkv[:, 0], self.gate[:, 0], self.beta[:, 0]


def layer(dtype: str, heads: int, tokens: int, batch: int, ring: bool = False, layers: tuple[int, ...] = ()) -> Layer:
    """Shuffled slots in pools with one spare row. The scratch holds plausible values, so it can be committed."""

    def normal(dtype: torch.dtype, *shape: int, std: float = 1) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype).normal_(std=std)

    bf16, f32, stored = torch.bfloat16, torch.float32, getattr(torch, dtype)
    pool, channels = (*layers, batch + 1), 3 * heads * 128
    with torch.device("cuda"):
        windows, vectors = normal(bf16, *pool, tokens, 3, channels), (*pool, heads, RING_LENGTH, 128)
        scratch: Any
        if ring:
            k, v = normal(bf16, *vectors), normal(bf16, *vectors)
            scratch = pk.KdaRing(k, v, -torch.rand(vectors), torch.rand(vectors[:-1]), windows)
        else:
            scratch = pk.KdaSnapshots(normal(stored, *pool, tokens, heads, 128, 128, std=0.1), windows)
        conv = normal(f32, channels, 4, std=0.5)
        return Layer(
            qkv=normal(bf16, batch, tokens, channels),
            gate=normal(bf16, batch, tokens, heads, 128),
            beta=normal(bf16, batch, tokens, heads),
            weights=pk.KdaWeights(conv, normal(f32, heads, std=0.3), normal(f32, heads * 128) - 3),
            state=pk.KdaState(normal(stored, *pool, heads, 128, 128, std=0.1), normal(bf16, *pool, 3, channels)),
            slots=torch.randperm(batch + 1)[:batch].int(),
            scratch=scratch,
            norm_gate=normal(bf16, batch, tokens, heads, 128),
            norm=normal(f32, 128),
            accepted=torch.full((batch,), tokens, dtype=torch.int32),
            rows=torch.arange(batch, dtype=torch.int32),
            last_steps=torch.full((batch,), tokens - 1, dtype=torch.int32),
            token_offsets=torch.arange(batch + 1, dtype=torch.int32) * tokens,
            weights_by_tap=[*(x.T.contiguous() for x in conv.chunk(3)), torch.zeros(channels)],
        )
