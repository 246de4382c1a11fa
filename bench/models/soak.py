"""Long, mixed traffic for a server, in which its memory must stay flat and none of our kernels may compile."""

import random
import resource
from collections.abc import Iterator
from typing import Any

import torch

from bench.models import compare, jobs
from bench.models.compare import Record

REQUESTS = 64
"""In a round. Fewer run at once, so prefills join running decodes."""
MOST_GROWTH = dict(allocated=16, reserved=256, host=64)
"""In MiB, from the peak of the middle third of the rounds to that of the last. The first third fills the caches."""
_LONGEST_ANSWER = 48


def rounds(count: int, longest: int) -> Iterator[tuple[list[list[int]], list[int]]]:
    """Prompts, and the lengths of their answers. Both are spread evenly in their logarithm.

    A third of the prompts start with part of an earlier one, which the prefix cache may hold.
    """
    draw, earlier = random.Random(0), list[list[int]]()
    for _ in range(count):
        prompts = [jobs.prompt(draw, round(longest ** draw.random())) for _ in range(REQUESTS)]
        for prompt, other in zip(prompts[::3], earlier, strict=False):
            shared = draw.randint(0, min(len(prompt), len(other)))
            prompt[:shared] = other[:shared]
        earlier = prompts
        yield prompts, [round(_LONGEST_ANSWER ** draw.random()) for _ in prompts]


def add_memory(reply: Any, *_: Any) -> None:
    """Runs in SGLang's scheduler. In MiB; the host's is its peak so far."""
    device = dict(allocated=torch.cuda.memory_allocated() >> 20, reserved=torch.cuda.memory_reserved() >> 20)
    reply.internal_state["memory"] = device | dict(host=resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10)


def growth(samples: list[dict[str, int]]) -> dict[str, int]:
    third = len(samples) // 3
    middle, last = samples[third:-third], samples[-third:]
    return {kind: max(x[kind] for x in last) - max(x[kind] for x in middle) for kind in MOST_GROWTH}


def record(model: str, variant: str, results: dict[str, Record]) -> Record:
    head, result = dict(model=model, variant=variant), results["soak"]
    if "error" in result:
        return head | dict(errors=dict(on=result["error"]))
    kept = {name: result[name] for name in ("stand_ins", "plugin", "requests", "tokens", "cached_tokens")}
    return head | kept | dict(memory=result["memory"][-1], growth=growth(result["memory"]))


def faults(x: Record) -> Iterator[str]:
    yield from compare.faults_in_serving(x)
    for kind, mib in x.get("growth", {}).items():
        if mib > MOST_GROWTH[kind]:
            yield f"{kind} memory grew by {mib} MiB"
