"""The bridge over the stub driver's two devices: `python -m tests.bridge.two_devices`. It needs no GPU."""

import contextlib
import ctypes
import threading

import torch

from pallas_kernels import bridge
from pallas_kernels.bridge import loading, runtime
from pallas_kernels.gpu import compiler
from pallas_kernels.gpu.devices import H100
from tests import offline

driver = offline.load_stub()
ON = [type("Placed", (torch.Tensor,), {"device": torch.device("cuda", i)}) for i in range(2)]
allocated_on = []


@contextlib.contextmanager
def on_device(index):
    before = driver.get_device()
    driver.set_device(index)
    yield
    driver.set_device(before)


def empty(shape, strides, dtype):
    allocated_on.append(driver.get_device())
    return torch.empty(shape, dtype=dtype)


def last_launch():
    devices = [ctypes.c_long.in_dll(driver, name).value for name in ("loaded_on", "launched_on")]
    return *devices, offline.Launch.in_dll(driver, "last_launch").stream - 100, allocated_on[-1]


def call_from_the_other_device(index):
    with on_device(1 - index):
        bridge.top_k(torch.zeros(2, 64).as_subclass(ON[index]), 3)
        assert driver.get_device() == 1 - index
    print(index, *last_launch())


def pretend_to_have_them():
    runtime.on_device, runtime.current_device, runtime.empty_on_current_device = on_device, driver.get_device, empty
    runtime.current_stream, runtime.bind_context = (100).__add__, lambda index: None
    runtime.describe_device = lambda index: H100
    runtime.matcher = lambda tensors, *_: lambda *others: others[0].device == tensors[0].device


if __name__ == "__main__":
    pretend_to_have_them()
    lowered, lower = [], compiler.lower
    compiler.lower = lambda *arguments: lowered.append(arguments) or lower(*arguments)
    call_from_the_other_device(1)
    call_from_the_other_device(0)
    (thread := threading.Thread(target=call_from_the_other_device, args=(1,))).start()
    thread.join()
    print(f"lowered {len(lowered)}, loaded {len(loading.entries)}", flush=True)
