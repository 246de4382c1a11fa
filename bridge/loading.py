"""Compiles kernels and loads them onto a device, each once. One is lowered while the earlier ones are assembled."""

import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

from pallas_kernels.bridge import runtime
from pallas_kernels.gpu import compiler, plugin
from pallas_kernels.gpu.kernel import Kernel

type Key = tuple[Kernel, int]
"""With the index of a device."""

entries: dict[Key, plugin.Entry] = {}
_compiling = threading.Lock()
_MOST_THREADS = 8


def _missing(wanted: Iterable[Key]) -> list[Key]:
    return [key for key in dict.fromkeys(wanted) if key not in entries]


def _assemble(kernel: Kernel, index: int, module: bytes) -> None:
    with runtime.on_device(index):
        runtime.bind_context(index)
        entries[kernel, index] = plugin.load(kernel, module, index)


def load(wanted: Iterable[Key], track: Callable[[list[Key]], Iterable[Key]] = iter) -> None:
    """Adds kernels to `entries`. Only a caller that lacks one waits for others. `track` may show the progress."""
    if not (missing := _missing(wanted)):
        return
    with _compiling, ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as threads:
        futures = []
        for kernel, index in track(_missing(missing)):
            module = compiler.module_of(kernel, runtime.describe_device(index))
            try:
                futures.append(threads.submit(_assemble, kernel, index, module))
            except RuntimeError:  # Once the main thread has returned, Python starts no others.
                _assemble(kernel, index, module)
        for future in futures:
            future.result()
