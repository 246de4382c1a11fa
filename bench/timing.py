"""How calls are timed. Every call in a measurement has inputs of its own, so they come from device memory."""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import torch

from pallas_kernels import bridge

BYTES_PER_US = 3.0e6
"""What a device-to-device copy reaches on an H100 SXM; the memory floor is bytes over this."""
PEAK_TFLOPS = {"BF16": 989, "INT8": 1979}
"""Its rated dense peaks, and an H200's."""

_flush = jax.jit(lambda x: x.sum())


def set_count(floor_us: float) -> int:
    """Enough input sets to be many times the size of L2, within reason."""
    return min(max(math.ceil(200 / floor_us), 6), 48)


def _captured(call: Callable[[Any], Any], input_sets: Sequence[Any]) -> torch.cuda.CUDAGraph:
    call(input_sets[0])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="relaxed"):  # JAX may be releasing something meanwhile.
        for inputs in input_sets:
            call(inputs)
    graph.replay()
    return graph


def time_graphs(
    calls: Mapping[str, Callable[[Any], Any]], input_sets: Sequence[Any], replays: int = 11
) -> dict[str, float]:
    """For each, the median microseconds a call, over replays of one CUDA graph of all its calls, after flushing L2.

    They take turns, since a GPU at its power limit slows down as it goes, which would favour the first.
    """
    graphs = {name: _captured(call, input_sets) for name, call in calls.items()}
    larger_than_l2 = torch.ones(2**26, device="cuda")
    spans: dict[str, list[list[torch.cuda.Event]]] = {name: [] for name in calls}
    for _, (name, graph) in itertools.product(range(replays), graphs.items()):
        start, end = events = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
        larger_than_l2.sum()
        start.record()
        graph.replay()
        end.record()
        spans[name].append(events)
    torch.cuda.synchronize()
    medians = {name: statistics.median(a.elapsed_time(b) for a, b in pairs) for name, pairs in spans.items()}
    return {name: 1e3 * milliseconds / len(input_sets) for name, milliseconds in medians.items()}


def chain(call: Callable[[Any], Any]) -> Callable[[list[Any]], list[Any]]:
    """One jitted function that makes the call on each input set, strictly one after another."""

    def calls(input_sets: list[Any]) -> list[Any]:
        results: list[Any] = [()]
        for inputs in input_sets:
            inputs, results[-1] = jax.lax.optimization_barrier((inputs, results[-1]))
            results.append(call(inputs))
        return results[1:]

    return jax.jit(calls)


def time_jit(chained: Callable[[list[Any]], Any], input_sets: list[Any]) -> float:
    """The median microseconds a call on the device, after flushing L2. It is held back until the host has finished."""
    larger_than_l2 = torch.ones(2**26, device="cuda")

    def mark(result: Any) -> torch.cuda.Event:
        bridge.to_torch(jax.tree.leaves(result)[-1])  # Torch's stream waits for JAX's.
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def measure(delay_seconds: float) -> tuple[float, float]:
        began = time.perf_counter()
        torch.cuda._sleep(int(2e9 * delay_seconds))
        start = mark(_flush(bridge.to_jax(larger_than_l2)))
        end = mark(chained(input_sets))
        host_seconds = time.perf_counter() - began
        end.synchronize()
        return start.elapsed_time(end), host_seconds

    delay = 0.002 + 3 * min(measure(0)[1] for _ in range(3))
    return 1e3 * statistics.median(measure(delay)[0] for _ in range(7)) / len(input_sets)


def time_on_host(call: Callable[[Any], Any], inputs: Any, calls: int) -> float:
    """The median microseconds that the host spends on a call, in runs too short to fill the device's queue."""

    def measure() -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            call(inputs)
        return time.perf_counter() - start

    return 1e6 * statistics.median(measure() for _ in range(5)) / calls


def scratch_in_torch(call: Callable[[Any], Any], inputs: Any) -> int:
    """Peak bytes during a call, beyond those held once it has returned."""
    torch.cuda.reset_peak_memory_stats()
    _result = call(inputs)
    return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()


def scratch_in_jax(chained: Any, input_sets: list[Any]) -> int:
    """As XLA plans it for one jitted function."""
    return int(chained.lower(input_sets).compile().memory_analysis().temp_size_in_bytes)
