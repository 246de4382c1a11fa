"""Compiles kernels and loads them onto a device, each once. One is lowered while the earlier ones are assembled."""

import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

from pallas_kernels.bridge import runtime
from pallas_kernels.gpu import compiler, unstable
from pallas_kernels.gpu.kernel import Kernel

entries: dict[tuple[Kernel, int], unstable.Entry] = {}
_lock = threading.Lock()
_MOST_THREADS = 8


def load(wanted: Iterable[tuple[Kernel, int]], report: Callable[[int, int], None] = lambda done, total: None) -> None:
    """Adds kernels, each with its device's index, to `entries`."""
    with _lock:
        missing = [key for key in dict.fromkeys(wanted) if key not in entries]
        known, reporting = len(entries), threading.Lock()

        def assemble(kernel: Kernel, index: int, module: bytes) -> None:
            with runtime.on_device(index):
                runtime.bind_context(index)
                entry = unstable.load_module(module, index)
            with reporting:
                entries[kernel, index] = entry
                report(len(entries) - known, len(missing))

        report(0, len(missing))
        with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as threads:
            modules = ((*key, compiler.module_of(key[0], runtime.describe_device(key[1]))) for key in missing)
            for future in [threads.submit(assemble, *module) for module in modules]:
                future.result()
