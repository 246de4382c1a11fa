"""Times `generate` after a long prompt, with and without `patch`: `python -m bench.models.generate`.

The models have their real widths, and two layers with dense MLPs.
"""

import collections
import contextlib
import gc
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers

from bench import command
from bench.models import compare, report, weights
from bench.models.jobs import FIRST_WORD
from bench.models.shapes import VOCABULARY, Settings
from pallas_kernels.bridge.transformers import patch

_LAYERS, _PROMPT, _NEW_TOKENS, _ROUNDS = 2, 32768, 16, 2
_CHUNK = 1024
"""Of the prefill. Without chunks the models' own indexers would need hundreds of gigabytes."""
_ATTENTION_GAIN = 4
"""A mean of 2,048 random values is small, and would hardly show in the logits."""
_COMMON: Settings = dict(vocab_size=VOCABULARY, num_hidden_layers=_LAYERS, mlp_layer_types=["dense"] * _LAYERS)
_COMMON |= dict(pad_token_id=0, bos_token_id=1, eos_token_id=None)
_MODELS: dict[str, Settings] = {
    "minimax_m3_vl_text": dict(layer_types=["minimax_m3_sparse"] * _LAYERS),
    "deepseek_v32": {},
    "glm_moe_dsa": {},
}


class _Run(NamedTuple):
    seconds: float
    gib: float
    """At the peak, with the weights."""
    tokens: list[int]
    logits: torch.Tensor


def _generate(model: Any, prompt: torch.Tensor) -> _Run:
    options = dict(max_new_tokens=_NEW_TOKENS, prefill_chunk_size=_CHUNK, do_sample=False)
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    began = time.perf_counter()
    result = model.generate(prompt, **options, output_logits=True, return_dict_in_generate=True)
    tokens, seconds = result.sequences[0, _PROMPT:].tolist(), time.perf_counter() - began
    return _Run(seconds, torch.cuda.max_memory_allocated() / 2**30, tokens, torch.cat(result.logits))


def _best(model: Any, prompt: torch.Tensor) -> _Run:
    return min((_generate(model, prompt) for _ in range(_ROUNDS)), key=lambda run: run.seconds)


def _change(a: _Run, b: _Run) -> float:
    """The root mean square, up to the first token that differs."""
    same = next((i for i, (x, y) in enumerate(zip(a.tokens, b.tokens, strict=True)) if x != y), _NEW_TOKENS)
    return float((a.logits - b.logits)[: same + 1].square().mean().sqrt())


@torch.no_grad()
def _model(name: str) -> Any:
    config = transformers.AutoConfig.for_model(name, **_COMMON | _MODELS[name])
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    offsets = [x for x in model.parameters() if x.ndim == 1 and not x.any()]  # MiniMax's norms add 1 to theirs.
    weights.make_lifelike(model)
    for x in offsets:
        x.zero_()
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight *= _ATTENTION_GAIN
    return model


def _with_picks(model: Any, prompt: torch.Tensor, change: Callable[[torch.Tensor], torch.Tensor | None]) -> _Run:
    with contextlib.ExitStack() as hooks:
        for indexer in filter(None, (layer.self_attn.indexer for layer in model.model.layers)):
            hooks.enter_context(indexer.register_forward_hook(lambda _, __, picks: change(picks)))
        return _generate(model, prompt)


def _row(name: str) -> list[str]:
    """Rounding decides near ties in the second layer's indexer, so the verdict is on a run given the model's own picks.

    Another context before the same last token shows what wrong attention would do to the logits.
    """
    gc.collect()  # A patched model refers to itself, and would count towards the next one's peak.
    torch.manual_seed(0)
    with torch.device("cuda"):
        model, (prompt, other) = _model(name), torch.randint(FIRST_WORD, VOCABULARY, (2, 1, _PROMPT))
    other[:, -1] = prompt[:, -1]
    own, picks = _best(model, prompt), collections.deque[torch.Tensor]()
    leader = _with_picks(model, prompt, lambda x: picks.append(x.cpu()))
    patched = patch(model)
    ours, follower = _best(model, prompt), _with_picks(model, prompt, lambda _: picks.popleft().cuda())
    assert all(tally["served"] for tally in patched.calls.values()), patched.calls
    changes = _change(own, ours), _change(leader, follower), _change(own, _generate(model, other))
    verdict = "agree" if changes[1] <= compare.TOLERANCE < changes[2] else "FAILED"
    figures = own.seconds, ours.seconds, own.seconds / ours.seconds, own.gib, ours.gib
    return [name, *(f"{x:.2f}" for x in figures), *(f"{x:.3f}" for x in changes), verdict]


def main() -> None:
    arguments = command.parser("bench.models.generate", __doc__).parse_args()
    command.need_a_gpu()
    head = "model, seconds, patched, speed-up, peak GiB, patched, "
    head += "change in logits, with the same picks, with another context, logits"
    machine, table = command.machine("transformers"), report.table(head, map(_row, _MODELS))
    text = report.page(f"{_NEW_TOKENS} tokens after a prompt of {_PROMPT:,}", machine, table)
    command.save(arguments.out, f"generate-{command.card(machine)}", md=text)
    raise SystemExit("FAILED" in table)


if __name__ == "__main__":
    main()
