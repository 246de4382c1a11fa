"""Where one request and head lie in the pools and the scratch."""

import dataclasses
from typing import Any

import jax

from pallas_kernels.gpu import lanes
from pallas_kernels.gpu.memory import Global
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.gpu.pytree import pytree
from pallas_kernels.records import KdaState


def has_layers(record: Any) -> bool:
    """For a state or a scratch."""
    return len(record.conv.shape) == (4 if isinstance(record, KdaState) else 5)


def in_layer[T](record: T, layer: Value) -> T:
    return jax.tree.map(lambda x: x[layer], record) if has_layers(record) else record


@dataclasses.dataclass(frozen=True)
class Entry:
    """A row of a pool, which may be touched only if it exists."""

    index: Value
    exists: Value

    @classmethod
    def of(cls, pool: Global, index: Value, where: Value) -> "Entry":
        return cls(index, where & lanes.below(index, pool.shape[0]))


@pytree
class Requests:
    """Holds `Buffer`s on the host and `Global`s in a kernel."""

    slots: Any
    scratch_rows: Any = None
    ring_rows: Any = None

    @property
    def count(self) -> Value:
        return self.slots.shape[0]

    def read(self, request: Value) -> tuple[Value, Value, Value]:
        """The slot, the scratch row and the ring row."""
        slot = self.slots.integer(request)
        return (
            slot,
            request if self.scratch_rows is None else self.scratch_rows.integer(request),
            slot if self.ring_rows is None else self.ring_rows.integer(request),
        )
