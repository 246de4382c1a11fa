"""Compiles, before the server reports ready, what its graphs have not compiled already."""

import functools
import pkgutil
from collections.abc import Iterator
from typing import Any

import torch

from pallas_kernels.bridge.sglang.common import Server
from pallas_kernels.bridge.sizes import doublings

_INNER_BACKENDS = "linear_attn_backend", "full_attn_backend", "prefill_backend", "decode_backend", "sparse", "dense"


def _with_inner(backend: Any) -> Iterator[Any]:
    yield backend
    for inner in filter(None, map(vars(backend).get, _INNER_BACKENDS)):
        yield from _with_inner(inner)


def _prefill(runner: Any, requests: int, tokens: int) -> None:
    eager, modes = runner.eager_runner, pkgutil.resolve_name("sglang.srt.model_executor.forward_mode:ForwardMode")
    with torch.inference_mode():
        buffers = eager._alloc_dummy_decode_buffers(requests, num_tokens_per_req=tokens, allocate_logits_buffer=False)
        eager._dummy_run(
            requests, forward_mode_override=modes.EXTEND, buffers=buffers, extend_num_tokens_per_req=tokens
        )


def describe(scheduler: Any) -> Server:
    runner = scheduler.tp_worker.model_runner
    table = runner.req_to_token_pool.req_to_token
    return Server(
        backends=list(_with_inner(runner.attn_backend)),
        modules=list(runner.model.modules()),
        config=runner.model_config.hf_text_config,
        req_to_token=table,
        most_requests=scheduler.max_running_requests,
        most_rows=scheduler.chunked_prefill_size or max(scheduler.max_prefill_tokens, table.shape[1]),
        most_tokens=scheduler.max_total_num_tokens,
        prefill=functools.partial(_prefill, runner),
    )


def step_beyond_the_graphs(scheduler: Any) -> None:
    """Runs SGLang's own dummy step at batch sizes that no graph holds. Only the model knows its tensors' layouts."""
    runner = scheduler.tp_worker.model_runner
    captured = max(getattr(runner.decode_cuda_graph_runner, "capture_bs", None) or [0])
    sizes = [n for n in doublings(scheduler.max_running_requests) if n > captured]
    if sizes and runner.is_generation and scheduler.disaggregation_mode.value != "prefill":
        eager, tokens = runner.eager_runner, runner.decode_num_tokens_per_req()
        with torch.inference_mode():
            buffers = eager._alloc_dummy_decode_buffers(
                sizes[-1], num_tokens_per_req=tokens, allocate_logits_buffer=False
            )
            for size in sizes:
                eager._dummy_run(size, buffers=buffers)
