"""The cases of scoring and of the indexer layers, in decode and verify."""

import functools
from types import SimpleNamespace
from typing import Any

import jax
import torch

import pallas_kernels as pk
from bench import checks, inputs, peers
from bench.inputs import CANDIDATES, K, Layer
from bench.task import Call, Case, Task
from pallas_kernels import bridge


def run_step(ops: Any, layers: list[Layer], tokens: bool = False) -> list[Any]:
    """The slots of all eight layers, by `ops`: the JAX functions or the bridge's."""
    selections: list[Any] = []
    candidates = None
    for i, x in enumerate(layers):
        arguments = x.arguments(tokens)
        if ops is pk and selections:  # In a model each layer waits for the one before.
            arguments, selections[-1] = jax.lax.optimization_barrier((arguments, selections[-1]))
        if i < 3:
            selection = ops.select_dense(*arguments)
        elif i == 3:
            selection, candidates = ops.select_and_publish(*arguments)
        else:
            selection = ops.select_from_candidates(*arguments, candidates, is_sorted=True)
        selections.append(selection.slots)
    return selections


def _agrees(name: str, got: torch.Tensor, want: torch.Tensor) -> bool:
    return torch.equal(got, want) if name.startswith("ours") else checks.mostly_shared(got, want)


def step(requests: int, context: int, capacity: int) -> Case:
    def check(layers: list[Layer], name: str, got: list[torch.Tensor]) -> bool:
        scores = [checks.dense_scores(x) for x in layers]
        blocks = [None] * 4 + [checks.published(layers[3], scores[3])] * 4
        return all(_agrees(name, *pair) for pair in zip(got, map(checks.slots, layers, scores, blocks), strict=True))

    graphed: dict[str, Call] = {
        "ours": lambda x: run_step(bridge, x),
        "ours, token table": lambda x: run_step(bridge, x, True),
    }
    jitted: dict[str, Call] = {"ours, jax.jit": lambda x: run_step(pk, x)}
    if capacity == inputs.CAPACITY:
        graphed["sglang, deep_select"] = lambda x: peers.step(x, peers.dense_layer_deep_select)
        graphed["sglang, top-k v2"] = lambda x: peers.step(x, peers.dense_layer_v2)
    keys = 3 * (context // 2) + context + 4 * min(context, 8 * CANDIDATES)
    task = Task(requests * (68 * keys + 8 * (32 * 258 + 4 * K)), graphed, check, jitted)
    return functools.partial(inputs.step, requests, context, capacity), {"step": task}


def fp4(heads: int, rows: int, requests: int, context: int, capacity: int = inputs.CAPACITY) -> Case:
    rows_each, listed = rows // requests, min(context, 8 * CANDIDATES)
    hint: dict[str, Any] = dict(rows_per_request=rows_each)

    def make() -> SimpleNamespace:
        x = SimpleNamespace(layer=inputs.layer(heads, [context] * requests, rows_each, capacity=capacity))
        x.blocks = inputs.random_blocks(rows, context)
        if peers.available():
            positions = (8 * x.blocks[:, : listed // 8, None] + torch.arange(8, device="cuda")).flatten(1)
            x.slots = x.layer.tokens.slots[x.layer.tokens.requests[:, None], positions].long()
            x.counts = torch.full((rows,), listed, device="cuda")
            x.mask = peers.block_mask(x.blocks, x.layer.capacity)
            x.bf16_keys = torch.randn(context, 128, dtype=torch.bfloat16, device="cuda") if requests == 1 else None
        return x

    def scores(x: Any) -> torch.Tensor:
        if "scores" not in vars(x):
            x.scores = checks.dense_scores(x.layer)
        return x.scores

    def check_candidates(x: Any, name: str, got: torch.Tensor) -> bool:
        want = checks.compact(scores(x), x.blocks)
        if name == "sglang, BF16 keys":  # Its keys are not the cache's.
            return bool(got[want.isfinite()].isfinite().all())
        got = checks.compact(got[:, : x.layer.capacity], x.blocks) if name == "sglang, masked" else got
        return torch.equal(got, want) if name == "ours" else checks.nearly_all_equal(got, want[:, : got.shape[1]])

    def check_source(x: Any, name: str, got: Any) -> bool:
        if name != "ours":
            return checks.mostly_shared(got[0], checks.slots(x.layer, scores(x)))
        want = checks.slots(x.layer, scores(x)), checks.published(x.layer, scores(x))
        return torch.equal(got[0].slots, want[0]) and torch.equal(got[1], want[1])

    def consume(layer: Layer, blocks: torch.Tensor) -> Any:
        return bridge.select_from_candidates(*layer.arguments(), blocks).slots

    dense: dict[str, Call] = {
        "ours": lambda x: bridge.fp4_scores(*x.layer.arguments(), fill=False, **hint),
        "ours, token table": lambda x: bridge.fp4_scores(*x.layer.arguments(tokens=True), fill=False, **hint),
        "sglang": lambda x: peers.scores(x.layer),
    }
    compact: dict[str, Call] = {
        "ours": lambda x: bridge.fp4_scores(*x.layer.arguments(), candidates=x.blocks),
        "sglang, masked": lambda x: peers.scores(x.layer, x.mask),
        "sglang, given slots": lambda x: peers.slot_scores(x.layer, x.slots, x.counts),
    }
    if rows_each > 1 and heads == 32:
        dense["sglang, grouped"] = lambda x: peers.scores(x.layer, rows_each=rows_each)
    if requests == 1 and context >= 16 * CANDIDATES:
        compact["sglang, BF16 keys"] = lambda x: peers.bf16_candidate_scores(x.layer, x.bf16_keys, x.blocks)

    jitted: dict[str, Call] = {}
    if (heads, rows_each, context) == (32, 1, 131072):
        jitted["ours, jax.jit"] = lambda x: pk.fp4_scores(*x.arguments(), fill=False)

    queries, picks = rows * heads * 258, rows * K * 4
    all_keys = requests * context * 68 + queries
    some_keys = requests * context * (1 - (1 - listed / context) ** rows_each) * 68 + queries + rows * listed // 2
    return make, {
        "scores": Task(
            all_keys + rows * context * 4,
            dense,
            lambda x, _, got: checks.nearly_all_equal(got, scores(x)),
            jitted,
            lambda x: x.layer,
        ),
        "candidate scores": Task(some_keys + rows * listed * 4, compact, check_candidates),
        "dense layer": Task(
            all_keys + picks,
            {
                "ours": lambda x: bridge.select_dense(*x.layer.arguments(), **hint).slots,
                "sglang, deep_select": lambda x: peers.dense_layer_deep_select(x.layer),
                "sglang, top-k v2": lambda x: peers.dense_layer_v2(x.layer),
            },
            lambda x, name, got: _agrees(name, got, checks.slots(x.layer, scores(x))),
        ),
        "source layer": Task(
            all_keys + picks + rows * CANDIDATES * 4,
            {
                "ours": lambda x: bridge.select_and_publish(*x.layer.arguments(), **hint),
                "sglang": lambda x: peers.source_layer(x.layer),
            },
            check_source,
        ),
        "consumer layer": Task(
            some_keys + picks,
            {
                "ours": lambda x: consume(x.layer, x.blocks),
                "sglang": lambda x: peers.consumer_layer(x.layer, x.mask),
            },
            lambda x, name, got: _agrees(name, got, checks.slots(x.layer, scores(x), x.blocks)),
        ),
    }


def ragged(batch: str) -> Case:
    """One row of 2^20 keys among 31 of 4,096, or the same total split evenly."""
    total = 2**20 + 31 * 4096
    contexts = [4096] * 15 + [2**20] + [4096] * 16 if batch == "skewed" else [total // 32] * 32
    return functools.partial(inputs.layer, 32, contexts, capacity=2**20), {
        "scores": Task(
            total * 72,
            {"ours": lambda x: bridge.fp4_scores(*x.arguments(), fill=False)},
            lambda x, _, got: checks.nearly_all_equal(got, checks.dense_scores(x)),
        ),
        "dense layer": Task(
            total * 68,
            {"ours": lambda x: bridge.select_dense(*x.arguments()).slots},
            lambda x, _, got: torch.equal(got, checks.slots(x, checks.dense_scores(x))),
        ),
    }
