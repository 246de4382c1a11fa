"""Runs the cases and reports on them. The references run on the CPU, which shares no toolchain with the kernels."""

import timeit
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

import pallas_kernels as pk
from pallas_kernels.op import OPS
from pallas_kernels.selfcheck.cases import Cases
from pallas_kernels.selfcheck.frameworks import Framework
from pallas_kernels.targets import find_target

CONTEXT, KDA_HEADS, REPEATS = 65536, 12, 20


def _reference(name: str, arguments: dict[str, Any]) -> list[np.ndarray]:
    with jax.default_device(jax.devices("cpu")[0]):
        return list(map(np.asarray, jax.tree.leaves(getattr(pk, name)(**arguments, implementation="xla"))))


def _complaint(name: str, got: list[np.ndarray], want: list[np.ndarray]) -> str | None:
    """The delta rule may be a BF16 rounding away, and its prefill and attention a few. All else must be equal."""
    for a, b in ((a.astype(np.float64), b.astype(np.float64)) for a, b in zip(got, want, strict=True)):
        slack = 2**-6 if name.endswith(("prefill", "attention")) else 2**-8 if name.startswith(("kda", "gdn")) else 0
        relative, absolute = (2**-6, slack * np.abs(b).max()) if slack else (0, 0)
        if wrong := np.count_nonzero(~np.isclose(a, b, relative, absolute, equal_nan=True)):
            return f"{wrong:,} of {b.size:,} values differ from the reference"
    return None


def _microseconds(framework: Framework, call: Callable[[], Any], repeats: int) -> float:
    """The quickest call, since other threads are still working out the references."""
    return 1e6 * min(timeit.repeat(lambda: framework.wait(call()), number=1, repeat=repeats))


def _verdict(framework: Framework, name: str, arguments: dict[str, Any], want: Future[Any], repeats: int) -> str:
    call = framework.bind(name, arguments)
    got = list(map(framework.fetch, jax.tree.leaves(call())))
    if complaint := _complaint(name, got, want.result()):
        return f"FAIL  {complaint}"
    return f"pass  {_microseconds(framework, call, repeats):8,.0f} us"


def with_kernels(cases: Cases) -> Cases:
    """Those of the ops that have kernels for this GPU. It names the others."""
    target, _ = find_target()
    obstacles = {name: target and OPS[name].obstacle_on(target.device) for name in cases}
    print("".join(f"Not checked: {reason}.\n" for reason in obstacles.values() if reason), end="")
    return {name: x for name, x in cases.items() if not obstacles[name]}


def run(framework: Framework, cases: Cases, repeats: int = REPEATS) -> bool:
    """Prints a line for each op, and returns whether all passed."""
    verdicts: dict[str, str] = {}
    with ThreadPoolExecutor(2) as threads:
        answers = {name: threads.submit(_reference, name, arguments) for name, arguments in cases.items()}
        for name, arguments in (bar := tqdm(cases.items())):
            bar.set_description(f"Checking {name:24}")
            try:
                verdicts[name] = _verdict(framework, name, arguments, answers[name], repeats)
            except Exception as error:  # The report is for a machine on which anything may go wrong.
                verdicts[name] = f"FAIL  {type(error).__name__}: {str(error).partition('\n')[0]}"
    print(f"From {framework.name}; a time is that of a whole call, by the host's clock.")
    print(*(f"{name:24}{verdict}" for name, verdict in verdicts.items()), sep="\n")
    passed = sum(verdict.startswith("pass") for verdict in verdicts.values())
    print(f"{passed} of {len(cases)} ops passed.")
    return passed == len(cases)
