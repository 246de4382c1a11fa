"""What all adapters share."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import torch

PREFILL_BUDGET = 2**29


@dataclasses.dataclass(frozen=True)
class Server:
    """What warming up needs to know."""

    backends: list[Any]
    """Every attention back end of the target model, with those inside the hybrid ones."""
    modules: list[Any]
    """The model's."""
    config: Any
    """The text model's, from Transformers."""
    req_to_token: torch.Tensor
    most_requests: int
    most_rows: int
    """In a prefill batch."""
    most_tokens: int
    """In the cache."""
    prefill: Callable[[int, int], None]
    """Runs the whole model on so many requests of so many tokens each, which are all padding."""

    def backend(self, class_name: str) -> Any:
        """The back end that is of this class, or None."""
        return next((x for x in self.backends if class_name in [kind.__name__ for kind in type(x).__mro__]), None)

    def blank(self, *shape: int, dtype: torch.dtype = torch.int32) -> torch.Tensor:
        """Zeros, whose rows share their memory."""
        return self.req_to_token.new_zeros(shape[-1:], dtype=dtype).expand(shape)


def starts_of(counts: list[int], device: torch.device) -> torch.Tensor:
    """`row_starts`, without waiting for the device."""
    offsets = torch.tensor([0, *itertools.accumulate(counts)], dtype=torch.int32, pin_memory=device.type == "cuda")
    return offsets.to(device, non_blocking=True)


def gatherer(ranks: Any) -> dict[str, Any]:
    """Our keywords for an object that has a `GroupCoordinator` as `group`, a `rank` and a `world`."""

    def all_gather(x: Any) -> Any:
        x = x.view(-1, x.shape[-1])
        ranks.group.all_gather_into_tensor(out := x.new_empty(ranks.world * len(x), x.shape[1]), x)
        return out

    return dict(group=all_gather, rank=ranks.rank, world=ranks.world)
