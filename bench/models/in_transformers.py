"""Times Transformers' models with and without `patch`: `python -m bench.models.in_transformers`."""

import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import transformers

from bench import command
from bench.models import meter, report, weights
from bench.models.jobs import FIRST_WORD
from bench.models.shapes import VOCABULARY, Settings
from pallas_kernels.bridge.transformers import patch

_LAYERS, _STEPS, _ROUNDS = 4, 8, 7
_PHASES = "prefill", "decode step"
_COMMON: Settings = dict(
    vocab_size=VOCABULARY, num_hidden_layers=_LAYERS, mlp_layer_types=["dense"] * _LAYERS, pad_token_id=0
) | dict(bos_token_id=1, eos_token_id=2)
_NARROW: Settings = dict(hidden_size=1024, intermediate_size=1024, num_attention_heads=16)
_HYBRID: Settings = dict(layer_types=["linear_attention"] * 3 + ["full_attention"])
_SMALL_EXPERTS: Settings = dict(
    mlp_layer_types=["moe"] * _LAYERS, n_routed_experts=8, num_experts_per_tok=2, moe_intermediate_size=256
)
_MODELS: dict[str, tuple[Settings, list[tuple[int, int]]]] = {
    "kimi_linear": (_HYBRID, [(1, 512), (32, 512), (1, 8192)]),
    "qwen3_5_text": (_HYBRID, [(1, 512), (32, 512), (1, 8192)]),
    "minimax_m3_vl_text": (
        _NARROW | dict(layer_types=["minimax_m3_sparse"] * _LAYERS, dense_intermediate_size=1024),
        [(1, 8192), (4, 4096)],
    ),
    "deepseek_v32": (_NARROW | dict(num_key_value_heads=16), [(1, 8192), (4, 4096)]),
    "glm_moe_dsa": (_NARROW | dict(num_key_value_heads=16), [(1, 8192)]),
    "deepseek_v4": (
        _NARROW | _SMALL_EXPERTS | dict(layer_types=["compressed_sparse_attention"] * _LAYERS),
        [(1, 8192)],
    ),
}
"""What differs from each one's real configuration, and its cases as requests and tokens."""


type Measure = Callable[[Callable[[], object]], float]


def _wall_time(work: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    began = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return 1e6 * (time.perf_counter() - began)


def _gpu_time(work: Callable[[], object]) -> float:
    return sum(meter.measure(work).values())


def _phases(model: Any, prompts: torch.Tensor, measure: Measure) -> tuple[float, float]:
    """Microseconds for a prefill, and for each decode step after it."""
    run = functools.partial(model, past_key_values=transformers.DynamicCache(config=model.config), logits_to_keep=1)
    prefill = measure(lambda: run(prompts))
    return prefill, measure(lambda: list(map(run, prompts[:, :_STEPS].split(1, 1)))) / _STEPS


def _both(model: Any, prompts: torch.Tensor, measure: Measure) -> np.ndarray:
    """By phase, the time without the patch and with it."""
    own = _phases(model, prompts, measure)
    patched = patch(model)
    ours = _phases(model, prompts, measure)
    patched.undo()
    assert all(tally["served"] for tally in patched.calls.values()), patched.calls
    return np.transpose([own, ours])


@torch.no_grad()
def _rows(names: list[str]) -> Iterator[list[str]]:
    """All wall times come first, since launches stay slower once a profiler has run."""
    cases = []
    for name in names:
        settings, sizes = _MODELS[name]
        with torch.device("cuda"):
            config = transformers.AutoConfig.for_model(name, **_COMMON | settings)
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
            weights.make_lifelike(model)
            cases += [(name, model, torch.randint(FIRST_WORD, VOCABULARY, size)) for size in sizes]
    rounds = [[_both(model, prompts, _wall_time) for _ in range(1 + _ROUNDS)][1:] for _, model, prompts in cases]
    for (name, model, prompts), walls in zip(cases, rounds, strict=True):
        for phase, *pairs in zip(_PHASES, np.median(walls, 0), _both(model, prompts, _gpu_time), strict=True):
            cells = [x for own, ours in pairs for x in (f"{own:,.0f}", f"{ours:,.0f}", f"{own / ours:.2f}x")]
            yield [name, "{} x {:,}".format(*prompts.shape), phase, *cells]


def main() -> None:
    parser = command.parser("bench.models.in_transformers", __doc__)
    parser.add_argument("--models", nargs="+", choices=_MODELS, default=list(_MODELS), help="by default, all")
    arguments = parser.parse_args()
    command.need_a_gpu()
    head = "model, requests x tokens, phase, wall time, patched, speed-up, GPU time, patched, speed-up"
    machine, table = command.machine("transformers", "fla-core"), report.table(head, _rows(arguments.models))
    part = "" if set(arguments.models) == set(_MODELS) else "-part"  # A part must not replace a whole run.
    text = report.page("Models in Transformers, in microseconds", machine, table)
    command.save(arguments.out, f"transformers-{command.card(machine)}{part}", md=text)


if __name__ == "__main__":
    main()
