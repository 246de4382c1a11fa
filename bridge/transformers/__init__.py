"""`patch(model)`, which gives a Transformers model's layers our kernels."""

import dataclasses
import functools
import importlib.metadata
import logging
from collections.abc import Callable, Hashable
from typing import Any

import torch

from pallas_kernels.bridge.hooks import Hook, Tally
from pallas_kernels.bridge.transformers import attention, delta, indexer, minimax, top_k
from pallas_kernels.bridge.transformers.common import Layer
from pallas_kernels.op import Implementation

__all__ = ["Patch", "patch"]

_VERSIONS = "5.17.", "5.18.", "5.19."
_KDA, _GDN = ("kda", delta.forward_kda, delta.kind), ("gdn", delta.forward_gdn, delta.kind)
_TOP_K = "top_k", top_k.forward, top_k.kind
_LATENT = "attention", attention.forward_latent, attention.latent_kind
_BLOCKS = "minimax.attention", attention.forward_blocks, attention.blocks_kind
_ADAPTERS: dict[str, tuple[str, Callable[..., Any], Callable[..., Hashable]]] = {
    **dict.fromkeys(("KimiLinearDeltaAttention", "Glm5NextTextLinearAttention"), _KDA),
    **dict.fromkeys(("Qwen3NextGatedDeltaNet", "Qwen3_5GatedDeltaNet", "Qwen3_5MoeGatedDeltaNet"), _GDN),
    "MiniMaxM3VLIndexer": ("minimax.indexer", minimax.forward, minimax.kind),
    **dict.fromkeys(("DeepseekV32Indexer", "GlmMoeDsaIndexer"), ("indexer", indexer.forward, indexer.kind)),
    "DeepseekV4IndexerScorer": ("indexer.scores", indexer.score_compressed, indexer.compressed_kind),
    **dict.fromkeys(("DeepseekV32Attention", "GlmMoeDsaAttention"), _LATENT),
    "MiniMaxM3VLAttention": _BLOCKS,
    **dict.fromkeys(("DeepseekV4Indexer", "Glm5NextTextIndexer"), _TOP_K),
}
"""By the name of a layer's class. A subclass may do something else, and is left alone."""


@dataclasses.dataclass(frozen=True)
class Patch:
    replaced: dict[str, str]
    """What now serves each layer, by the layer's name in the model."""
    _hooks: dict[str, Hook] = dataclasses.field(repr=False)
    _layers: list[Layer] = dataclasses.field(repr=False)

    @property
    def calls(self) -> dict[str, Tally]:
        """How many calls each has served so far, and how many it has left to the model's own code, and why."""
        return {name: hook.tally for name, hook in self._hooks.items()}

    def undo(self) -> None:
        for layer in self._layers:
            setattr(layer.module, _entry(layer.module), layer.original)


def _entry(module: torch.nn.Module) -> str:
    """Accelerate wraps `forward` to move the inputs, and keeps the layer's own under another name."""
    return "_old_forward" if hasattr(module, "_old_forward") else "forward"


def _own_code(layer: Layer, /, *args: Any, **kwargs: Any) -> Any:
    return layer.original(*args, **kwargs)


def _own_code_that_expands(layer: Layer, /, *args: Any, **kwargs: Any) -> Any:
    attention.expand_cache(layer, *args, **kwargs)
    return layer.original(*args, **kwargs)


def _is_wanted(module: torch.nn.Module, sparse_attention: bool) -> bool:
    kind = type(module)
    if not (kind.__module__.startswith("transformers.models.") and kind.__name__ in _ADAPTERS):
        return False
    if _ADAPTERS[kind.__name__] is _BLOCKS:  # This class has MiniMax's dense layers too.
        return sparse_attention and module.indexer is not None
    return sparse_attention or _ADAPTERS[kind.__name__] is not _LATENT


def patch(model: torch.nn.Module, *, implementation: Implementation = None, sparse_attention: bool = True) -> Patch:
    """Replaces, in place, the linear or sparse attention of Kimi, Qwen, MiniMax, DeepSeek and GLM-5.

    No weight changes or is copied, and a cache stays usable by the model's own code. That code still runs in training,
    under `torch.compile`, and for any call that our kernels do not take.

    Args:
        implementation: By default our kernels serve where they can run, and the model's own code elsewhere. With "xla"
            our references serve instead, on any device: slow, but a way to try the patch without a GPU.
        sparse_attention: Attend to the picks alone, in MiniMax-M3, DeepSeek-V3.2 and GLM-5. The last two then
            cache latents, so with Transformers 5.17 their own code needs a new cache after `undo`.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    if implementation not in (None, "pallas", "xla"):
        raise ValueError(f"implementation must be None, 'pallas' or 'xla', got {implementation!r}")
    if not (found := importlib.metadata.version("transformers")).startswith(_VERSIONS):
        raise RuntimeError(f"patch knows the layers of Transformers 5.17 to 5.19, and this is {found}")
    result = Patch({}, {}, [])
    for path, module in model.named_modules():
        if _is_wanted(module, sparse_attention):
            name, adapter, kind = _ADAPTERS[type(module).__name__]
            hook = result._hooks.setdefault(name, Hook(name, adapter, kind, logging.INFO))
            current = getattr(module, _entry(module))
            was_patched = isinstance(current, functools.partial) and isinstance(current.func, Hook)
            layer = Layer(module, current.args[1].original if was_patched else current, implementation or "pallas")
            own_code = _own_code_that_expands if name == "attention" and found.startswith("5.17.") else _own_code
            setattr(module, _entry(module), functools.partial(hook, own_code, layer))
            result.replaced[path] = name
            result._layers.append(layer)
    return result
