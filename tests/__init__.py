"""The tests mirror the package. Whatever runs any of them, pytest or a child process, starts here."""

import gc
import os

# Tracing makes millions of objects that stay. At Python's own pace, searching them for cycles is a third of its time.
gc.set_threshold(200_000, 20, 20)

os.environ.setdefault("PJRT_NPROC", "32")  # See `tile_interpreter`.

# Most references run once, on small arrays. These flags more than halve the time to compile them.
if os.getenv("JAX_PLATFORMS") == "cpu":
    os.environ.setdefault(
        "XLA_FLAGS",
        "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters --xla_llvm_disable_expensive_passes=true "
        "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1",
    )
