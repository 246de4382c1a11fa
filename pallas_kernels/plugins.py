"""The entry points that engines load in each of their processes. Unless asked to serve, they import nothing."""

import importlib
import os
from typing import Any

SGLANG_SETTING, VLLM_SETTING = "PALLAS_KERNELS_SGLANG", "PALLAS_KERNELS_VLLM"


def asked(setting: str) -> str:
    """Its value; empty if the plugin is off."""
    return "" if (value := os.environ.get(setting, "").strip()) == "0" else value


def sglang() -> None:
    if asked(SGLANG_SETTING):
        importlib.import_module("pallas_kernels.bridge.sglang.plugin").register()


def vllm() -> None:
    """Only a worker imports the plugin. vLLM's other processes fork, which they should not after importing JAX."""
    if not asked(VLLM_SETTING):
        return
    workers = importlib.import_module("vllm.v1.worker.worker_base").WorkerWrapperBase
    init_device = workers.init_device

    def init_device_and_plugin(self: Any) -> None:
        init_device(self)
        importlib.import_module("pallas_kernels.bridge.vllm.plugin").register(self.worker)

    workers.init_device = init_device_and_plugin
