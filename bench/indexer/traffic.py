"""A trace of serving traffic for the three indexer layers, from a simulated scheduler with continuous batching.

Requests arrive in waves, are prefilled in chunks that share a token budget, and then decode. As in an engine, tables
are cut to the longest live request, `k` to its length, and positions are a column of a growing array.
"""

import itertools
import random
from typing import Any, NamedTuple

import torch

import pallas_kernels as pk
from pallas_kernels import bridge

LAYERS, MOST_REQUESTS, LONGEST, CHUNK, MOST_K = 69, 256, 200_000, 4096, 2048
_PAGE, _HEADS = 64, 32


class Step(NamedTuple):
    rows: int
    longest: int
    requests: int
    """Of a prefill; 0 in decode."""


def record(seed: int, count: int = 600) -> list[Step]:
    """A sample of `count` steps of a run in which the load rises to 256 requests and falls again."""
    rng, steps = random.Random(seed), []
    for load in (1, 2, 3, 5, 9, 17, 40, 70, 130, MOST_REQUESTS, 200, 33, 12, 6, 1):
        for usual in (30, 1000, 9000, 50_000):
            prompts = [min(int(rng.lognormvariate(0, 0.7) * usual) + 1, LONGEST - 100) for _ in range(load)]
            steps += _prefill(prompts)[-20:] + _decode([(length, rng.randint(1, 40)) for length in prompts])
    return [steps[i] for i in sorted(rng.sample(range(len(steps)), count))]


def _prefill(prompts: list[int]) -> list[Step]:
    steps, rows, longest, requests = [], 0, 0, 0
    for prompt in prompts:
        done = 0
        while done < prompt:
            done += (taken := min(prompt - done, CHUNK - rows))
            rows, longest, requests = rows + taken, max(longest, done), requests + 1
            if rows == CHUNK:
                steps.append(Step(rows, longest, requests))
                rows = longest = requests = 0
    return steps + [Step(rows, longest, requests)] * bool(rows)


def _decode(requests: list[tuple[int, int]]) -> list[Step]:
    """Each has a length, and a number of tokens to generate."""
    live = ([length + i for length, wanted in requests if i <= wanted] for i in itertools.count(1))
    return [Step(len(lengths), max(lengths), 0) for lengths in itertools.takewhile(bool, live)]


def for_warming_up() -> list[Step]:
    """What an operator would pass without knowing the traffic: powers of two, in decode and prefill."""
    sizes = itertools.product((2**i for i in range(13)), (*(2**i for i in range(6, 18)), LONGEST))
    return [Step(rows, longest, n) for rows, longest in sizes for n in (0, 1) if n or rows <= MOST_REQUESTS]


class Model:
    """Its pools are shared by all layers, and hold zeros."""

    def __init__(self, device: str) -> None:
        with torch.device(device):
            self.q = torch.zeros(CHUNK, _HEADS, 128, dtype=torch.bfloat16)
            self.weights = torch.zeros(CHUNK, _HEADS, dtype=torch.bfloat16)
            self.cache = torch.zeros(8, 68 * _PAGE, dtype=torch.uint8).expand(LAYERS, -1, -1)
            self.zeros = torch.zeros(MOST_REQUESTS * LONGEST // _PAGE, dtype=torch.int32)

    def step(self, step: Step, layers: int = LAYERS) -> None:
        """Dense layers at ratio 2, a source and consumers, in turn. One round of them is the least."""
        rows, longest, requests = step

        def table(ratio: int) -> pk.PageTable:
            width = -(-longest // (_PAGE * ratio))
            return pk.PageTable(self.zeros[: MOST_REQUESTS * width].view(-1, width), _PAGE, self.zeros[:rows], ratio)

        columns = 1 if requests else 1 + longest % 100
        options: dict[str, Any] = dict(
            positions=self.zeros[: rows * columns].view(rows, -1)[:, -1], k=min(longest, MOST_K)
        )
        options |= dict(row_starts=self.zeros[: requests + 1]) if requests else {}
        inputs, halved, whole = (self.q[:rows], self.weights[:rows], self.cache), table(2), table(1)
        for layer in range(0, layers, 3):
            bridge.select_dense(*inputs, halved, layer=layer, **options)
            blocks = bridge.select_and_publish(*inputs, whole, layer=layer + 1, **options)[1]
            bridge.select_from_candidates(*inputs, whole, None, blocks, is_sorted=True, layer=layer + 2, **options)
