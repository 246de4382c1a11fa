"""The ranks that share an op, and the two collectives that it may use."""

import dataclasses
import functools
from collections.abc import Callable, Hashable

import jax
from jax import lax


@dataclasses.dataclass(frozen=True)
class Ranks[A]:
    rank: int | A
    """A Python int, or a scalar on the device."""
    world: int
    all_gather: Callable[[A], A]
    """Every rank's array, on a new leading axis."""
    all_to_all: Callable[[A], A]
    """Sends `x[i]` to rank `i`, and returns what arrived by its source."""


def along(axis_name: Hashable | None, gathered: str = "varying") -> Ranks[jax.Array] | None:
    """The devices of one axis of the surrounding `shard_map`, for which what they gather has the type `gathered`."""
    if axis_name is None:
        return None
    try:
        world = lax.axis_size(axis_name)
    except NameError:
        raise ValueError(f"axis_name must name an axis of a surrounding shard_map, got {axis_name!r}") from None
    gather = functools.partial(lax.all_gather, axis_name=axis_name, to=gathered)
    return Ranks(lax.axis_index(axis_name), world, gather, lambda x: lax.all_to_all(x, axis_name, 0, 0))
