"""`torch.topk`. A plain call launches at once; one that is traced or transformed goes through a custom op."""

from typing import Any

import torch
from torch import Tensor

from pallas_kernels.bridge import dispatch, runtime
from pallas_kernels.topk import like

_DTYPES = {getattr(torch, name): name for name in like.DTYPES}


@torch.compiler.assume_constant_result
def _has_kernels(device: torch.device) -> bool:
    return dispatch.obstacle_on(device) is None


def _applies(x: object, k: object, dim: object, *flags: object) -> bool:
    if not (isinstance(x, Tensor) and isinstance(k, int) and isinstance(dim, int)) or isinstance(k, bool):
        return False
    if not all(isinstance(flag, bool) for flag in flags) or x.layout != torch.strided or x.is_nested:
        return False
    if not -x.ndim <= dim < x.ndim or not like.applies("torch", _DTYPES.get(x.dtype, ""), x.numel(), x.shape[dim], k):
        return False
    return not runtime.is_subclass(x) and x.stride(dim) == 1 and _has_kernels(x.device)


def _launch(scores: Tensor, k: int, largest: bool) -> tuple[Tensor, Tensor]:
    results: tuple[Tensor, Tensor]
    results = dispatch.launch(like.TOP_K_LIKE, like.TopKLike(scores, k, "torch", largest))
    return results


@torch.library.custom_op("pallas_kernels::topk", mutates_args=())
def _topk(scores: Tensor, k: int, largest: bool) -> tuple[Tensor, Tensor]:
    """Along the last axis. A traced graph may be given other strides or another device than it was traced with."""
    if _applies(scores, k, -1):
        return _launch(scores.detach(), k, largest)
    values, indices = torch.topk(scores, k, -1, largest)
    return values.contiguous(), indices.contiguous()


@_topk.register_fake
def _(scores: Tensor, k: int, largest: bool) -> tuple[Tensor, Tensor]:
    return scores.new_empty(*scores.shape[:-1], k), scores.new_empty(*scores.shape[:-1], k, dtype=torch.int64)


@_topk.register_vmap
def _(_: object, axes: tuple[int, None, None], scores: Tensor, k: int, largest: bool) -> tuple[Any, tuple[int, int]]:
    return _topk(scores.movedim(axes[0], 0), k, largest), (0, 0)


class _Differentiable(torch.autograd.Function):
    """Unlike a gather it keeps only the indices, so the scores may be overwritten afterwards."""

    generate_vmap_rule = True

    @staticmethod
    def forward(scores: Tensor, k: int, largest: bool) -> Any:
        return _topk(scores, k, largest)

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Tensor, int, bool], output: tuple[Tensor, Tensor]) -> None:
        context.shape = inputs[0].shape
        context.mark_non_differentiable(output[1])
        context.save_for_backward(output[1])
        context.save_for_forward(output[1])

    @staticmethod
    def backward(context: Any, gradient: Tensor, _: object) -> Any:
        return gradient.new_zeros(context.shape).scatter(-1, context.saved_tensors[0], gradient), None, None

    @staticmethod
    def jvp(context: Any, tangent: Tensor, *_: object) -> Any:
        return tangent.gather(-1, context.saved_tensors[0]), None


def _along_last_axis(scores: Tensor, k: int, largest: bool) -> Any:
    if torch.compiler.is_compiling() or runtime.is_watched():  # A compiler can fuse the gather, and differentiate it.
        indices = _topk(scores.detach(), k, largest)[1]
        return scores.gather(-1, indices), indices
    if runtime.is_transformed() or (scores.requires_grad and torch.is_grad_enabled()):
        return _Differentiable.apply(scores, k, largest)
    return _launch(scores, k, largest)


def topk(
    input: Tensor,
    k: int,
    dim: int = -1,
    largest: bool = True,
    sorted: bool = True,
    *,
    out: tuple[Tensor, Tensor] | None = None,
) -> torch.return_types.topk:
    """`torch.topk`: the `k` largest or smallest values along a dimension, and their int64 indices.

    NaN is the largest value. Where torch leaves the order open, the kernels put equal values in order of index, rank
    +0 above -0, and sort even if `sorted` is false.
    """
    if out is not None:
        return torch.topk(input, k, dim, largest, sorted, out=out)
    if not _applies(input, k, dim, largest, sorted):
        return torch.topk(input, k, dim, largest, sorted)
    if dim in (-1, input.ndim - 1):
        return torch.return_types.topk(_along_last_axis(input, k, largest))
    values, indices = _along_last_axis(input.movedim(dim, -1), k, largest)
    return torch.return_types.topk((values.movedim(-1, dim).contiguous(), indices.movedim(-1, dim).contiguous()))
