"""What `python -m pallas_kernels` says about this machine."""

import importlib.metadata
import platform
from typing import Any

import jax

from pallas_kernels import dispatch, source
from pallas_kernels.gpu import cache, plugin
from pallas_kernels.gpu.devices import cuda_release
from pallas_kernels.op import OPS, Op, choose


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def machine() -> list[str]:
    target, obstacle = dispatch.find_target()
    lines = [f"Device:   {jax.devices()[0].device_kind}"]
    if gpu := target and target.device:
        sizes = (
            f"{gpu.multiprocessors} multiprocessors, {gpu.shared_bytes // 1024} KiB, clusters of {gpu.widest_cluster}"
        )
        driver = f"for CUDA {gpu.driver // 1000}.{gpu.driver % 1000 // 10}" if gpu.driver else "unknown"
        assembler = f"of CUDA {cuda_release(gpu.assembler)}" if gpu.assembler else "not found"
        lines = [f"Device:   {gpu.name}, {gpu.architecture}, {sizes}", f"CUDA:     driver {driver}, ptxas {assembler}"]
    direct = obstacle or plugin.obstacle()
    versions = [f"{x} {_version(x)}" for x in ("pallas-kernels", "jax", "jaxlib", "torch")]
    return [
        *lines,
        f"Versions: {', '.join(versions)}, Python {platform.python_version()} on {platform.machine()}",
        f"Source:   {source.digest()}",
        f"Torch:    {f'through DLPack, as {direct}' if direct else 'direct launch'}",
    ]


def _choice(op: Op[Any]) -> str:
    """What runs, and why."""
    target, obstacle = dispatch.find_target()
    reason = obstacle = op.obstacle_on(target.device) if target else obstacle
    if target and not obstacle:
        reason = f"{target.device.architecture} is {'measured' if target.device.is_measured else 'only compiled'}"
    return f"{choose(op, None, obstacle):8}{reason if op.launch else 'it has no kernel'}"


def lines() -> list[str]:
    choices = (f"{name:24}{_choice(op)}" for name, op in sorted(OPS.items()))
    return [*machine(), f"Cache:    {cache.folder() or 'off'}", "", *choices]
