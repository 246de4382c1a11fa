"""Where one request and head lie in the pools and the scratch."""

import dataclasses
from typing import NamedTuple

import jax

from pallas_kernels import scalars
from pallas_kernels.gpu import lanes
from pallas_kernels.gpu.memory import Global
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.gpu.pytree import pytree
from pallas_kernels.indices import Indices
from pallas_kernels.records import KdaScratch, KdaState

type Pools = KdaState[Global] | KdaScratch[Global]


def has_layers(record: Pools) -> bool:
    return len(record.conv.shape) == (4 if isinstance(record, KdaState) else 5)


def in_layer[T: Pools](record: T, layer: Value) -> T:
    return jax.tree.map(lambda x: x[layer], record) if has_layers(record) else record


@dataclasses.dataclass(frozen=True)
class Entry:
    """A row of a pool, which may be touched only if it exists."""

    index: Value
    exists: Value

    @classmethod
    def of(cls, pool: Global, index: Value, where: Value, skipped: Value | None = None) -> "Entry":
        exists = where & lanes.below(index, pool.shape[0])
        return cls(index, exists if skipped is None else exists & (index != skipped))


def read_layer(layer: scalars.Scalar | None, *records: Pools | None) -> Entry:
    if layer is None:
        return Entry(0, True)
    return Entry.of(next(x.conv for x in records if x and has_layers(x)), scalars.read(layer), True)


class Places(NamedTuple):
    """Of one request, unchecked."""

    slot: Value
    scratch_row: Value
    ring_row: Value


@pytree
class Requests:
    slots: Global | Indices
    scratch_rows: Global | Indices | None = None
    ring_rows: Global | Indices | None = None

    @property
    def count(self) -> Value:
        return self.slots.shape[0]

    def read(self, request: Value) -> Places:
        slot = self.slots.integer(request)
        return Places(
            slot,
            request if self.scratch_rows is None else self.scratch_rows.integer(request),
            slot if self.ring_rows is None else self.ring_rows.integer(request),
        )
