"""Runs cases in worker processes: all of them compile and check at once, then one at a time measures."""

import copy
import functools
import itertools
import json
import multiprocessing
import os
import queue
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any

import jax
import torch

from bench import cases, peers, timing
from bench.report import Record
from bench.task import Call, Task
from pallas_kernels import bridge

STAGES = "Compiling and checking", "Timing"


@functools.cache
def _case(group: str, params: str) -> tuple[Callable[[], Any], dict[str, Task], dict[str, Any]]:
    make, tasks = cases.GROUPS[group](**json.loads(params))
    return make, tasks, {name: timing.chain(call) for task in tasks.values() for name, call in task.jitted.items()}


def _present(contenders: dict[str, Call]) -> dict[str, Call]:
    return {name: call for name, call in contenders.items() if peers.can_run(name)}


def _for_jax(task: Task, input_sets: list[Any]) -> list[Any]:
    return jax.tree.map(lambda x: bridge.to_jax(x, copy=True), [task.for_jax(x) for x in input_sets])


def _chain_length(group: str, task: Task, name: str, sets: int) -> int:
    """One call is enough if it takes milliseconds, as a prefill does."""
    if "prefill" in group:
        return 1
    return 2 if task.xla_sorts and name == "xla" else min(sets, 8)


def _set_count(tasks: dict[str, Task]) -> int:
    return timing.set_count(max(task.floor_us for task in tasks.values()))


def _check(group: str, params: str) -> None:
    make, tasks, chains = _case(group, params)
    torch.manual_seed(0)
    x = make()
    for task_name, task in tasks.items():
        results = {name: call(copy.deepcopy(x) if task.updates else x) for name, call in _present(task.graphed).items()}
        for name in task.jitted:
            chained = chains[name](_for_jax(task, [x]) * _chain_length(group, task, name, _set_count(tasks)))
            results[name] = jax.tree.map(bridge.to_torch, chained[0])
        for name, result in results.items():
            if not task.check(x, name, result):
                raise AssertionError(f"{name} is wrong at {task_name} of {group} {params}")
    torch.cuda.empty_cache()


def _measure(group: str, params: str) -> list[Record]:
    make, tasks, chains = _case(group, params)
    torch.manual_seed(0)
    input_sets = [make() for _ in range(_set_count(tasks))]
    records = []
    for task_name, task in tasks.items():
        task.before_timing()
        times = timing.time_graphs(_present(task.graphed), input_sets)
        for name in task.jitted:
            arrays = _for_jax(task, input_sets[: _chain_length(group, task, name, len(input_sets))])
            times[name] = timing.time_jit(chains[name], arrays)
        floor = round(task.floor_us, 2)
        times = {name: round(us, 2) for name, us in times.items()}
        records.append(dict(group=group, params=json.loads(params), task=task_name, floor_us=floor, us=times))
        if ours := task.graphed.get("ours"):
            records[-1]["host_us"] = round(timing.time_on_host(ours, input_sets[0], 20 if floor < 500 else 3))
        if task.weighed:
            scratch = {"torch": timing.scratch_in_torch(ours, input_sets[0])} if ours else {}
            if task.jitted:
                scratch["jax"] = timing.scratch_in_jax(chains[next(iter(task.jitted))], arrays)
            records[-1]["scratch_mib"] = {name: round(size / 2**20, 2) for name, size in scratch.items()}
        if task.flops:
            records[-1]["tflops"] = round(task.flops / times["ours"] / 1e6)
    del input_sets
    torch.cuda.empty_cache()
    return records


def _family(key: cases.Key) -> tuple[Any, ...]:
    """Cases that differ only in their last parameter mostly share their kernels, and so a worker. Steps do not."""
    group, params = key
    return group, *list(params.values())[: None if group == "step" else -1]


def _run_cases(selected: Sequence[cases.Key], jobs: int, advance: Callable[[str], None]) -> list[Record]:
    workers = [ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) for _ in range(min(jobs, len(selected)))]
    idle: queue.SimpleQueue[ProcessPoolExecutor] = queue.SimpleQueue()
    for worker in workers:
        idle.put(worker)

    def check(family: list[cases.Key]) -> list[tuple[ProcessPoolExecutor, str, str]]:
        worker = idle.get()
        try:
            for group, params in family:
                worker.submit(_check, group, json.dumps(params)).result()
                advance(STAGES[0])
        finally:
            idle.put(worker)
        return [(worker, group, json.dumps(params)) for group, params in family]

    families = [list(family) for _, family in itertools.groupby(selected, _family)]
    records = []
    try:
        with ThreadPoolExecutor(len(workers)) as threads:
            work = list(itertools.chain.from_iterable(threads.map(check, families)))
        for worker, *case in work:
            records += worker.submit(_measure, *case).result()
            advance(STAGES[1])
    finally:
        for worker in workers:
            worker.shutdown(cancel_futures=True)
    return records


def run(selected: Sequence[cases.Key], jobs: int, advance: Callable[[str], None]) -> list[Record]:
    """Calls `advance(stage)` as each case completes one of the `STAGES`.

    JAX keeps what it has allocated, which a dozen workers cannot afford. So the cases in which JAX only checks answers
    run apart, with an allocator that gives memory back but is too slow to be timed.
    """
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    os.environ.setdefault("XLA_FLAGS", "--xla_gpu_graph_min_graph_size=1")
    records = []
    for timed_in_jax, allocator in ((True, "default"), (False, "platform")):
        os.environ["XLA_PYTHON_CLIENT_ALLOCATOR"] = allocator
        if some := [key for key in selected if (key[0] in cases.TIMED_IN_JAX) == timed_in_jax]:
            records += _run_cases(some, jobs, advance)
    return sorted(records, key=lambda record: selected.index((record["group"], record["params"])))
