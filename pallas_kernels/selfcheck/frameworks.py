"""The two ways in which kernels are launched, as functions of NumPy arrays."""

import dataclasses
import importlib
import importlib.util
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import pallas_kernels as pk


@dataclasses.dataclass(frozen=True)
class Framework:
    name: str
    place: Callable[[np.ndarray], Any]
    fetch: Callable[[Any], np.ndarray]
    wait: Callable[[Any], object]
    ops: Any

    def bind(self, name: str, arguments: dict[str, Any]) -> Callable[[], Any]:
        """A call of the op's kernels, with its arrays on the device."""
        placed = jax.tree.map(lambda x: self.place(x) if isinstance(x, np.ndarray) else x, arguments)
        return lambda: getattr(self.ops, name)(**placed, implementation="pallas")


def with_jax() -> Framework:
    return Framework("JAX", jax.device_put, np.asarray, jax.block_until_ready, pk)


def with_torch(device: str) -> Framework:
    """Arrays cross as bytes, since torch knows none of NumPy's added types."""
    torch = importlib.import_module("torch")

    def place(x: np.ndarray) -> Any:
        return torch.tensor(np.ascontiguousarray(x).view(np.uint8), device=device).view(getattr(torch, x.dtype.name))

    def fetch(x: Any) -> np.ndarray:
        return np.asarray(x.cpu().view(torch.uint8)).view(jax.numpy.dtype(str(x.dtype).removeprefix("torch.")))

    wait = (lambda _: torch.cuda.synchronize()) if device == "cuda" else lambda _: None
    return Framework("torch", place, fetch, wait, importlib.import_module("pallas_kernels.bridge"))


def torch_has_a_gpu() -> bool:
    return bool(importlib.util.find_spec("torch") and importlib.import_module("torch").cuda.is_available())
