"""Records which kernels the GPU ran, and for how long."""

import collections
import contextlib
from collections.abc import Callable, Iterable, Iterator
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


@contextlib.contextmanager
def profiling(steps: int = 1) -> Iterator[dict[str, float]]:
    """Gives a dictionary, which it fills at the end with each kernel's microseconds in one step."""
    times: dict[str, float] = {}
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        yield times
        torch.cuda.synchronize()
    on_device = (x for x in profile.events() or () if x.device_type.name == "CUDA")
    totals = busy_time((x.time_range.start, x.time_range.end, x.name) for x in on_device)
    times |= {kernel: us / steps for kernel, us in totals.items()}


def measure(work: Callable[[], object], steps: int = 1) -> dict[str, float]:
    with profiling(steps) as times:
        work()
    return times


class Meter:
    """Runs in SGLang's scheduler. For marked requests, it writes the times of a step or a prefill as `PHASE-BATCH`."""

    def __init__(self, write: Callable[[str, object], None]) -> None:
        self.write = write
        self.steps: collections.Counter[str] = collections.Counter()
        self.profile, self.times = contextlib.ExitStack(), dict[str, float]()

    def around_batch(self, run_batch: Callable[..., Any], scheduler: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
        mark, *case = batch.reqs[0].rid.split("/") if batch.reqs else [""]
        is_step = batch.forward_mode.is_decode()
        if mark != MARK or len(batch.reqs) != int(case[1]) or is_step != (case[0] == "step"):
            return run_batch(scheduler, batch, *args, **kwargs)
        self.steps[name := "-".join(case[:2])] += 1
        if self.steps[name] == (SETTLING_STEPS + 1 if is_step else 1):
            self.times = self.profile.enter_context(profiling(TIMED_STEPS if is_step else 1))
        result = run_batch(scheduler, batch, *args, **kwargs)
        if self.steps[name] == SETTLING_STEPS + TIMED_STEPS if is_step else scheduler.chunked_req is None:
            self.profile.close()
            self.write(name, self.times)
        return result
