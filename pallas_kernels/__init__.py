"""Exact, deterministic GPU kernels for long-context LLM serving. For torch tensors, see `pallas_kernels.bridge`.

One selection rule holds everywhere: the higher score wins, then the lower index; -0 equals +0; NaN ranks as -inf.
Results ascend by index and end in -1. `implementation` is "pallas", "xla", or None for the kernels where they can run.
"""

import importlib.util
from typing import TYPE_CHECKING

from pallas_kernels import source  # noqa: F401 - it notes the files before any other is read

if TYPE_CHECKING:
    from pallas_kernels.api import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        """Importing the package must not import JAX, since engines load `plugins` whether it is wanted or not."""
        if name.startswith("_") and name != "__all__":  # Tools probe every module for such names.
            raise AttributeError(name)
        if importlib.util.find_spec(f"{__name__}.{name}"):
            return importlib.import_module(f"{__name__}.{name}")
        api = importlib.import_module(f"{__name__}.api")
        globals().update({x: getattr(api, x) for x in ("__all__", *api.__all__)})
        if name not in globals():
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return globals()[name]

    def __dir__() -> list[str]:
        return [*__getattr__("__all__"), *globals()]
