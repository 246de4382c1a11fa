"""The entry points that engines load in each of their processes. Unless asked to serve, they import nothing."""

import importlib
import os

SGLANG_SETTING = "PALLAS_KERNELS_SGLANG"


def asked_of_sglang() -> str:
    """The setting's value; empty if the plugin is off."""
    return "" if (asked := os.environ.get(SGLANG_SETTING, "").strip()) == "0" else asked


def sglang() -> None:
    if asked_of_sglang():
        importlib.import_module("pallas_kernels.bridge.sglang.plugin").register()
