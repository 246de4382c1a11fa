"""Times Transformers' models with and without `patch`: `python -m bench.models.in_transformers`."""

import argparse
import importlib.metadata
import importlib.util
import pathlib
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers

from bench import report as kernel_report
from bench import runner
from bench.models import meter, report, weights
from bench.models.shapes import VOCABULARY, Settings
from pallas_kernels.bridge.transformers import patch

_LAYERS, _STEPS, _ROUNDS = 4, 16, 5
_COMMON: Settings = dict(
    vocab_size=VOCABULARY, num_hidden_layers=_LAYERS, mlp_layer_types=["dense"] * _LAYERS, pad_token_id=0
) | dict(bos_token_id=1, eos_token_id=2)
_NARROW: Settings = dict(hidden_size=1024, intermediate_size=1024, num_attention_heads=16)
_MODELS: dict[str, tuple[Settings, list[tuple[int, int]]]] = {
    "kimi_linear": (dict(layer_types=["linear_attention"] * 3 + ["full_attention"]), [(1, 512), (32, 512)]),
    "minimax_m3_vl_text": (
        _NARROW | dict(layer_types=["minimax_m3_sparse"] * _LAYERS, dense_intermediate_size=1024),
        [(1, 8192), (4, 4096)],
    ),
    "deepseek_v32": (_NARROW | dict(num_key_value_heads=16), [(1, 8192), (4, 4096)]),
}
"""What differs from each one's real configuration, and its cases as requests and tokens."""


def _steps(model: Any, prompts: torch.Tensor, measure: Callable[[Callable[[], None]], float]) -> float:
    """Microseconds for each decode step after a prefill."""
    out = model(prompts, use_cache=True, logits_to_keep=1)

    def decode() -> None:
        for token in prompts[:, :_STEPS].split(1, 1):
            model(token, past_key_values=out.past_key_values)
        torch.cuda.synchronize()

    torch.cuda.synchronize()
    return measure(decode) / _STEPS


def _wall_time(work: Callable[[], None]) -> float:
    began = time.perf_counter()
    work()
    return 1e6 * (time.perf_counter() - began)


def _gpu_time(work: Callable[[], None]) -> float:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        work()
    return sum(meter.kernel_times(profile).values())


def _both(model: Any, prompts: torch.Tensor, measure: Callable[[Callable[[], None]], float]) -> tuple[float, float]:
    own = _steps(model, prompts, measure)
    patched = patch(model)
    ours = _steps(model, prompts, measure)
    patched.undo()
    assert all(tally["served"] for tally in patched.calls.values()), patched.calls
    return own, ours


@torch.no_grad()
def _rows() -> Iterator[list[str]]:
    """All wall times come first, since launches stay slower once a profiler has run."""
    cases = []
    for name, (settings, sizes) in _MODELS.items():
        with torch.device("cuda"):
            config = transformers.AutoConfig.for_model(name, **_COMMON | settings)
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
            weights.make_lifelike(model)
            cases += [(name, model, torch.randint(4, VOCABULARY, size)) for size in sizes]
    rounds = [[_both(model, prompts, _wall_time) for _ in range(1 + _ROUNDS)][1:] for _, model, prompts in cases]
    for (name, model, prompts), walls in zip(cases, rounds, strict=True):
        pairs = tuple(map(statistics.median, zip(*walls, strict=True))), _both(model, prompts, _gpu_time)
        cells = [x for own, ours in pairs for x in (f"{own:,.0f}", f"{ours:,.0f}", f"{own / ours:.2f}x")]
        yield [name, "{} x {:,}".format(*prompts.shape), *cells]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.models.in_transformers", description=__doc__)
    parser.add_argument(
        "--out", type=pathlib.Path, default=pathlib.Path(__file__).parents[1] / "results", help="folder"
    )
    folder = parser.parse_args().out
    if obstacle := runner.obstacle():
        raise SystemExit(f"The benchmark cannot run: {obstacle}.")
    has_peer = importlib.util.find_spec("fla") is not None
    machine = runner.machine() | {"transformers": transformers.__version__}
    machine["flash-linear-attention"] = importlib.metadata.version("fla-core") if has_peer else "absent"
    head = "model, requests x tokens, wall time, patched, speed-up, GPU time, patched, speed-up"
    text = (
        f"# A decode step in Transformers, in microseconds\n\n{report.line(machine)}\n\n{report.table(head, _rows())}\n"
    )
    folder.mkdir(parents=True, exist_ok=True)
    (path := folder / f"transformers-{kernel_report.short_name(dict(machine=machine))}.md").write_text(text)
    print(f"{text}\nWritten to {path}")


if __name__ == "__main__":
    main()
