"""One run of vLLM's engine, in this process. It is started with a `Job` in its environment."""

import dataclasses
import functools
import importlib
import os
import pkgutil
import random
from collections.abc import Callable
from typing import Any

from bench.models import audit, faults, jobs, meter, stand_ins, weights
from bench.models.jobs import ALTERNATIVES, COMPARED_TOKENS, FIRST_WORD, Job
from bench.models.shapes import BATCHES

_CACHE_BYTES = 4 * 2**30
_FEW_WORDS = list(range(FIRST_WORD, FIRST_WORD + 3))
"""With speculation, prompts start with these and answers keep to them. So n-grams always have a draft, often right."""


def _go_round(target: str, wrapper: Callable[..., Any]) -> None:
    owner, _, name = target.rpartition(".")
    original = pkgutil.resolve_name(target)
    setattr(pkgutil.resolve_name(owner), name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))


def _load_weights(load: Callable[..., None], loader: Any, model: Any, config: Any) -> None:
    load(loader, model, config)
    weights.make_lifelike(model)


def _start(job: Job, checks: audit.Audit) -> Any:
    """With vLLM's defaults, but for the size of its cache. Its budget only has to leave room for other servers."""
    stand_ins.install(stand_ins.OF_GRAMMARS)
    _go_round("vllm.model_executor.model_loader.dummy_loader.DummyModelLoader.load_weights", _load_weights)
    for op, fault in faults.BY_OP.items() if job.mode == "broken" else ():
        _go_round(f"pallas_kernels.bridge.api.{op}", fault)
    if job.mode == "audited":
        _go_round("pallas_kernels.bridge.hooks.Hook.__call__", checks.around_hook)
    stand_ins.register_with_vllm(job.model.config["architectures"])
    settings = dict(load_format="dummy", skip_tokenizer_init=True, seed=0, enable_prefix_caching=True)
    settings |= dict(max_model_len=job.longest, max_num_seqs=max(BATCHES), kv_cache_memory_bytes=_CACHE_BYTES)
    settings |= dict(gpu_memory_utilization=0.05) | job.model.settings | job.variant.settings | job.overrides
    return importlib.import_module("vllm").LLM(str(job.path), **settings)


@dataclasses.dataclass
class _Client:
    llm: Any
    words: random.Random
    speculates: bool

    def prompt(self, length: int) -> dict[str, list[int]]:
        tokens = 2 * _FEW_WORDS * self.speculates + jobs.prompt(self.words, length)
        return dict(prompt_token_ids=tokens[:length])

    def greedy(self, tokens: int, **options: Any) -> Any:
        options |= dict(allowed_token_ids=_FEW_WORDS) if self.speculates else {}
        return importlib.import_module("vllm").SamplingParams(
            temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False, **options
        )

    def answers(self, lengths: tuple[int, ...]) -> list[dict[str, Any]]:
        """Each prompt is sent twice. The second time, it is in the prefix cache."""
        prompts, options = list(map(self.prompt, lengths)), self.greedy(COMPARED_TOKENS, logprobs=ALTERNATIVES)
        return [_answer(replies) for _ in range(2) for replies in self._run(prompts, options)]

    def _send(self, prompts: list[Any], options: Any) -> list[str]:
        names = [f"{self.words.getrandbits(64):x}" for _ in prompts]
        for name, prompt in zip(names, prompts, strict=True):
            self.llm.llm_engine.add_request(name, prompt, options)
        return names

    def _run(self, prompts: list[Any], options: Any) -> list[list[Any]]:
        """For each prompt, its reply as it stood after each step."""
        replies: dict[str, list[Any]] = {name: [] for name in self._send(prompts, options)}
        while self.llm.llm_engine.has_unfinished_requests():
            for reply in self.llm.llm_engine.step():
                replies[reply.request_id].append(reply)
        return list(replies.values())

    def prefill(self, length: int) -> None:
        self._run([self.prompt(length)], self.greedy(1))

    def time_steps(self, requests: int, length: int) -> dict[str, float]:
        engine = self.llm.llm_engine
        names = self._send([self.prompt(length) for _ in range(requests)], self.greedy(jobs.ROOM_TO_ANSWER - 1))
        waiting = set(names)
        while waiting:
            waiting -= {reply.request_id for reply in engine.step()}
        for _ in range(meter.SETTLING_STEPS):
            engine.step()
        times = meter.measure(lambda: [engine.step() for _ in range(meter.TIMED_STEPS)], meter.TIMED_STEPS)
        assert engine.get_num_unfinished_requests() == requests
        engine.abort_request(names)
        return times


def _answer(replies: list[Any]) -> dict[str, Any]:
    (output,) = replies[-1].outputs
    best = [{token: x.logprob for token, x in place.items() if x.rank <= ALTERNATIVES} for place in output.logprobs]
    return dict(tokens=list(output.token_ids), best=best, steps=len(replies), cached=replies[-1].num_cached_tokens)


def _serve(job: Job) -> None:
    job.write_model()
    checks, context = audit.Audit(), job.variant.context
    with job.gpu(alone=False):
        client = _Client(_start(job, checks), random.Random(0), "speculative_config" in job.variant.settings)
        checks.forget_warm_up()
        answers = client.answers(job.model.prompts)
        client.prefill(context)
    if job.is_timed:
        with job.gpu(alone=True):
            job.write("prefill-1", meter.measure(functools.partial(client.prefill, context)))
            for batch in BATCHES:
                job.write(f"step-{batch}", client.time_steps(batch, context))
    (plugin,) = [None] if job.mode == "off" else client.llm.collective_rpc("pallas_kernels")
    absent = stand_ins.install(stand_ins.OF_GRAMMARS)
    job.write("result", dict(answers=answers, stand_ins=absent, plugin=plugin, audit=checks.report()))


if __name__ == "__main__":
    _serve(Job.from_environment(os.environ))
