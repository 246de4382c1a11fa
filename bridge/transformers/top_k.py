"""The top-k that ends the indexers of DeepSeek-V4 and GLM-5-Next, whose own code runs up to it.

Each multiplies by its head weights just before it selects, so marking those marks the scores, whose `topk` is ours.
"""

import contextvars
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pallas_kernels import checks
from pallas_kernels.bridge import api, dispatch
from pallas_kernels.bridge.hooks import require, too_late_to_hand_back
from pallas_kernels.bridge.transformers.common import Layer

_options: contextvars.ContextVar[dict[str, Any]] = contextvars.ContextVar("options")


class _Best(NamedTuple):
    """The indexers read no values."""

    indices: Tensor


def best(scores: Tensor, k: int, options: dict[str, Any]) -> Tensor:
    """int32, and ascending by index, where torch's descend by score. The models use them as a set."""
    if k == scores.shape[-1]:
        return torch.arange(k, dtype=torch.int32, device=scores.device).repeat(*scores.shape[:-1], 1)
    with dispatch.coarsely():
        return api.top_k(scores.detach(), k, **options)


def _best(scores: Tensor, k: int, dim: int = -1) -> Any:
    assert dim == -1
    return _Best(best(scores, k, _options.get()).long()) if k else scores.topk(k)


class _Marked(Tensor):
    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if function is Tensor.topk:
                return _best(args[0].as_subclass(Tensor), *args[1:], **kwargs or {})
            result = function(*args, **kwargs or {})
            return result.as_subclass(cls) if type(result) is Tensor and result.is_floating_point() else result


def forward(layer: Layer, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    layer.check(hidden_states)
    require(hidden_states.shape[1] > 1, "several tokens: in a decode step it costs the host more than it saves the GPU")
    require(layer.module.index_topk <= checks.MAX_K, f"an index_topk of at most {checks.MAX_K}")
    weights = getattr(layer.module, "scorer", layer.module).weights_proj
    token = _options.set(layer.options)
    try:
        marking = weights.register_forward_hook(lambda module, inputs, out: out.as_subclass(_Marked))
        with marking, too_late_to_hand_back("the patched indexer"):
            return layer.original(hidden_states, *args, **kwargs)
    finally:
        _options.reset(token)


def kind(layer: Layer, hidden_states: Tensor, *_: Any, **__: Any) -> Hashable:
    return layer.kind(hidden_states), hidden_states.shape[1] > 1
