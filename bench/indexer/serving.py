"""What changing shapes cost an eager caller: host time, kernels, and memory that torch keeps."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

import pallas_kernels as pk
from bench import inputs
from bench.indexer import traffic
from pallas_kernels import bridge
from pallas_kernels.bridge import loading

_RUN = 20
"""Calls that fit the device's queue, so that the host never waits."""


def _host_us(call: Callable[[Any], object], values: Sequence[Any]) -> float:
    """The mean, so that a rare slow call counts."""
    seconds = []
    for first in range(0, len(values), _RUN):
        torch.cuda.synchronize()
        began = time.perf_counter()
        for value in values[first : first + _RUN]:
            call(value)
        seconds.append(time.perf_counter() - began)
    return 1e6 * sum(seconds) / len(values)


def _compare(name: str, call: Callable[[Any], object], values: Sequence[Any]) -> None:
    call(values[0])
    repeated = statistics.median(_host_us(call, [values[0]] * 100) for _ in range(5))
    changing = _host_us(call, values[1:])
    print(f"{name}: {changing:.0f} us of host time, against {repeated:.0f} us repeated ({changing / repeated:.2f}x)")


def _host_time() -> None:
    x = inputs.layer(32, [4096] * 4)
    tables = [pk.PageTable(x.pages.pages[:, :n].contiguous(), inputs.PAGE, x.pages.requests) for n in range(600, 1001)]
    _compare("A new table width", lambda table: bridge.select_dense(x.q, x.weights, x.cache, table, x.lengths), tables)
    rest, layered = (x.pages, x.lengths), x.cache.expand(traffic.LAYERS, -1, -1)
    layers = list(range(traffic.LAYERS))
    _compare("A new layer", lambda layer: bridge.select_dense(x.q, x.weights, layered, *rest, layer=layer), layers)
    scores = [torch.zeros(4, 4 * width, device="cuda") for width in range(2100, 2501)]
    for _ in range(2):
        bridge.top_k(scores.pop(), 2048)
    _compare("A new width of scores", lambda row: bridge.top_k(row, 2048), scores)


def _prompt() -> None:
    model, end = traffic.Model("cuda"), 65536
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    for longest in range(traffic.CHUNK, 3 * end + 1, traffic.CHUNK):
        model.step(traffic.Step(traffic.CHUNK, longest, 1), layers=1)
        if longest % end == 0:
            kept = (torch.cuda.memory_reserved() - before) / 2**20
            print(f"After {longest:,} tokens of prefill without a budget, torch keeps {kept:,.0f} MiB")


def _kernels() -> None:
    model, began = traffic.Model("cuda"), time.perf_counter()
    compiled = bridge.warm_up(lambda step: model.step(step, layers=1), traffic.for_warming_up())
    known, seconds = len(loading.entries), time.perf_counter() - began
    for step in traffic.record(0):
        model.step(step)
    torch.cuda.synchronize()
    print(
        f"Warming up compiled {compiled} kernels in {seconds:.0f} s, and the trace {len(loading.entries) - known} more"
    )


def run() -> None:
    print(torch.cuda.get_device_name())
    _kernels()
    _host_time()
    _prompt()
