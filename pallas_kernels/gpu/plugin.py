"""Compiling and launching through JAX's CUDA plugin, without XLA.

The plugin's C functions are private, and change. JAX's own launcher for torch must call them rightly, so it is shown
stand-ins, and watched. (It cannot be used itself, because it launches only on the default stream.)
"""

import builtins
import ctypes
import functools
import importlib.metadata
import importlib.util
import pathlib
import types
from collections.abc import Callable
from typing import Any
from unittest import mock

import jax
from jax.experimental.mosaic.gpu import core as mosaic_core

from pallas_kernels.gpu import driver
from pallas_kernels.gpu.kernel import Kernel

type Entry = Callable[[int, bytes], int | None]
"""`entry(stream, the array of operand pointers)` enqueues a compiled kernel, and returns a CUDA error code if any."""

_FUNCTION, _LAUNCHER, _CONTEXT = _HANDLE = "function", "launcher", "context"
"""The words to which the result of compiling points."""
_WITH_STATUS = _FUNCTION, "stream", "operands"
_WITHOUT_STATUS = _CONTEXT, _FUNCTION, "stream", "operands", "device"
"""The launcher's arguments before JAX 0.12, and since. The second form only logs a launch that fails."""


@functools.cache
def _path() -> pathlib.Path | None:
    if importlib.util.find_spec("jax_plugins") is None:
        return None
    for name in ("xla_cuda13", "xla_cuda12"):
        if (spec := importlib.util.find_spec(f"jax_plugins.{name}")) and spec.origin:
            return pathlib.Path(spec.origin).with_name("xla_cuda_plugin.so")
    return None


@functools.cache
def _version(path: pathlib.Path) -> str:
    """A plugin that no installer recorded is taken to be JAX's own."""
    name = f"jax-{path.parent.name.removeprefix('xla_')}-pjrt"
    return next((found.version for found in importlib.metadata.distributions(name=name)), jax.__version__)


def watch(launcher_for_torch: Any) -> tuple[Any, ...] | None:
    """What a function like JAX's passes to the plugin's launcher; None if it works in some other way."""
    foreign, imported = mock.MagicMock(), mock.MagicMock()
    compile_, bind = foreign.CDLL().MosaicGpuCompile, foreign.CFUNCTYPE()
    compile_.return_value = _HANDLE
    imported.cuda.default_stream()._as_parameter_, imported.device().index = "stream", "device"
    stand_ins = {"ctypes": foreign, "__builtins__": vars(builtins) | {"__import__": lambda *_: imported}}
    try:
        launch, _ = types.FunctionType(launcher_for_torch.__code__, launcher_for_torch.__globals__ | stand_ins)(b"")
        launch("operands", "device")
        is_known = len(compile_.call_args.args) == 2 and bind.call_args.args == (_LAUNCHER,)
        return tuple(bind.return_value.call_args.args) if is_known else None
    except Exception:  # Whatever went wrong, it is not a launcher that we know.
        return None


@functools.cache
def _launcher_arguments() -> tuple[Any, ...] | None:
    return watch(getattr(mosaic_core, "_compile_as_torch_gpu_kernel", None))


def obstacle() -> str | None:
    """Why kernels cannot be launched outside XLA with this installation, or None if they can."""
    if (path := _path()) is None:
        return "JAX's CUDA plugin is not installed (install the cuda13 extra)"
    if _launcher_arguments() not in (_WITH_STATUS, _WITHOUT_STATUS):
        return f"JAX {jax.__version__} launches kernels in a way that this release does not know"
    if (version := _version(path)) != jax.__version__:
        return (
            f"JAX's CUDA plugin is version {version}, and JAX is {jax.__version__} (install the same version of both)"
        )
    return None


def load(kernel: Kernel, module: bytes, device_index: int) -> Entry:
    """Compiles a kernel's module to machine code, and loads it into the current CUDA context, which must hold it."""
    pointer = ctypes.c_void_p
    compile_ = ctypes.CDLL(str(_path())).MosaicGpuCompile
    compile_.argtypes, compile_.restype = [ctypes.c_char_p, ctypes.c_int], ctypes.POINTER(pointer)
    if not (handle := compile_(module, len(module))):
        raise RuntimeError(
            f"JAX could not assemble or load {kernel.name}; its log is on standard error. "
            "`python -m pallas_kernels` shows the toolchain, and implementation='xla' needs none of this"
        )
    function = handle[0]
    driver.require_room(function, kernel.name, kernel.threads, kernel.cluster)
    if _launcher_arguments() == _WITH_STATUS:
        return functools.partial(ctypes.CFUNCTYPE(ctypes.c_int, pointer, pointer, pointer)(handle[1]), function)
    launch, context = ctypes.CFUNCTYPE(None, pointer, pointer, pointer, pointer, ctypes.c_int)(handle[1]), handle[2]
    return lambda stream, operands: launch(context, function, stream, operands, device_index)
