"""What `python -m pallas_kernels` says about this machine."""

import importlib.metadata

import jax

from pallas_kernels import dispatch, source
from pallas_kernels.gpu import cache, plugin
from pallas_kernels.op import OPS, choose


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def lines() -> list[str]:
    target, obstacle = dispatch.find_target()
    device, reason = jax.devices()[0].device_kind, obstacle
    if target:
        gpu = target.device
        device = (
            f"{gpu.name}, {gpu.architecture}, {gpu.multiprocessors} multiprocessors, {gpu.shared_bytes // 1024} KiB"
        )
        reason = obstacle or f"{gpu.architecture} is {'measured' if gpu.capability == (9, 0) else 'only compiled'}"
    direct = obstacle or plugin.obstacle()
    return [
        f"Device:   {device}",
        f"Versions: {', '.join(f'{x} {_version(x)}' for x in ('pallas-kernels', 'jax', 'jaxlib', 'torch'))}",
        f"Source:   {source.digest()}",
        f"Torch:    {f'through DLPack, as {direct}' if direct else 'direct launch'}",
        f"Cache:    {cache.folder() or 'off'}",
        "",
        *(
            f"{name:24}{choose(op, None, obstacle):8}{reason if op.launch else 'it has no kernel'}"
            for name, op in sorted(OPS.items())
        ),
    ]
