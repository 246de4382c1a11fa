"""What runs in place of the kernels of absent packages that the benchmark's models need.

Each is a few torch operations that never wait for the device, or a twin from SGLang's own sources.
"""

import pkgutil
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

BY_NAME: dict[str, Callable[..., Any]] = {}


def _stands_in[F: Callable[..., Any]](function: F) -> F:
    BY_NAME[function.__name__] = function
    return function


@_stands_in
def is_arch_support_pdl() -> bool:
    return torch.cuda.is_available() and torch.cuda.get_device_capability() >= (9, 0)


@_stands_in
def rmsnorm(input: Tensor, weight: Tensor, eps: float = 1e-6, out: Tensor | None = None, **_: Any) -> Tensor:
    result = torch.rms_norm(input, weight.shape, weight, eps)
    return result if out is None else out.copy_(result)


@_stands_in
def fused_add_rmsnorm(input: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6, **_: Any) -> None:
    residual += input
    rmsnorm(residual, weight, eps, out=input)


@_stands_in
def gemma_rmsnorm(input: Tensor, weight: Tensor, eps: float = 1e-6, out: Tensor | None = None, **_: Any) -> Tensor:
    return rmsnorm(input, 1 + weight, eps, out)


@_stands_in
def gemma_fused_add_rmsnorm(input: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6, **_: Any) -> None:
    fused_add_rmsnorm(input, residual, 1 + weight, eps)


@_stands_in
def weak_ref_tensor(tensor: Tensor) -> Tensor:
    """The same memory, without keeping it allocated. SGLang's prefill graphs would otherwise take tens of GiB."""
    owner = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(owner.data_ptr(), tensor.device, owner.nbytes())
    return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


@_stands_in
def moe_sum_reduce(input: Tensor, output: Tensor, scale: float) -> None:
    torch.mul(input.sum(1), scale, out=output)


@_stands_in
def fast_topk_transform_fused(
    score: Tensor, lengths: Tensor, page_table_size_1: Tensor, cu_seqlens_q: Tensor, topk: int, row_starts: None
) -> Tensor:
    """SGLang calls this for prompts so short that every key is chosen. There is nothing to rank."""
    assert score.shape[1] == topk and row_starts is None
    rows, positions = (torch.arange(n, device=score.device) for n in score.shape)
    requests = torch.searchsorted(cu_seqlens_q[1:-1], rows, right=True)
    slots = page_table_size_1[requests[:, None], positions.clamp_max(page_table_size_1.shape[1] - 1)]
    return slots.where(positions < lengths[:, None], -1)


def _twin(path: str) -> Callable[..., Any]:
    return lambda *args, **kwargs: pkgutil.resolve_name(path)(*args, **kwargs)


def _mix_streams(x: Tensor, streams: Tensor, post: Tensor, mix: Tensor) -> Tensor:
    """DeepSeek-V4's residual connection: a mixture of its streams, plus a share of the layer's output in each."""
    return torch.baddbmm(post.view(len(x), -1, 1) * x[:, None], mix.mT, streams.float()).to(streams.dtype)


BY_NAME["moe_align_block_size"] = _twin("sglang.kernels.ops.moe.moe_align:moe_align_block_size")

_STREAMS = "sglang.kernels.ops.layernorm.mhc"
FOR_TILELANG = {
    f"{_STREAMS}.hc_split_sinkhorn": _twin(f"{_STREAMS}:_hc_split_sinkhorn_triton"),
    f"{_STREAMS}.mhc_post": _mix_streams,
}
"""By the function of SGLang's that each replaces."""

FOR_CHAINS = {"sglang.srt.mem_cache.memory_pool.MiniMaxSparseKVPool.move_kv_cache": lambda pool, targets, sources: None}
"""N-gram drafting moves accepted keys, which this pool cannot. In a chain they are where they belong already."""
