"""The `sglang.srt.plugins` entry point: it puts the adapters round SGLang's functions, if it is asked to."""

import functools
import importlib
import importlib.metadata
import logging
import os
from collections.abc import Callable
from typing import Any

from pallas_kernels.bridge.sglang import indexers, kda, minimax, selection

SETTING, VERSION = "PALLAS_KERNELS_SGLANG", "1.0.1"
_KERNELS, _ATTENTION = "sglang.kernels.ops", "sglang.srt.layers.attention"

logger = logging.getLogger(__name__)
_handed_back: set[str] = set()


def _in(module: str, *adapters: Callable[..., Any]) -> dict[str, Callable[..., Any]]:
    return {f"{module}.{adapter.__name__}": adapter for adapter in adapters}


TARGETS: dict[str, dict[str, Callable[..., Any]]] = {
    "indexer": _in(f"{_ATTENTION}.dsv4.v41_indexer", indexers.make_full_topk_indexer, indexers.make_candidate_indexer),
    "scorer": _in(f"{_KERNELS}.attention.dsv4.fp4_indexer", selection.fp4_index_logits_paged),
    "topk": _in(
        f"{_KERNELS}.attention.dsv4.topk", selection.topk_transform_paged_v2, selection.topk_transform_ragged_v2
    )
    | _in(f"{_KERNELS}.attention.deep_select", selection.topk_page_transform),
    "minimax": _in(
        f"{_KERNELS}.attention.minimax_sparse.decode.flash_with_topk_idx", minimax.flash_decode_with_topk_idx
    )
    | {f"{_ATTENTION}.minimax_sparse_ops.indexer_cp.MiniMaxIndexerCP.__call__": minimax.indexer_cp_call},
    "kda": _in(f"{_KERNELS}.attention.kda_decode_mtp", kda.fused_kda_decode_mtp_dspark)
    | _in(f"{_KERNELS}.attention.linear.fused_kda_conv_recurrent_verify", kda.fused_kda_conv_gating_verify)
    | _in(f"{_KERNELS}.attention.linear.kda_replayssm_spec_decode", kda.commit_kda_replayssm_after_verify)
    | _in(f"{_KERNELS}.mamba.mamba_state_scatter_triton", kda.scatter_mamba_states_after_mtp_verify),
}


def _around(ours: Callable[..., Any]) -> Callable[..., Any]:
    def hook(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            return ours(*args, **kwargs)
        except (ValueError, TypeError) as reason:
            if ours.__name__ not in _handed_back:
                _handed_back.add(ours.__name__)
                logger.warning("%s hands some calls back to SGLang, the first because: %s", ours.__name__, reason)
        return original(*args, **kwargs)

    return hook


class _Backed:
    """One of our indexer objects, with SGLang's behind it for whatever ours lacks or refuses."""

    def __init__(self, ours: Any, theirs: Any) -> None:
        self._ours, self._theirs = ours, theirs

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._ours if hasattr(self._ours, name) else self._theirs, name)
        if callable(found) and hasattr(self._ours, name):
            return functools.partial(_around(found), getattr(self._theirs, name))
        return found


def _around_factory(ours: Callable[..., Any]) -> Callable[..., Any]:
    def hook(original: Callable[..., Any], /, **kwargs: Any) -> Any:
        theirs = original(**kwargs)
        if (made := _around(ours)(lambda **_: theirs, **kwargs)) is theirs:
            return theirs
        return tuple(map(_Backed, made, theirs)) if isinstance(made, tuple) else _Backed(made, theirs)

    return hook


def register() -> None:
    """`PALLAS_KERNELS_SGLANG` is 1 for every family of `TARGETS`, or names some with commas between."""
    asked = os.environ.get(SETTING, "").strip()
    if asked in ("", "0"):
        return
    families = list(TARGETS) if asked == "1" else [name.strip() for name in asked.split(",")]
    if not TARGETS.keys() >= set(families):
        raise ValueError(f"{SETTING} must be 0, 1 or some of {','.join(TARGETS)}, got {asked!r}")
    if (found := importlib.metadata.version("sglang")).partition("+")[0] != VERSION:
        logger.warning("pallas-kernels replaces nothing: it knows SGLang %s, and this is %s", VERSION, found)
        return
    hooks = importlib.import_module("sglang.srt.plugins.hook_registry")
    for family in families:
        for target, adapter in TARGETS[family].items():
            hook = (_around_factory if family == "indexer" else _around)(adapter)
            hooks.HookRegistry.register(target, hook, hooks.HookType.AROUND)
        logger.warning("pallas-kernels replaces %s", ", ".join(TARGETS[family]))
