"""What a case of the benchmark consists of."""

import dataclasses
from collections.abc import Callable
from typing import Any

from bench import timing

type Call = Callable[[Any], Any]


@dataclasses.dataclass(frozen=True)
class Task:
    """Contenders are named "ours...", "sglang...", "torch", "xla", or by their library."""

    least_bytes: float
    graphed: dict[str, Call]
    """Torch functions of an input set."""
    check: Callable[[Any, str, Any], bool]
    """`check(input set, contender, its result)`."""
    jitted: dict[str, Call] = dataclasses.field(default_factory=dict)
    """JAX functions of `for_jax(input set)`."""
    for_jax: Call = lambda x: x
    updates: bool = False
    """The calls change their input set, so each is checked on a copy."""
    flops: float = 0
    weighed: bool = False
    """Peak scratch memory is recorded too."""
    xla_sorts: bool = False
    """Sorting wide rows is slow to run and to compile, so XLA makes few calls."""
    before_timing: Callable[[], None] = lambda: None
    """Runs once the GPU is free."""

    @property
    def floor_us(self) -> float:
        return max(self.least_bytes / timing.BYTES_PER_US, self.flops / (1e6 * timing.PEAK_TFLOPS["INT8"]))


type Case = tuple[Callable[[], Any], dict[str, Task]]
"""Makes an input set; the tasks by name."""
