"""Every op at a usual size, and with ten times the rows or the context. Most are other cases, less their peers."""

from collections.abc import Callable
from typing import Any

import torch

import pallas_kernels as pk
from bench import inputs, keys
from bench.attention import blocks as over_blocks
from bench.attention import latent
from bench.blocks import cases as blocks
from bench.delta import prefill as delta_prefill
from bench.delta import steps as delta
from bench.fp4 import writer
from bench.fp8 import cases as fp8
from bench.fp8 import writer as fp8_writer
from bench.indexer import cases as indexer
from bench.indexer import prefill
from bench.kda import cases as kda
from bench.task import Case, Task
from bench.topk import cases as topk
from pallas_kernels import bridge

SIZES = {"usual": (1, 1), "10x rows": (10, 1), "10x context": (1, 10)}
_CONTEXT = 131072


def _against_xla(function: Any, least_bytes: int, make: Callable[[], Any], **options: Any) -> Case:
    def check(x: Any, _: str, got: Any) -> bool:
        want = function(*x, **options, implementation="xla")
        return all(map(torch.equal, got, want)) if isinstance(got, tuple) else torch.equal(got, want)

    return make, {"": Task(least_bytes, {"ours": lambda x: function(*x, **options)}, check)}


def _vectors(count: int) -> torch.Tensor:
    return torch.randn(count, 128, dtype=torch.bfloat16, device="cuda")


def _quantize(count: int) -> Case:
    return _against_xla(bridge.quantize_fp4, 324 * count, lambda: [_vectors(count)])


def _best_candidates(rows: int, length: int) -> Case:
    def make() -> Any:
        return inputs.scores(rows, length, "normal"), torch.full((rows,), length, device="cuda")

    return _against_xla(bridge.best_candidates, 4 * rows * (length + inputs.CANDIDATES), make)


def _keep_tails(requests: int) -> Case:
    def make() -> Any:
        starts = torch.arange(requests + 1, device="cuda")
        lists = torch.randint(_CONTEXT, (1024 * requests, inputs.CANDIDATES), dtype=torch.int32, device="cuda")
        return lists, 1024 * starts, 128 * starts

    return _against_xla(bridge.keep_tails, 8 * 128 * requests * inputs.CANDIDATES, make, rows=128 * requests)


def _repeated_slots(count: int) -> Case:
    """Half the keys go to one slot, as padding does."""
    make, tasks = writer.store(1, count)

    def padded() -> Any:
        (x := make()).slots[::2] = 1
        return x

    return padded, tasks


def _short_requests(requests: int) -> Case:
    """Two rows each, over one page."""

    def make() -> Any:
        return inputs.layer(32, [64] * requests, 2, capacity=64), 2 * torch.arange(requests + 1, device="cuda")

    def check(x: Any, _: str, got: torch.Tensor) -> bool:
        return torch.equal(got, bridge.select_dense(*x[0].arguments(), k=32).slots)

    def ours(x: Any) -> torch.Tensor:
        return bridge.select_dense(*x[0].arguments(), k=32, row_starts=x[1]).slots

    return make, {"": Task(requests * (64 * 68 + 2 * (32 * 258 + 4 * 32)), {"ours": ours}, check)}


def _fp4(task: str) -> Callable[[int, int], Case]:
    def case(rows: int, context: int) -> Case:
        make, tasks = indexer.fp4(32, 8 * rows, 8 * rows, _CONTEXT * context, capacity=_CONTEXT * context)
        return make, {task: tasks[task]}

    return case


WITH_CONTEXT: dict[str, Callable[[int, int], Case]] = {
    "top_k": lambda rows, context: topk.top_k(512, 32 * rows, _CONTEXT * context, "normal"),
    "best_candidates": lambda rows, context: _best_candidates(32 * rows, _CONTEXT * context),
    "fp4_scores": _fp4("scores"),
    "select_dense": _fp4("dense layer"),
    "select_and_publish": _fp4("source layer"),
    "select_from_candidates": _fp4("consumer layer"),
    "select_dense, prefill": lambda rows, context: prefill.budgeted(4096 * rows, 4 * rows, 16384 * context),
    "select_dense, fp8": lambda rows, context: fp8.decode(64, 1, 8 * rows, _CONTEXT * context),
    "select_dense, fp8 prefill": lambda rows, context: fp8.prefill(64, 49152 * context, 2048 * rows),
    "select_blocks": lambda rows, context: blocks.select("bf16", 4, _CONTEXT * context, 4 * rows),
    "its three steps": lambda rows, context: blocks.one_rank("bf16", _CONTEXT * context, 8, 4 * rows),
}
WITHOUT: dict[str, Callable[[int], Case]] = {
    "keep_tails": lambda rows: _keep_tails(4 * rows),
    "quantize_fp4": lambda rows: _quantize(65536 * rows),
    "store_fp4_keys": lambda rows: writer.store(1, 8192 * rows),
    "store_fp4_keys, repeats": lambda rows: _repeated_slots(8192 * rows),
    "select_dense, short requests": lambda rows: _short_requests(2048 * rows),
    "prepare_fp4_queries": lambda rows: writer.queries(4096 * rows),
    "kda_verify": lambda rows: kda.snapshots("bfloat16", 4, 32 * rows),
    "kda_commit": lambda rows: kda.commit("ring", "bfloat16", 32 * rows),
    "kda_decode": lambda rows: kda.decode("bfloat16", 32 * rows),
    "store_fp8_keys": lambda rows: fp8_writer.store("glm-5", 8192 * rows),
    "prepare_fp8_queries": lambda rows: fp8_writer.queries("glm-5", 4096 * rows),
    "gdn_decode": lambda rows: delta.step("bfloat16", 32, 1, 32 * rows),
    "gdn_verify, trees": lambda rows: delta.tree("gdn", 16, "ring", 19, 32 * rows),
    "kda_prefill": lambda rows: delta_prefill.prefill("kda", 16, 8, rows),
    "gdn_prefill": lambda rows: delta_prefill.prefill("gdn", 32, 1, rows),
    "sparse_attention": lambda rows: latent.decode("fp8", 16, 32 * rows),
    "sparse_attention, prefill": lambda rows: latent.prefill(16, 2048 * rows),
    "block_attention": lambda rows: over_blocks.decode("bf16", 4, 32 * rows),
}


def kernels(op: str, size: str) -> Case:
    rows, context = SIZES[size]
    make, tasks = WITH_CONTEXT[op](rows, context) if op in WITH_CONTEXT else WITHOUT[op](rows)
    task = [*tasks.values()][-1]
    ours = {"ours": task.graphed["ours"]}
    return make, {
        "growth": Task(task.least_bytes, ours, task.check, updates=task.updates, flops=task.flops, weighed=True)
    }


def dequantize(op: str, size: str) -> Case:
    """It is plain XLA, so it is timed under `jax.jit`."""
    count = 65536 * SIZES[size][0]

    def check(codes: Any, _: str, got: torch.Tensor) -> bool:
        return torch.equal(got, keys.widened(*codes))

    task = Task(324 * count, {}, check, {"ours": lambda codes: pk.dequantize_fp4(*codes)}, weighed=True)
    return lambda: bridge.quantize_fp4(_vectors(count)), {"growth": task}
