"""What only the CUDA driver knows: its version, a GPU's real limits, and what its error codes mean."""

import contextlib
import ctypes
import dataclasses
import functools
import logging
from collections.abc import Iterator
from typing import Any

from pallas_kernels.gpu import unstable
from pallas_kernels.gpu.devices import Device

logger = logging.getLogger(__name__)

_DYNAMIC_SHARED_BYTES, _ALLOWS_WIDE_CLUSTERS = 8, 14
"""Attributes of a function."""
_CLUSTER_SHAPE = 4
"""An attribute of a launch."""
_EMPTY_KERNEL = b".version 7.8\n.target sm_90\n.address_size 64\n.visible .entry empty() { ret; }\n"


class _LaunchAttribute(ctypes.Structure):
    _fields_ = [("kind", ctypes.c_int64), ("value", ctypes.c_uint * 16)]


class _Launch(ctypes.Structure):
    _fields_ = [
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.POINTER(_LaunchAttribute)),
        ("attribute_count", ctypes.c_uint),
    ]


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def explain(status: int) -> str:
    _library().cuGetErrorString(status, ctypes.byref(text := ctypes.c_char_p()))
    return f"{(text.value or b'unknown').decode()} (CUDA error {status})"


def _call(name: str, *arguments: object) -> None:
    if status := getattr(_library(), name)(*arguments):
        raise RuntimeError(f"{name} failed: {explain(status)}")


def _ask(name: str, *arguments: object, kind: Any = ctypes.c_int) -> Any:
    """For the functions whose first argument receives the answer."""
    _call(name, ctypes.byref(answer := kind()), *arguments)
    return answer


@contextlib.contextmanager
def _context(index: int) -> Iterator[None]:
    """The one that JAX and torch use too."""
    device = _ask("cuDeviceGet", index)
    _call("cuCtxPushCurrent_v2", _ask("cuDevicePrimaryCtxRetain", device, kind=ctypes.c_void_p))
    try:
        yield
    finally:
        _ask("cuCtxPopCurrent_v2", kind=ctypes.c_void_p)
        _call("cuDevicePrimaryCtxRelease_v2", device)


def _cluster_limit(device: Device, index: int) -> int:
    """For CTAs that each fill a multiprocessor. The driver tells it only for a kernel, so it gets an empty one."""
    with _context(index):
        module = _ask("cuModuleLoadData", _EMPTY_KERNEL, kind=ctypes.c_void_p)
        function = _ask("cuModuleGetFunction", module, b"empty", kind=ctypes.c_void_p)
        _call("cuFuncSetAttribute", function, _ALLOWS_WIDE_CLUSTERS, 1)
        _call("cuFuncSetAttribute", function, _DYNAMIC_SHARED_BYTES, device.shared_bytes)
        launch = _Launch((16, 1, 1), (512, 1, 1), device.shared_bytes)
        return max(_ask("cuOccupancyMaxPotentialClusterSize", function, ctypes.byref(launch)).value, 1)


@functools.cache
def _mention(message: str) -> None:
    logger.warning("pallas-kernels: %s", message)


@functools.cache
def examine(device: Device, index: int) -> Device:
    """Completes what a framework knows of a GPU, and logs once whatever its user should know."""
    device = dataclasses.replace(
        device, assembler=unstable.assembler_version(), driver=_ask("cuDriverGetVersion").value
    )
    if device.obstacle:
        _mention(f"{device.obstacle}, so the ops use plain XLA.")
        return device
    if not device.is_measured:
        _mention(
            f"its authors could only compile for chips like {device.name} ({device.architecture}). "
            "Run `python -m pallas_kernels check` to test the kernels on yours."
        )
    if device.widest_cluster > 1:
        try:
            return dataclasses.replace(device, cluster_limit=_cluster_limit(device, index))
        except RuntimeError as error:  # The driver's own compiler can be switched off. `require_room` still holds.
            logger.info("pallas-kernels assumes the usual cluster sizes: %s", error)
    return device


def require_room(function: int, name: str, threads: int, cluster: int) -> None:
    """Raises unless the current GPU can hold one of a loaded kernel's CTAs, or clusters."""
    handle = ctypes.c_void_p(function)
    shared_bytes = _ask("cuFuncGetAttribute", _DYNAMIC_SHARED_BYTES, handle).value
    if cluster == 1:
        room = _ask("cuOccupancyMaxActiveBlocksPerMultiprocessor", handle, threads, ctypes.c_size_t(shared_bytes))
    else:
        shape = ctypes.pointer(_LaunchAttribute(_CLUSTER_SHAPE, (cluster, 1, 1)))
        launch = _Launch((cluster, 1, 1), (threads, 1, 1), shared_bytes, None, shape, 1)
        room = _ask("cuOccupancyMaxActiveClusters", handle, ctypes.byref(launch))
    if room.value < 1:
        raise RuntimeError(
            f"this GPU has no room for {name}: {cluster} x {threads} threads with {shared_bytes} bytes of shared "
            "memory a thread block; pass implementation='xla'"
        )
