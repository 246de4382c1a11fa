"""What the adapters for Transformers share."""

import dataclasses
import sys
from collections.abc import Callable, Hashable
from typing import Any

import torch

from pallas_kernels.bridge import dispatch
from pallas_kernels.bridge.hooks import require


@dataclasses.dataclass(frozen=True)
class Layer:
    """An adapter takes this, then the arguments of the layer's `forward`."""

    module: Any
    original: Callable[..., Any]
    implementation: str

    @property
    def options(self) -> dict[str, Any]:
        """For our ops. Only XLA ever copies."""
        return dict(implementation=self.implementation)

    def helper(self, name: str) -> Any:
        """A function from the model's own file."""
        return getattr(sys.modules[type(self.module).__module__], name)

    def check(self, hidden_states: torch.Tensor) -> None:
        require(not self.module.training, "a model in evaluation mode")
        if self.implementation != "xla" and (obstacle := dispatch.obstacle_on(hidden_states.device)):
            raise ValueError(obstacle)

    def kind(self, hidden_states: torch.Tensor) -> Hashable:
        return (
            id(self.module),
            self.module.training,
            hidden_states.dtype,
            hidden_states.device,
            torch.is_autocast_enabled(),
        )
