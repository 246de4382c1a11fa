"""Prefill of 8,192 tokens, beside flash-linear-attention (FLA), FlashKDA, FlashQLA and FlashInfer.

`ours` and SGLang start from raw projections. All others are given q, k and v after the convolution, free of charge.
FlashQLA and FlashInfer are given the decay and beta too.
"""

import copy
import functools
import gc
import importlib
import itertools
import os
import pkgutil
from types import SimpleNamespace
from typing import Any

import torch

from bench.delta import inputs
from bench.task import Call, Case, Task
from pallas_kernels import bridge
from pallas_kernels.bridge import drop_in

TOKENS = 8192
_UNEVEN = 3000, 1999, 1200, 900, 555, 321, 150, 67
_CHECKED_TOKENS = 200
_LINEAR = "sglang.srt.layers.attention.linear"
_NAMES = dict(kda="chunk_kda", gdn="chunk_gated_delta_rule")

os.environ.setdefault("FLA_CACHE_RESULTS", "0")  # It would keep what it tuned while others used the GPU.


@functools.cache
def _starts(lengths: tuple[int, ...]) -> tuple[torch.Tensor, torch.Tensor]:
    """All input sets share them, as a model's layers do, so FLA lists its chunks only once, before it is timed."""
    on_host = torch.tensor([0, *itertools.accumulate(lengths)])
    return on_host, on_host.cuda()


def _make(family: str, heads: int, lengths: tuple[int, ...]) -> SimpleNamespace:
    x = inputs.layer(family, "float32", heads, len(lengths), sum(lengths))
    (x.starts_on_host, x.row_starts), x.initial = _starts(lengths), x.state.recurrent[x.slots]
    windows, parts = x.state.conv[x.slots], []
    for window, tokens in zip(windows if family == "kda" else windows.mT, x.qkv.split(lengths), strict=True):
        raw = torch.cat([window, tokens]).float()
        parts.append((raw.unfold(0, 4, 1) * x.weights.conv).sum(-1))
    convolved = torch.nn.functional.silu(torch.cat(parts)).bfloat16().view(1, sum(lengths), -1, 128)
    x.vectors = [y.contiguous() for y in convolved.split([x.keys, x.keys, heads], 2)]
    if family == "gdn":
        x.log_decay = -x.weights.a_log.exp() * torch.nn.functional.softplus(x.gate.float() + x.weights.dt_bias)
        x.decay, x.update, x.lengths = x.log_decay.exp(), x.beta.float().sigmoid(), list(lengths)
        x.has_state = torch.ones_like(x.slots, dtype=torch.bool)
    return x


def _ours(x: SimpleNamespace) -> torch.Tensor:
    return getattr(bridge, f"{x.family}_prefill")(*inputs.given(x), x.row_starts, **x.bound)[0]


def _like_fla(function: Any, x: SimpleNamespace) -> torch.Tensor:
    return function(
        *x.vectors, x.gate[None], x.beta[None], A_log=x.weights.a_log, dt_bias=x.weights.dt_bias,
        initial_state=x.initial, output_final_state=True, state_v_first=True, use_qk_l2norm_in_kernel=True,
        use_gate_in_kernel=True, use_beta_sigmoid_in_kernel=True, cu_seqlens=x.row_starts,
        cu_seqlens_cpu=x.starts_on_host, **x.bound, **dict(safe_gate=True) if x.bound else {},
    )[0][0]  # fmt: skip


def _fla(x: SimpleNamespace) -> torch.Tensor:
    """FLA would pass KDA on to FlashKDA, where that is installed."""
    os.environ["FLA_FLASH_KDA"] = "0"
    return _like_fla(pkgutil.resolve_name(f"fla.ops:{_NAMES[x.family]}"), x)


def _flash_kda(x: SimpleNamespace) -> torch.Tensor:
    out, final = torch.empty_like(x.vectors[2]), torch.empty_like(x.initial)
    importlib.import_module("flash_kda").fwd(
        *x.vectors, x.gate[None], x.beta[None], 128**-0.5, out, x.weights.a_log, x.weights.dt_bias.view(-1, 128),
        x.bound["lower_bound"], x.initial, final, x.row_starts,
    )  # fmt: skip
    return out[0]


