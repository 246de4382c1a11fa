"""Random inputs of either family, in SGLang's layouts. A gated delta net has Qwen's heads on one of a few ranks."""

import random
from types import SimpleNamespace
from typing import Any

import torch

import pallas_kernels as pk
from bench.kda.inputs import LOWER_BOUND

_KEY_HEADS = {8: 4, 12: 4, 16: 8, 32: 16, 64: 16}
_RING_LENGTH = 16
_BF16, _F32 = torch.bfloat16, torch.float32


def key_heads(family: str, heads: int) -> int:
    return heads if family == "kda" else _KEY_HEADS[heads]


def _normal(dtype: torch.dtype, *shape: int, std: float = 1) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="cuda").normal_(std=std)


def layer(family: str, dtype: str, heads: int, requests: int, *lead: int) -> SimpleNamespace:
    """Shuffled slots, but for 0, which SGLang keeps for padding. `given` has the arguments that every phase takes."""
    is_kda, keys = family == "kda", key_heads(family, heads)
    channels, each, kind = (2 * keys + heads) * 128, [128] * is_kda, _F32 if is_kda else _BF16
    bias = _normal(kind, heads, *each).flatten() - 3
    x = SimpleNamespace(family=family, keys=keys, heads=heads, channels=channels, each=each)
    x.window = (3, channels) if is_kda else (channels, 3)
    x.qkv, x.gate, x.beta = (_normal(_BF16, *lead, *shape) for shape in ([channels], [heads, *each], [heads]))
    x.weights = pk.KdaWeights(_normal(kind, channels, 4, std=0.5), _normal(_F32, heads, std=0.3), bias)
    matrices = _normal(getattr(torch, dtype), requests + 1, heads, 128, 128, std=0.1)
    x.state = pk.KdaState(matrices, _normal(_BF16, requests + 1, *x.window))
    x.slots = 1 + torch.randperm(requests, device="cuda").int()
    x.bound = dict(lower_bound=LOWER_BOUND) if is_kda else {}
    return x


def given(x: SimpleNamespace) -> tuple[Any, ...]:
    return x.qkv, x.gate, x.beta, x.weights, x.state, x.slots


def add_scratch(x: SimpleNamespace, *, has_ring: bool, slides: bool) -> None:
    """Snapshots, and if asked a ring with the same windows."""
    (requests, tokens), rows = x.qkv.shape[:2], len(x.state.conv)
    windows = _normal(_BF16, rows, tokens, *x.window)
    if slides:
        windows = _normal(_BF16, rows, x.channels, tokens + 2).unfold(2, 3, 1).transpose(1, 2)
    x.snapshots = pk.KdaSnapshots(x.state.recurrent.new_zeros(rows, tokens, x.heads, 128, 128), windows)
    x.scratch, length = x.snapshots, max(_RING_LENGTH, tokens)
    if has_ring:
        k, v = (_normal(_BF16, rows, heads, length, 128) for heads in (x.keys, x.heads))
        scalars = rows, x.heads, length
        x.scratch = pk.KdaRing(k, v, _normal(_F32, *scalars, *x.each), _normal(_F32, *scalars), windows)
        shapes = dict(u=[128], k=[128], g=[])
        x.tuples = {name: _normal(_F32, rows, tokens, x.heads, *each) for name, each in shapes.items()}
    x.rows = torch.arange(requests, dtype=torch.int32, device="cuda")
    x.token_offsets = torch.arange(requests + 1, dtype=torch.int32, device="cuda") * tokens


def _likeliest_tree(draw: random.Random, nodes: int) -> list[int]:
    """The parents of the likeliest nodes, level by level, as EAGLE drafts them: five deep, from four guesses each."""
    chances: dict[tuple[int, ...], float] = {(): 1}
    kept: list[tuple[int, ...]] = []
    while len(kept) < nodes:
        kept.append(path := max(chances, key=chances.__getitem__))
        left = chances.pop(path)
        for guess in range(4 if len(path) < 5 else 0):
            left -= chances.setdefault((*path, guess), left * draw.uniform(0.4, 0.9))
    kept.sort(key=len)
    return [kept.index(path[:-1]) if path else -1 for path in kept]


def add_trees(x: SimpleNamespace) -> None:
    """With SGLang's tables too. The last node is accepted, which is the deepest."""
    (requests, nodes), draw = x.qkv.shape[:2], random.Random(0)
    trees = [_likeliest_tree(draw, nodes) for _ in range(requests)]

    def first_after(tree: list[int], node: int, parent: int) -> int:
        return next((i for i in range(node + 1, nodes) if tree[i] == parent), -1)

    with torch.device("cuda"):
        x.parents, x.found_parents = torch.tensor(trees), torch.tensor(trees)
        x.children = torch.tensor([[first_after(tree, i, i) for i in range(nodes)] for tree in trees])
        x.siblings = torch.tensor([[first_after(tree, i, parent) for i, parent in enumerate(tree)] for tree in trees])
        x.accepted, x.last_steps = (torch.full((requests,), n, dtype=torch.int32) for n in (nodes, nodes - 1))
