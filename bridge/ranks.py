"""The ranks that share an op, from a `torch.distributed` group or an engine's own all-gather."""

from collections.abc import Callable

import torch
from torch import distributed

from pallas_kernels import checks
from pallas_kernels.ranks import Ranks

type Group = distributed.ProcessGroup | Callable[[torch.Tensor], torch.Tensor]


def _keeping_gradient(gathered: torch.Tensor, mine: torch.Tensor, rank: int) -> torch.Tensor:
    """Every rank goes on to the same loss, so a rank's part needs no gradient from the others."""
    if mine.requires_grad:
        gathered[rank] = mine
    return gathered


def _of_process_group(group: distributed.ProcessGroup) -> Ranks[torch.Tensor]:
    """Tensors travel as bytes, because not every back end knows every dtype."""

    def all_gather(x: torch.Tensor) -> torch.Tensor:
        out = x.new_empty(group.size(), *x.shape)
        distributed.all_gather_into_tensor(out.view(torch.uint8).flatten(0, 1), x.contiguous().view(torch.uint8), group)
        return _keeping_gradient(out, x, group.rank())

    def all_to_all(x: torch.Tensor) -> torch.Tensor:
        out = torch.empty_like(x)
        distributed.all_to_all_single(out, x, group=group)
        return out

    return Ranks(group.rank(), group.size(), all_gather, all_to_all)


def _of_callable(
    gather: Callable[[torch.Tensor], torch.Tensor], rank: int | None, world: int | None
) -> Ranks[torch.Tensor]:
    world = checks.integer("world", world, 1, 2**16)
    rank = checks.integer("rank", rank, 0, world - 1)

    def all_gather(x: torch.Tensor) -> torch.Tensor:
        gathered = gather(x.detach().contiguous())
        if not isinstance(gathered, torch.Tensor) or gathered.numel() != world * x.numel():
            raise ValueError(f"group must return the tensors of all {world} ranks, joined along the first axis")
        return _keeping_gradient(gathered.view(world, *x.shape), x, rank)

    def all_to_all(x: torch.Tensor) -> torch.Tensor:
        return all_gather(x)[:, rank].contiguous()

    return Ranks(rank, world, all_gather, all_to_all)


def of(group: Group | None, rank: int | None, world: int | None) -> Ranks[torch.Tensor] | None:
    if callable(group):
        return _of_callable(group, rank, world)
    if rank is not None or world is not None:
        raise ValueError("rank and world must be None unless group is a callable")
    if group is not None and not isinstance(group, distributed.ProcessGroup):
        raise TypeError(f"group must be a ProcessGroup or an all-gather function, got {type(group).__name__}")
    return None if group is None else _of_process_group(group)