def _flash_qla(x: SimpleNamespace) -> torch.Tensor:
    return importlib.import_module("flash_qla").chunk_gated_delta_rule(
        *x.vectors, x.log_decay[None], x.update[None], initial_state=x.initial, output_final_state=True,
        use_qk_l2norm_in_kernel=True, cu_seqlens=x.row_starts, state_v_first=True,
    )[0][0]  # fmt: skip


def _flashinfer(x: SimpleNamespace) -> torch.Tensor:
    return importlib.import_module("flashinfer.gdn_prefill").chunk_gated_delta_rule(
        *(y[0] for y in x.vectors), x.decay, x.update, initial_state=x.initial, output_final_state=True,
        cu_seqlens=x.row_starts, use_qk_l2norm_in_kernel=True,
    )[0]  # fmt: skip


@functools.cache
def _sglangs_flashinfer() -> Any:
    return importlib.import_module(f"{_LINEAR}.kernels.gdn_flashinfer").FlashInferGDNKernel()


def _sglang(x: SimpleNamespace) -> torch.Tensor:
    """What its back end launches for a gated delta net on Hopper, by default."""
    backend = importlib.import_module(f"{_LINEAR}.gdn_backend")
    convolved = backend.causal_conv1d_fn_triton(
        x.qkv.T, x.weights.conv, None, conv_states=x.state.conv, query_start_loc=x.row_starts.int(),
        seq_lens_cpu=x.lengths, cache_indices=x.slots, has_initial_state=x.has_state, activation="silu",
    ).T  # fmt: skip
    if x.channels <= backend.MAX_FUSED_QKV_SPLIT_DIM:
        vectors = backend.fused_qkv_split_gdn_prefill(convolved, x.keys, x.keys, x.heads, 128, 128, 128)
    else:
        vectors = convolved.view(1, len(x.qkv), -1, 128).split([x.keys, x.keys, x.heads], 2)
    gates = backend.fused_gdn_gating(x.weights.a_log, x.gate, x.beta, x.weights.dt_bias)
    pools = dict(ssm_states=x.state.recurrent, cache_indices=x.slots, query_start_loc=x.row_starts)
    return _sglangs_flashinfer().extend(*vectors, *gates, **pools)[0][0]


def _retune() -> None:
    """Makes Triton choose among its configurations again, with short trials."""
    triton = importlib.import_module("triton")
    for tuner in gc.get_objects():
        if issubclass(type(tuner), triton.runtime.Autotuner):
            tuner.cache.clear()
            tuner.do_bench = functools.partial(triton.testing.do_bench, warmup=1, rep=5)


def _check(x: SimpleNamespace, name: str, got: torch.Tensor) -> bool:
    """The first tokens against the XLA reference, which is slow, and all against our own."""
    first, row_starts = copy.deepcopy(x), x.row_starts.clamp_max(_CHECKED_TOKENS)
    want = getattr(bridge, f"{x.family}_prefill")(*inputs.given(first), row_starts, **x.bound, implementation="xla")[0]
    pairs = (got[:_CHECKED_TOKENS], want[:_CHECKED_TOKENS]), (got, _ours(copy.deepcopy(x)))
    return all((a - b).float().norm() < 2e-2 * b.float().norm() for a, b in pairs)


def prefill(family: str, heads: int, requests: int, times: int = 1) -> Case:
    """One request, or eight of uneven length. Each is so many `times` as long as usual."""
    lengths = tuple(times * n for n in (_UNEVEN if requests > 1 else [TOKENS]))
    calls: dict[str, Call] = {
        "ours": _ours,
        "ours, drop-in": functools.partial(_like_fla, getattr(drop_in, _NAMES[family])),
        "FLA": _fla,
    }
    for_gdn: dict[str, Call] = {"FlashQLA": _flash_qla, "FlashInfer": _flashinfer, "sglang, FlashInfer": _sglang}
    calls |= {"FlashKDA": _flash_kda} if family == "kda" else for_gdn
    least_bytes = sum(lengths) * 256 * (2 * inputs.key_heads(family, heads) + (3 if family == "kda" else 2) * heads)
    task = Task(least_bytes, calls, _check, updates=True, before_timing=_retune)
    return functools.partial(_make, family, heads, lengths), {f"{family} prefill": task}
