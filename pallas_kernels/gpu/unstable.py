"""Every private JAX call in the package, but for those of `plugin`."""

import contextlib
import contextvars
import dataclasses
import functools
import importlib
import io
import types
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import jax
import numpy as np
from jax._src import xla_bridge
from jax._src.lib import xla_client
from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks
from jax.experimental.mosaic.gpu import core as mosaic_core
from jax.experimental.mosaic.gpu import fragmented_array
from jax.experimental.mosaic.gpu import utils as mosaic_utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.interpreters import mlir
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, func, llvm, nvvm

ir_type = mosaic_utils.dtype_to_ir_type
memref_pointer = mosaic_utils.memref_ptr
backends_have_started = xla_bridge.backends_are_initialized

_target: contextvars.ContextVar[Any] = contextvars.ContextVar("target", default=None)


def ref_type(writes: bool) -> plgpu.RefType:
    """From JAX 0.12 a read-only use must be declared, or the kernel counts as writing its input."""
    options: dict[str, Any] = {"write": writes} if hasattr(plgpu.RefType, "write") else {}
    return plgpu.RefType(**options)


def without_varying(context: Any) -> Any:
    """Of a lowering rule. Under `shard_map` a kernel refuses a ref whose type says that it differs between devices."""
    plain = [x.update(manual_axis_type=x.manual_axis_type.update(varying=frozenset())) for x in context.avals_in]
    return context.replace(avals_in=plain)


def is_for_export(context: Any) -> bool:
    return bool(context.module_context.lowering_parameters.for_export)


def lowering_devices(context: Any) -> list[Any]:
    """This process's devices of the platform that is being lowered for; none if that is not at hand."""
    backend = context.module_context.backend
    return backend.local_devices() if backend else []


def for_partitioner(context: Any) -> Any:
    """A context in which `custom_partitioning` can be lowered. None if it has nothing to do, or cannot be kept."""
    module, axes = context.module_context, context.module_context.axis_context
    if is_for_export(context) or not module.backend or not jax.config.jax_use_shardy_partitioner:
        return None
    if not 1 < getattr(axes, "num_devices", 1) <= module.backend.device_count():
        return None
    # It uses the devices only as numbers. Declaring a need for them would forbid lowering without any.
    devices = tuple(module.backend.devices()[: axes.num_devices])
    axes = dataclasses.replace(axes, device_assignment=devices, abstract_mesh=None)
    return context.replace(module_context=module.replace(axis_context=axes))


def as_named(sharding: Any, ndim: int) -> jax.NamedSharding:
    """One of the partitioner's shardings, on a mesh that has an axis for each of the array's and one for replicas."""
    tiles, devices = sharding._to_xla_hlo_sharding(ndim), np.array(sharding._device_assignment)
    sizes, order = [1] * ndim, None
    if tiles.is_tiled():
        sizes, order = tiles.tile_assignment_dimensions()[:ndim], tuple(tiles.tile_assignment_devices())
    names = [f"axis{i}" for i in range(ndim)]
    mesh = jax.sharding.Mesh(devices.reshape(*sizes, -1), (*names, "replicas"))
    return jax.NamedSharding(mesh, jax.P(*names), _logical_device_ids=order)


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


def pass_grid(module: bytes, place: int, cluster: int) -> bytes:
    """Makes a module's launch take its number of clusters from a place in its array of operand pointers.

    Pallas has only static grids, but a grid is no part of a kernel's code: the host function gives it to the driver.
    """
    with mlir.make_ir_context() as context, ir.Location.unknown():
        mosaic_core.dialect.register_dialect(context)
        allowed, context.allow_unregistered_dialects = context.allow_unregistered_dialects, True
        try:
            editable = mosaic_core._run_serde_pass(ir.Module.parse(module), serialize=False)
        finally:
            context.allow_unregistered_dialects = allowed
        (host,) = (op.entry_block for op in editable.body if isinstance(op, func.FuncOp) and not op.is_external)
        (launch,) = (op for op in host if op.operation.name == "gpu.launch")
        with ir.InsertionPoint(launch):
            word = ir.IntegerType.get_signless(64)
            passed = llvm.load(word, mosaic_utils.getelementptr(host.arguments[1], [place], word))
            blocks = arith.muli(passed, mosaic_utils.c(cluster, word))
            launch.operands[1] = arith.index_cast(ir.IndexType.get(), blocks)  # After the stream comes the grid's x.
        mosaic_core._run_serde_pass(editable, serialize=True).operation.write_bytecode(
            edited := io.BytesIO(), desired_version=0
        )
    return edited.getvalue()


def hint_latest_copy(policy: int) -> None:
    """While lowering: gives L2 a policy for the TMA copy just emitted. Pallas has no argument for that."""
    *_, copy = ir.InsertionPoint.current.block.operations
    if isinstance(copy, nvvm.CpAsyncBulkTensorGlobalToSharedClusterOp):
        nvvm.cp_async_bulk_tensor_shared_cluster_global(
            copy.dstMem, copy.tmaDescriptor, list(copy.coordinates), copy.mbar, [],
            l2_cache_hint=mosaic_utils.c(policy, ir.IntegerType.get_signless(64)), predicate=copy.predicate,
        )  # fmt: skip
        copy.operation.erase()
    elif isinstance(copy, llvm.InlineAsmOp) and "complete_tx::bytes [" in copy.asm_string.value:  # From JAX 0.12.
        hinted = copy.asm_string.value.replace("::bytes [", "::bytes.L2::cache_hint [").replace(";", f", {policy};")
        copy.asm_string = ir.StringAttr.get(hinted)


def arrive_again_after_copies() -> None:
    """While lowering: at the barrier just arrived at, since Pallas lets no other instruction have its address."""
    *_, arrival = ir.InsertionPoint.current.block.operations
    assert "mbarrier.arrive" in str(arrival), "this release of JAX lowers an arrival in another way"
    with ir.InsertionPoint(arrival):
        nvvm.cp_async_mbarrier_arrive(arrival.operands[0], noinc=True)


@functools.cache
def assembler_version() -> int:
    """The newest PTX version of the `ptxas` that Mosaic will use, as 90 for 9.0; 0 if it has none that works."""
    try:
        return int(importlib.import_module("jax._src.lib.mosaic_gpu")._mosaic_gpu_ext._get_ptxas_isa_version())
    except (ImportError, AttributeError, RuntimeError, ValueError):
        return 0


@contextlib.contextmanager
def interpreting_strictly() -> Iterator[Callable[[], bool]]:
    """For one run of Pallas's GPU interpreter. Gives a function that says whether it has raced, which it only prints.

    A copy beyond a ref is made an error. TMA would clip it, but a direct launch does not tell TMA where a ref ends.
    """
    with (
        mock.patch.object(gpu_callbacks.AsyncCopyGmemToSmemTask, "out_of_bounds_source_fill", None),
        mock.patch.object(gpu_callbacks.AsyncCopySmemToGmemTask, "clips_out_of_bounds_destination", False),
    ):
        try:
            yield lambda: gpu_callbacks.get_races().races_found
        finally:
            gpu_callbacks.reset_gpu_interpret_mode_state()
