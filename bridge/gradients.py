"""Calls whose inputs require gradients. The values of `top_k` have one, and no other result pretends to."""

import math
from collections.abc import Callable
from typing import Any

import torch

from pallas_kernels.op import Op
from pallas_kernels.topk.op import TOP_K


@torch.library.custom_op("pallas_kernels::_refuse_gradient", mutates_args=())
def _refuse(name: str, gradient: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    """An op, so that `torch.compile` can trace a backward pass that never runs."""
    raise RuntimeError(f"{name} has no gradient; detach its inputs, or call it under torch.no_grad()")


_refuse.register_fake(lambda name, gradient, source: torch.empty_like(source))


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, result: torch.Tensor, name: str, *sources: torch.Tensor) -> torch.Tensor:
        context.name_of_op, context.kinds = name, [(x.shape, x.dtype) for x in sources]
        if torch.compiler.is_compiling():  # It cannot trace `mark_dirty`.
            return result.clone()
        context.mark_dirty(result)
        return result

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> Any:
        sources = [gradient.new_empty(shape, dtype=dtype) for shape, dtype in context.kinds]
        return None, None, *[_refuse(context.name_of_op, gradient, source) for source in sources]


def _marked(result: object, name: str, sources: list[torch.Tensor]) -> Any:
    if not (isinstance(result, torch.Tensor) and result.is_floating_point()):
        return result
    marked = _NoGradient.apply(result, name, *sources)
    return result.copy_(marked) if torch.compiler.is_compiling() else marked


def _gather_values(
    run: Callable[[dict[str, Any]], Any], given: dict[str, Any], values: torch.Tensor, picks: Any
) -> None:
    """Writes the same values again, in a way that autograd can follow."""
    scores, starts = given["scores"], given["starts"]
    if given["offsets"] is not None or given["table"] is not None:
        with torch.no_grad():
            picks = run(given | dict(offsets=None, out=None, return_values=False))
    width, wanted = scores.shape[-1], (*map(slice, scores.shape[:-1]), slice(given["k"]))
    picks = (picks if given["table"] is None else picks.positions)[wanted].long()
    columns = picks if starts is None else picks + starts.reshape(*scores.shape[:-1], 1).clamp(0, width)
    values[wanted] = torch.where(picks >= 0, scores.gather(-1, columns.clamp(0, width - 1)), -math.inf)


def call(op: Op, given: dict[str, Any], tensors: list[Any], run: Callable[[dict[str, Any]], Any]) -> Any:
    """`run(given)` makes the call, and `tensors` has at least those of `given`."""
    out = given["out"] if isinstance(given["out"], tuple) else (given["out"],)
    if any(isinstance(x, torch.Tensor) and x.requires_grad and x.is_leaf for x in out):
        raise ValueError("out must not be a leaf that requires a gradient; detach it")
    sources = [x for x in tensors if isinstance(x, torch.Tensor) and x.requires_grad and all(x is not y for y in out)]
    with torch.no_grad():
        results = run(given)
    if op is TOP_K:
        if given["return_values"]:
            _gather_values(run, given, *results)
        return results
    if isinstance(results, tuple):
        return tuple([_marked(x, op.name, sources) for x in results])
    return _marked(results, op.name, sources)
