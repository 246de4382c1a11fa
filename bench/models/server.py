"""One run of SGLang's `Engine`: `python -m bench.models.server`, started with a `Job` in its environment.

SGLang's own processes import this module again as their main one, and so get the stand-ins and the hooks too.
"""

import contextlib
import dataclasses
import fcntl
import importlib
import json
import os
import random
from collections.abc import Iterator
from typing import Any

from bench.models import audit, faults, meter, stand_ins, substitutes, weights
from bench.models.jobs import Job
from bench.models.shapes import BATCHES, VOCABULARY, Settings

COMPARED_TOKENS, ALTERNATIVES = 24, 8
_ROOM_TO_ANSWER = 512
_SCHEDULER = "sglang.srt.managers.scheduler.Scheduler"
_WITHOUT: dict[str, Settings] = dict(
    flashinfer=dict(sampling_backend="pytorch", disable_flashinfer_autotune=True, linear_attn_prefill_backend="triton"),
    xgrammar=dict(grammar_backend="none"),
)


def _hook(job: Job) -> None:
    hooks = importlib.import_module("sglang.srt.plugins.hook_registry")
    register, kinds = hooks.HookRegistry.register, hooks.HookType
    register("sglang.srt.model_loader.weight_utils.initialize_dummy_weights", weights.make_lifelike, kinds.REPLACE)
    register(f"{_SCHEDULER}.run_batch", meter.Meter(job.path).around_batch, kinds.AROUND)
    replaced = substitutes.FOR_CHAINS | (substitutes.FOR_TILELANG if "tilelang" in stand_ins.install() else {})
    for target, substitute in replaced.items():
        register(target, substitute, kinds.REPLACE)
    for op, fault in faults.BY_OP.items() if job.mode == "broken" else ():
        register(f"pallas_kernels.bridge.api.{op}", fault, kinds.AROUND)
    if job.mode == "audited":
        checks = audit.Audit()
        register("pallas_kernels.bridge.hooks.Hook.__call__", checks.around_hook, kinds.AROUND)
        register(f"{_SCHEDULER}.get_init_info", checks.forget_warm_up, kinds.AFTER)
        register(f"{_SCHEDULER}.get_internal_state", checks.add_report, kinds.AFTER)


def _settings(job: Job) -> dict[str, Any]:
    """SGLang's defaults, but for the sizes of the pools and for packages that are absent."""
    longest = max(job.variant.context, *job.model.prompts) + _ROOM_TO_ANSWER
    requests = max(BATCHES) if job.is_timed else 2 * len(job.model.prompts)
    settings = dict(model_path=str(job.path), load_format="dummy", skip_tokenizer_init=True, random_seed=0)
    settings |= dict(context_length=longest, max_running_requests=requests, max_total_tokens=(requests + 1) * longest)
    settings |= dict(mem_fraction_static=0.9, log_level="info", watchdog_timeout=1800, sleep_on_idle=True)
    for package in stand_ins.install():
        settings |= (_WITHOUT | dict(sgl_fa3=job.model.without_fa3)).get(package, {})
    return settings | job.model.settings | job.variant.settings | job.overrides


def _write_model(job: Job) -> None:
    (job.path / "config.json").write_text(json.dumps(job.model.config))
    words = dict(type="WordLevel", vocab={str(i): i for i in range(VOCABULARY)}, unk_token="0")
    (job.path / "tokenizer.json").write_text(json.dumps(dict(version="1.0", added_tokens=[], model=words)))
    (job.path / "tokenizer_config.json").write_text(json.dumps(dict(tokenizer_class="PreTrainedTokenizerFast")))


@contextlib.contextmanager
def _gpu(job: Job, *, alone: bool) -> Iterator[None]:
    """Servers start and answer side by side, but none is timed while another uses the GPU."""
    with open(job.path.parent / "gpu.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
        yield


@dataclasses.dataclass
class _Client:
    engine: Any
    words: random.Random

    def prompt(self, length: int) -> list[int]:
        return self.words.choices(range(4, VOCABULARY), k=length)

    def generate(self, prompts: list[list[int]], tokens: int, **options: Any) -> Any:
        greedy = dict(temperature=0, max_new_tokens=tokens, ignore_eos=True)
        return self.engine.generate(input_ids=prompts, sampling_params=greedy, **options)

    def answers(self, lengths: tuple[int, ...]) -> list[dict[str, Any]]:
        """Each prompt is sent twice. The second time, it is in the prefix cache, and n-gram drafts know its answer."""
        prompts = list(map(self.prompt, lengths))
        options = dict(return_logprob=True, top_logprobs_num=ALTERNATIVES)
        replies = [x["meta_info"] for _ in range(2) for x in self.generate(prompts, COMPARED_TOKENS, **options)]
        return [
            dict(
                tokens=[token for _, token, _ in reply["output_token_logprobs"]],
                best=[{token: p for p, token, _ in place} for place in reply["output_top_logprobs"]],
                steps=reply.get("spec_verify_ct") or COMPARED_TOKENS,
                cached=reply["cached_tokens"],
            )
            for reply in replies
        ]

    def time(self, phase: str, prompts: list[list[int]], tokens: int) -> None:
        self.generate(prompts, tokens, rid=[f"{meter.MARK}/{phase}/{len(prompts)}/{i}" for i in range(len(prompts))])


def _serve(job: Job) -> None:
    _write_model(job)
    with _gpu(job, alone=False):
        client = _Client(importlib.import_module("sglang").Engine(**_settings(job)), random.Random(0))
        result: dict[str, Any] = dict(answers=client.answers(job.model.prompts), stand_ins=stand_ins.install())
        if job.is_timed:
            client.engine.flush_cache()
            client.generate([client.prompt(job.variant.context)], 1)  # SGLang tunes some kernels as contexts grow.
    if job.is_timed:
        with _gpu(job, alone=True):
            prompts = [client.prompt(job.variant.context) for _ in range(max(BATCHES))]
            client.time("prefill", prompts[:1], 1)
            # No request may finish before the last timed step, however many drafts it accepts.
            each_step = client.engine.get_server_info()["speculative_num_draft_tokens"] or 1
            for batch in BATCHES:
                client.time("step", prompts[:batch], each_step * (meter.SETTLING_STEPS + meter.TIMED_STEPS + 4))
    state = client.engine.get_server_info()["internal_states"][0]
    result |= dict(plugin=state.get("pallas_kernels"), audit=state.get("audit"))
    (job.path / "result.json").write_text(json.dumps(result))
    client.engine.shutdown()


stand_ins.install()
_JOB = Job.from_environment(os.environ)
_hook(_JOB)
if __name__ == "__main__":
    _serve(_JOB)
