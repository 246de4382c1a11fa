"""Every private JAX call and version check in the package."""

import contextlib
import contextvars
import ctypes
import functools
import importlib.metadata
import importlib.util
import pathlib
import types
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax._src import xla_bridge
from jax._src.lib import xla_client
from jax.experimental.mosaic.gpu import core as mosaic_core
from jax.experimental.mosaic.gpu import fragmented_array
from jax.experimental.mosaic.gpu import utils as mosaic_utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.core import Primitive
from jax.interpreters import mlir

ir_type = mosaic_utils.dtype_to_ir_type
memref_pointer = mosaic_utils.memref_ptr
backends_have_started = xla_bridge.backends_are_initialized

type Entry = Callable[[int, bytes], None]
"""`entry(stream, the array of operand pointers)` enqueues a compiled kernel."""

_target: contextvars.ContextVar[Any] = contextvars.ContextVar("target", default=None)


def ref_type(writes: bool) -> Any:
    """From JAX 0.12 a read-only use must be declared, or the kernel counts as writing its input."""
    options: dict[str, Any] = {"write": writes} if hasattr(plgpu.RefType, "write") else {}
    return plgpu.RefType(**options)


_unvary = Primitive("pallas_kernels_unvary")
_unvary.def_abstract_eval(lambda x: x.update(manual_axis_type=x.manual_axis_type.update(varying=frozenset())))
mlir.register_lowering(_unvary, lambda _, x: [x])


def forget_varying(x: jax.Array) -> jax.Array:
    """Under `shard_map` a kernel refuses a ref whose type says that it differs between devices."""
    return _unvary.bind(x) if jax.typeof(x).manual_axis_type.varying else x


class _JaxWithTarget:
    """Stands in for `jax` inside Mosaic, whose question about the first device would start the GPU back end."""

    def __getattr__(self, name: str) -> Any:
        return getattr(jax, name)

    def local_devices(self, *args: Any, **kwargs: Any) -> list[Any]:
        return [target] if (target := _target.get()) else jax.local_devices(*args, **kwargs)


def _remember_assembler_version() -> None:
    """Mosaic asks for it, by starting `ptxas`, at every conversion of a bool."""
    extension = getattr(getattr(fragmented_array, "mgpu_lib", None), "_mosaic_gpu_ext", None)
    if extension and hasattr(extension, "_get_ptxas_isa_version"):
        extension._get_ptxas_isa_version = functools.cache(extension._get_ptxas_isa_version)


@functools.cache
def _host_device() -> Any:
    """Installs the redirections, and returns a CPU device that belongs to no JAX back end."""
    _remember_assembler_version()
    infer = mosaic_utils._infer_arch
    mosaic_utils._infer_arch = lambda: target.capability if (target := _target.get()) else infer()
    mosaic_core.jax = _JaxWithTarget()  # type: ignore[assignment]
    client: Any = xla_client.make_cpu_client(num_devices=1)
    return client.local_devices()[0]


@contextlib.contextmanager
def lowering_for(capability: tuple[int, int], shared_bytes: int) -> Iterator[None]:
    """Lowers for the named GPU without starting a JAX back end, so that JAX reserves none of its memory."""
    token = _target.set(types.SimpleNamespace(capability=capability, shared_memory_per_block_optin=shared_bytes))
    try:
        with jax.default_device(_host_device()):
            yield
    finally:
        _target.reset(token)


@functools.cache
def _plugin() -> pathlib.Path | None:
    if importlib.util.find_spec("jax_plugins") is None:
        return None
    for name in ("xla_cuda13", "xla_cuda12"):
        if (spec := importlib.util.find_spec(f"jax_plugins.{name}")) and spec.origin:
            return pathlib.Path(spec.origin).with_name("xla_cuda_plugin.so")
    return None


@functools.cache
def _plugin_version(plugin: pathlib.Path) -> str:
    """A plugin that no installer recorded is taken to be JAX's own."""
    name = f"jax-{plugin.parent.name.removeprefix('xla_')}-pjrt"
    return next((found.version for found in importlib.metadata.distributions(name=name)), jax.__version__)


def direct_launch_obstacle() -> str | None:
    """Why kernels cannot be launched outside XLA with this installation, or None if they can."""
    if (plugin := _plugin()) is None:
        return "JAX's CUDA plugin is not installed (install the cuda13 or cuda12 extra)"
    if jax.__version_info__ not in ((0, 11, 2), (0, 12, 1)):
        return f"the launch signature of JAX {jax.__version__} is unknown (0.11.2 and 0.12.1 are known)"
    if (version := _plugin_version(plugin)) != jax.__version__:  # The launch signature is the plugin's.
        return f"JAX's CUDA plugin is version {version}, and JAX is {jax.__version__}"
    return None


def load_module(module: bytes, device_index: int) -> Entry:
    """Compiles a Mosaic GPU module to machine code and loads it into the current CUDA context."""
    pointer = ctypes.c_void_p
    compile_ = ctypes.CDLL(str(_plugin())).MosaicGpuCompile
    compile_.argtypes, compile_.restype = [ctypes.c_char_p, ctypes.c_int], ctypes.POINTER(pointer)
    handle = compile_(module, len(module))
    if not handle:
        raise RuntimeError("Mosaic GPU could not compile the kernel; its log is on standard error")
    if jax.__version_info__ < (0, 12, 1):
        return functools.partial(ctypes.CFUNCTYPE(None, pointer, pointer, pointer)(handle[1]), handle[0])
    host = ctypes.CFUNCTYPE(None, pointer, pointer, pointer, pointer, ctypes.c_int)(handle[1])
    context, function = handle[2], handle[0]
    return lambda stream, operands: host(context, function, stream, operands, device_index)
