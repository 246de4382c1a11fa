"""Compiles kernels and loads them onto a device, each once. One is lowered while the earlier ones are assembled."""

import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

from pallas_kernels.bridge import runtime
from pallas_kernels.gpu import compiler, plugin
from pallas_kernels.gpu.kernel import Kernel

entries: dict[tuple[Kernel, int], plugin.Entry] = {}
_compiling = threading.Lock()
_MOST_THREADS = 8


def _missing(wanted: Iterable[tuple[Kernel, int]]) -> list[tuple[Kernel, int]]:
    return [key for key in dict.fromkeys(wanted) if key not in entries]


def load(wanted: Iterable[tuple[Kernel, int]], report: Callable[[int, int], None] = lambda done, total: None) -> None:
    """Adds kernels, each with its device's index, to `entries`. Only a caller that lacks one waits for others."""
    if not (missing := _missing(wanted)):
        return
    with _compiling:
        missing, known, reporting = _missing(missing), len(entries), threading.Lock()

        def assemble(kernel: Kernel, index: int, module: bytes) -> None:
            with runtime.on_device(index):
                runtime.bind_context(index)
                entry = plugin.load(kernel, module, index)
            with reporting:
                entries[kernel, index] = entry
                report(len(entries) - known, len(missing))

        report(0, len(missing))
        with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as threads:
            futures = []
            for kernel, index in missing:
                module = compiler.module_of(kernel, runtime.describe_device(index))
                try:
                    futures.append(threads.submit(assemble, kernel, index, module))
                except RuntimeError:  # Once the main thread has returned, Python starts no others.
                    assemble(kernel, index, module)
            for future in futures:
                future.result()
