"""Runs in SGLang's scheduler, and records which kernels the GPU ran in the steps of marked requests."""

import collections
import json
import pathlib
from collections.abc import Callable, Iterable
from typing import Any

import torch

MARK = "timed"
"""A marked request's id is `timed/PHASE/BATCH/NUMBER`."""
SETTLING_STEPS, TIMED_STEPS = 4, 16

type Span = tuple[float, float, str]
"""A kernel's start and end in microseconds, and its name."""


def busy_time(spans: Iterable[Span]) -> dict[str, float]:
    """By name, the time by which each kernel outlasts all that started before it. These sum to the GPU's busy time.

    A kernel that is launched early, to wait for its predecessor, is thus not charged for the wait.
    """
    times: dict[str, float] = collections.defaultdict(float)
    busy_until = -float("inf")
    for start, end, name in sorted(spans):
        times[name] += max(end - max(start, busy_until), 0)
        busy_until = max(busy_until, end)
    return dict(times)


def kernel_times(profile: torch.profiler.profile) -> dict[str, float]:
    on_device = (x for x in profile.events() or () if x.device_type.name == "CUDA")
    return busy_time((x.time_range.start, x.time_range.end, x.name) for x in on_device)


class Meter:
    """Writes `PHASE-BATCH.json` into a folder: the microseconds of each kernel, in one step or in a whole prefill."""

    def __init__(self, folder: pathlib.Path) -> None:
        self.folder = folder
        self.steps: collections.Counter[str] = collections.Counter()
        self.profile: torch.profiler.profile | None = None

    def around_batch(self, run_batch: Callable[..., Any], scheduler: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
        mark, *case = batch.reqs[0].rid.split("/") if batch.reqs else [""]
        is_step = batch.forward_mode.is_decode()
        if mark != MARK or len(batch.reqs) != int(case[1]) or is_step != (case[0] == "step"):
            return run_batch(scheduler, batch, *args, **kwargs)
        self.steps[name := "-".join(case[:2])] += 1
        if self.steps[name] == (SETTLING_STEPS + 1 if is_step else 1):
            self._start()
        result = run_batch(scheduler, batch, *args, **kwargs)
        if self.steps[name] == SETTLING_STEPS + TIMED_STEPS if is_step else scheduler.chunked_req is None:
            self._stop(name, TIMED_STEPS if is_step else 1)
        return result

    def _start(self) -> None:
        torch.cuda.synchronize()
        self.profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
        self.profile.start()

    def _stop(self, name: str, steps: int) -> None:
        assert self.profile
        torch.cuda.synchronize()
        self.profile.stop()
        times = kernel_times(self.profile)
        (self.folder / f"{name}.json").write_text(json.dumps({kernel: us / steps for kernel, us in times.items()}))
