"""Turns a kernel into something that can be launched without XLA."""

from typing import Any

from jaxlib.mlir import ir

from pallas_kernels.gpu import cache, unstable
from pallas_kernels.gpu.devices import Device
from pallas_kernels.gpu.kernel import Kernel


def lower(kernel: Kernel, device: Device) -> bytes:
    """The kernel's serialised Mosaic GPU module. Needs no GPU and starts no JAX back end."""
    with unstable.lowering_for(device.capability, device.shared_bytes):
        program = kernel.trace().lower(lowering_platforms=("cuda",)).compiler_ir()
    modules = []

    def visit(op: Any) -> ir.WalkResult:
        if op.name == "stablehlo.custom_call" and op.attributes["call_target_name"].value.startswith("mosaic_gpu"):
            modules.append(op.attributes["mhlo.backend_config"]["module"].value_bytes)
        return ir.WalkResult.ADVANCE

    program.operation.walk(visit)
    (module,) = modules
    return bytes(module) if kernel.grid else unstable.pass_grid(bytes(module), kernel.arguments, kernel.cluster)


def module_of(kernel: Kernel, device: Device) -> bytes:
    """`lower`, through the cache. That knows only this package's source, so it keeps no kernel from elsewhere."""
    if not kernel.body.__module__.startswith("pallas_kernels."):
        return lower(kernel, device)
    target = f"{device.architecture} {device.shared_bytes} {device.assembler}"
    return cache.fetch(f"{target} {kernel.description}", lambda: lower(kernel, device))
