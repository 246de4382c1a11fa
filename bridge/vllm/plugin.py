"""Which of vLLM's functions the plugin hooks, and how. vLLM has no registry of hooks, so they are replaced in place."""

import functools
import inspect
import pkgutil
from collections.abc import Callable
from typing import Any

from pallas_kernels import plugins
from pallas_kernels.bridge import plugin
from pallas_kernels.bridge.hooks import Hook
from pallas_kernels.bridge.plugin import Family
from pallas_kernels.bridge.vllm import delta, fp8

_LAYERS = "vllm.model_executor.layers"
_GDN = f"{_LAYERS}.mamba.gdn.qwen_gdn_linear_attn.QwenGatedDeltaNetAttention"
_KIMI_LINEAR = f"{_LAYERS}.mamba.gdn.kimi_gdn_linear_attn.KimiGatedDeltaNetAttention"
_KIMI = _KIMI_LINEAR, "vllm.models.kimi_k3.nvidia.kda.KimiK3DeltaAttention"


def families() -> dict[str, Family]:
    indexer = Hook("fp8.indexer", fp8.sparse_attn_indexer, fp8.layer_kind, covers=fp8.has_batch)
    layer_hook = functools.partial(Hook, covers=delta.has_batch)
    of_gdn = {
        layer_hook("gdn.layer", delta.gdn, delta.gdn_kind): [f"{_GDN}._forward_core"],
        layer_hook("gdn.layer_with_norm", delta.gdn_with_norm, delta.gdn_kind): [f"{_GDN}._forward_core_fused_norm"],
    }
    of_kda = {layer_hook("kda.layer", delta.kda, delta.layer_kind): [f"{x}._forward" for x in _KIMI]}
    return dict(
        fp8=Family({indexer: [f"{_LAYERS}.sparse_attn_indexer.sparse_attn_indexer"]}, fp8.warm_up),
        kda=Family(of_kda, functools.partial(delta.warm_up, "kda")),
        gdn=Family(of_gdn, functools.partial(delta.warm_up, "gdn")),
    )


def _go_round(target: str, wrapper: Callable[..., Any]) -> None:
    """Inside vLLM's decorator, if there is one, so that a piecewise graph breaks for our code and replays it.

    That also reaches whatever holds the decorated function already, such as its torch op.
    """
    function = pkgutil.resolve_name(target)
    original = inspect.unwrap(function)
    hooked = functools.wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs))
    if function is original:
        owner, _, name = target.rpartition(".")
        setattr(pkgutil.resolve_name(owner), name, hooked)
    else:
        (cell,) = (x for x in function.__closure__ if x.cell_contents is original)
        cell.cell_contents = hooked


class Plugin(plugin.Plugin):
    engine, version, setting = "vLLM", "0.36.0", plugins.VLLM_SETTING

    def _describe(self, server: Any) -> Any:
        """`server` is a worker."""
        return server.vllm_config


@functools.cache
def _applied() -> Plugin | None:
    """Once, though a process may start several workers in turn."""
    if chosen := Plugin.choose(plugins.asked(Plugin.setting), families()):
        for target, wrapper in chosen.wrappers().items():
            _go_round(target, wrapper)
    return chosen


def register(worker: Any) -> Plugin | None:
    """Before it loads the model. Afterwards `collective_rpc("pallas_kernels")` gives each worker's report."""
    if chosen := _applied():
        capture, chosen.has_captured = worker.compile_or_warm_up_model, False

        def capture_and_get_ready() -> Any:
            times = capture()
            chosen.get_ready(worker)
            return times

        worker.compile_or_warm_up_model, worker.pallas_kernels = capture_and_get_ready, chosen.report
    return chosen
