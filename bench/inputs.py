"""Random inputs on the GPU, laid out as an engine holds them."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

import pallas_kernels as pk
from pallas_kernels.gpu.pytree import pytree

PAGE, CAPACITY, K, CANDIDATES = 64, 262144, 512, 2048


@pytree
class Layer:
    """One indexer layer's inputs. Both tables describe the same slots."""

    q: Any
    weights: Any
    cache: Any
    pages: pk.PageTable[Any]
    tokens: pk.TokenTable[Any]
    row_pages: Any
    """The page table with a line per row, which SGLang's selectors take."""
    lengths: Any

    @property
    def requests(self) -> Any:
        """Each row's line of both tables."""
        return self.tokens.requests

    def arguments(self, tokens: bool = False) -> tuple[Any, Any, Any, Any, Any]:
        return self.q, self.weights, self.cache, self.tokens if tokens else self.pages, self.lengths

    @property
    def capacity(self) -> int:
        return int(self.pages.pages.shape[1] * PAGE)

    def with_new_queries(self) -> "Layer":
        return dataclasses.replace(self, q=torch.randn_like(self.q), weights=0.1 * torch.randn_like(self.weights))


def layer(heads: int, contexts: Sequence[int], rows_each: int = 1, ratio: int = 1, capacity: int = CAPACITY) -> Layer:
    """Shuffled pages of random keys with scales near 1. A request's rows see one key fewer each."""
    with torch.device("cuda"):
        keys = torch.tensor(contexts, dtype=torch.int32) // ratio
        used = torch.arange(capacity // ratio // PAGE) * PAGE < keys[:, None]
        count = sum(-(-(context // ratio) // PAGE) for context in contexts)
        cache = torch.randint(256, (count, 68 * PAGE), dtype=torch.uint8)
        cache[:, 64 * PAGE :].random_(125, 129)
        pages = torch.zeros(used.shape, dtype=torch.int32).masked_scatter(
            used, torch.randperm(count, dtype=torch.int32)
        )
        slots = (pages[..., None] * PAGE * ratio + torch.arange(PAGE * ratio, dtype=torch.int32)).flatten(1)
        row = torch.arange(len(contexts) * rows_each)
        requests = row // rows_each
        return Layer(
            torch.empty(len(row), heads, 128, dtype=torch.bfloat16),
            torch.empty(len(row), heads, dtype=torch.bfloat16),
            cache,
            pk.PageTable(pages, PAGE, requests, ratio),
            pk.TokenTable(slots, requests, ratio),
            pages[requests],
            (keys[requests] - row % rows_each).int(),
        ).with_new_queries()


def step(requests: int, context: int, capacity: int = CAPACITY) -> list[Layer]:
    """DeepSeek-V4.1's eight indexer layers: three dense at ratio 2, a source, and four consumers of its cache."""
    layers = [layer(32, [context] * requests, ratio=ratio, capacity=capacity) for ratio in (2, 2, 2, 1)]
    return layers + [layers[-1].with_new_queries() for _ in range(4)]


def random_blocks(rows: int, context: int) -> torch.Tensor:
    """Candidate lists in no order, padded with -1."""
    blocks = torch.rand(rows, context // 8, device="cuda").argsort()[:, :CANDIDATES].int()
    return torch.nn.functional.pad(blocks, (0, CANDIDATES - blocks.shape[1]), value=-1).contiguous()


def scores(rows: int, length: int, kind: str) -> torch.Tensor:
    normal = torch.randn(rows, length, device="cuda")
    if kind == "low":  # Under twenty distinct values.
        return (1 + 0.01 * normal).bfloat16().float()
    if kind == "rising":
        return torch.linspace(512, 2560, length, device="cuda").repeat(rows, 1)
    return torch.full_like(normal, 0.1) if kind == "equal" else normal
