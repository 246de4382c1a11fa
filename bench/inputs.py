"""Random inputs on the GPU, laid out as an engine holds them."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

import pallas_kernels as pk
from bench import keys
from pallas_kernels.gpu.pytree import pytree

PAGE, CAPACITY, K, CANDIDATES = keys.PAGE, 262144, 512, 2048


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
    fp8_cache: Any = None
    """The same keys for DeepGEMM, if they were asked for."""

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
        q, weights = keys.queries(*self.weights.shape)
        return dataclasses.replace(self, q=q, weights=weights)


def layer(
    heads: int,
    contexts: Sequence[int],
    rows_each: int = 1,
    ratio: int = 1,
    capacity: int = CAPACITY,
    *,
    outliers: int = keys.USUAL_OUTLIERS,
    in_fp8_too: bool = False,
) -> Layer:
    """Shuffled pages of `keys`. A request's rows see one key more each, and its last sees them all."""
    stock = keys.stock(outliers)
    with torch.device("cuda"):
        lengths = torch.tensor(contexts, dtype=torch.int32) // ratio
        used = torch.arange(capacity // ratio // PAGE) * PAGE < lengths[:, None]
        places = torch.randperm(sum(-(-(context // ratio) // PAGE) for context in contexts), dtype=torch.int32)
        contents = (places.argsort() + torch.randint(len(stock), ())) % len(stock)
        pages = torch.zeros(used.shape, dtype=torch.int32).masked_scatter(used, places)
        slots = (pages[..., None] * PAGE * ratio + torch.arange(PAGE * ratio, dtype=torch.int32)).flatten(1)
        row = torch.arange(len(contexts) * rows_each)
    requests = row // rows_each
    return Layer(
        *keys.queries(len(row), heads),
        _gather(stock, contents),
        pk.PageTable(pages, PAGE, requests, ratio),
        pk.TokenTable(slots, requests, ratio),
        pages[requests],
        (lengths[requests] - (rows_each - 1 - row % rows_each)).int(),
        _gather(keys.stock_in_fp8(outliers), contents) if in_fp8_too else None,
    )


def _gather(stock: torch.Tensor, pages: torch.Tensor) -> torch.Tensor:
    return stock.view(torch.int64)[pages].view(torch.uint8)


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
    if kind == "masked":  # Fewer are left than any k, so the cut is among the masked.
        return normal.masked_fill(torch.rand_like(normal) > 40 / length, -torch.inf)
    if kind == "relu":  # Likewise among the zeros.
        return (normal - normal[0].topk(40).values[-1]).relu()
    if kind == "rising":
        return torch.linspace(512, 2560, length, device="cuda").repeat(rows, 1)
    return torch.full_like(normal, 0.1) if kind == "equal" else normal
