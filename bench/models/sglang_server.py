"""One run of SGLang's `Engine`. It is started with a `Job` in its environment.

SGLang's own processes import this module again as their main one, and so get the stand-ins and the hooks too.
"""

import dataclasses
import importlib
import os
import random
from typing import Any

from bench.models import audit, faults, jobs, meter, soak, stand_ins, substitutes, weights
from bench.models.jobs import ALTERNATIVES, COMPARED_TOKENS, Job
from bench.models.shapes import BATCHES, Settings

_SOAKED_CONTEXTS = 16
"""In a soak the pool holds only so many of the longest requests, and so soon fills."""
_NGRAMS = 100_000
"""Nodes of the drafts' trie, whose host memory grows until it has them all."""
_SCHEDULER = "sglang.srt.managers.scheduler.Scheduler"
_WITHOUT: dict[str, Settings] = dict(
    flashinfer=dict(sampling_backend="pytorch", disable_flashinfer_autotune=True, linear_attn_prefill_backend="triton"),
    xgrammar=dict(grammar_backend="none"),
)


def _hook(job: Job) -> None:
    hooks = importlib.import_module("sglang.srt.plugins.hook_registry")
    register, kinds = hooks.HookRegistry.register, hooks.HookType
    register("sglang.srt.model_loader.weight_utils.initialize_dummy_weights", weights.make_lifelike, kinds.REPLACE)
    register(f"{_SCHEDULER}.run_batch", meter.Meter(job.write).around_batch, kinds.AROUND)
    replaced = substitutes.FOR_CHAINS | (substitutes.FOR_TILELANG if "tilelang" in stand_ins.install() else {})
    for target, substitute in replaced.items():
        register(target, substitute, kinds.REPLACE)
    for op, fault in faults.BY_OP.items() if job.mode == "broken" else ():
        register(f"pallas_kernels.bridge.api.{op}", fault, kinds.AROUND)
    if job.mode == "soak":
        register(f"{_SCHEDULER}.get_internal_state", soak.add_memory, kinds.AFTER)
    if job.mode == "audited":
        checks = audit.Audit()
        register("pallas_kernels.bridge.hooks.Hook.__call__", checks.around_hook, kinds.AROUND)
        register(f"{_SCHEDULER}.get_init_info", checks.forget_warm_up, kinds.AFTER)
        register(f"{_SCHEDULER}.get_internal_state", checks.add_report, kinds.AFTER)


def _settings(job: Job) -> dict[str, Any]:
    """SGLang's defaults, but for the sizes of the pools and for packages that are absent."""
    requests = 2 * len(job.model.prompts) if job.mode in job.model.checks else max(BATCHES)
    tokens = job.longest * (_SOAKED_CONTEXTS if job.mode == "soak" else requests + 1)
    settings = dict(model_path=str(job.path), load_format="dummy", skip_tokenizer_init=True, random_seed=0)
    settings |= dict(context_length=job.longest, max_running_requests=requests, max_total_tokens=tokens)
    settings |= dict(mem_fraction_static=0.9, log_level="info", watchdog_timeout=1800, sleep_on_idle=True)
    settings |= dict(speculative_ngram_capacity=_NGRAMS)
    for package in stand_ins.install():
        settings |= (_WITHOUT | dict(sgl_fa3=job.model.without_fa3)).get(package, {})
    return settings | job.model.settings | job.variant.settings | job.overrides


def _greedy(tokens: int) -> Settings:
    return dict(temperature=0, max_new_tokens=tokens, ignore_eos=True)


@dataclasses.dataclass
class _Client:
    engine: Any
    words: random.Random

    def prompt(self, length: int) -> list[int]:
        return jobs.prompt(self.words, length)

    def generate(self, prompts: list[list[int]], tokens: int, **options: Any) -> Any:
        return self.engine.generate(input_ids=prompts, sampling_params=_greedy(tokens), **options)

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


def _state(engine: Any) -> dict[str, Any]:
    return dict(engine.get_server_info()["internal_states"][0])


def _compare_and_time(job: Job, client: _Client) -> dict[str, Any]:
    with job.gpu(alone=False):
        answers = client.answers(job.model.prompts)
        if job.is_timed:
            client.engine.flush_cache()
            client.generate([client.prompt(job.variant.context)], 1)  # SGLang tunes some kernels as contexts grow.
    if job.is_timed:
        prompts = [client.prompt(job.variant.context) for _ in range(max(BATCHES))]
        with job.gpu(alone=True):
            client.time("prefill", prompts[:1], 1)
            # No request may finish before the last timed step, however many drafts it accepts.
            each_step = client.engine.get_server_info()["speculative_num_draft_tokens"] or 1
            for batch in BATCHES:
                client.time("step", prompts[:batch], each_step * (meter.SETTLING_STEPS + meter.TIMED_STEPS + 4))
    return dict(answers=answers)


def _soak(job: Job, client: _Client) -> dict[str, Any]:
    replies, memory = [], []
    with job.gpu(alone=False):
        for prompts, lengths in soak.rounds(job.rounds, job.longest - jobs.ROOM_TO_ANSWER):
            done = client.engine.generate(input_ids=prompts, sampling_params=list(map(_greedy, lengths)))
            assert all(x["meta_info"]["completion_tokens"] >= n for x, n in zip(done, lengths, strict=True))
            replies += [x["meta_info"] for x in done]
            memory.append(_state(client.engine)["memory"])
    tokens, cached = (sum(x[name] for x in replies) for name in ("prompt_tokens", "cached_tokens"))
    return dict(requests=len(replies), tokens=tokens, cached_tokens=cached, memory=memory)


def _serve(job: Job) -> None:
    job.write_model()
    with job.gpu(alone=False):
        engine = importlib.import_module("sglang").Engine(**_settings(job))
    result = (_soak if job.mode == "soak" else _compare_and_time)(job, _Client(engine, random.Random(0)))
    state = _state(engine)
    result |= dict(stand_ins=stand_ins.install(), plugin=state.get("pallas_kernels"), audit=state.get("audit"))
    job.write("result", result)
    engine.shutdown()


stand_ins.install()
_JOB = Job.from_environment(os.environ)
_hook(_JOB)
if __name__ == "__main__":
    _serve(_JOB)
