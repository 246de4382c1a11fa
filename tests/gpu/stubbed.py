"""What the toolchain's tests run over the stub driver: `python -m tests.gpu.stubbed SCENARIO`. It needs no GPU."""

import ctypes
import dataclasses
import sys
import threading

import torch

from pallas_kernels import bridge
from pallas_kernels.bridge import runtime
from pallas_kernels.gpu import driver, plugin
from pallas_kernels.gpu.devices import B200, H100
from tests import offline
from tests.bridge import two_devices


def set_stub(name, value):
    ctypes.c_int.in_dll(two_devices.driver, name).value = value


def attempt(label, width=64):
    bridge.plans.sites.clear()
    try:
        bridge.top_k(torch.zeros(1, width).as_subclass(two_devices.ON[0]), 3)
        print(label, "launched", offline.Launch.in_dll(two_devices.driver, "last_launch").grid[0], flush=True)
    except RuntimeError as error:
        print(label, "raised", error, flush=True)


def failures():
    set_stub("load_status", 209)
    attempt("load")
    set_stub("load_status", 0), set_stub("cluster_limit", 2)
    attempt("guessed", 131072)
    runtime.describe_device = lambda index: driver.examine(H100, index)
    attempt("asked", 131072)
    set_stub("launch_status", 719)
    attempt("has status" if plugin._launcher_arguments() == plugin._WITH_STATUS else "no status", 131072)
    set_stub("launch_status", 0)
    threading.Thread(target=lambda: (threading.main_thread().join(), attempt("late"))).start()


def toolchain():
    for device in (
        H100,
        B200,
        dataclasses.replace(B200, multiprocessors=100),
        dataclasses.replace(B200, capability=(10, 7)),
    ):
        print(device.architecture, driver.examine(device, 0).obstacle, flush=True)


if __name__ == "__main__":
    two_devices.pretend_to_have_them()
    globals()[sys.argv[1]]()
