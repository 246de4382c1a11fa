"""The tests mirror the package. Whatever runs any of them, pytest or a child process, starts here."""

import gc
import os

# Tracing makes millions of objects that stay. At Python's own pace, searching them for cycles takes a third of the time.
gc.set_threshold(200_000, 20, 20)

# On a CPU the references run once, on small arrays, so that compiling them takes longer than running them.
QUICK_COMPILES = "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
if os.environ.get("JAX_PLATFORMS") == "cpu":
    os.environ.setdefault("XLA_FLAGS", QUICK_COMPILES)
