"""What the kernels of chains and of trees share: their operands, and which part of them a CTA has."""

import dataclasses

from pallas_kernels import scalars
from pallas_kernels.delta import pools, recurrence
from pallas_kernels.delta.config import Config
from pallas_kernels.delta.drafts import Drafts
from pallas_kernels.delta.loads import Inputs, Worker
from pallas_kernels.delta.output import Norm
from pallas_kernels.delta.pools import Entry, Requests
from pallas_kernels.delta.tokens import Recorder
from pallas_kernels.delta.windows import Order, Window
from pallas_kernels.gpu import lanes
from pallas_kernels.gpu.kernel import Cta
from pallas_kernels.gpu.memory import Global
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.gpu.pytree import pytree, static
from pallas_kernels.records import KdaRing, KdaScratch, KdaSnapshots, KdaState


@pytree
class TokenSlots:
    """A slot for the state after each token, in the pool itself."""

    slots: Global
    accepted: Global


@pytree
class Operands:
    """Without `scratch` they are decode's, which updates the state in place."""

    inputs: Inputs
    norm: Norm | None
    state: KdaState[Global]
    scratch: KdaScratch[Global] | None
    requests: Requests
    by_token: TokenSlots | None
    skip_slot: Value | None
    layer: scalars.Scalar | None
    out: Global
    state_order: Order = static()
    scratch_order: Order | None = static()
    is_one_request: bool = static()
    """Knowing it saves 4% of so short a kernel."""


@dataclasses.dataclass(frozen=True)
class Pooled:
    """Where a request's state lies, and what it leaves in the scratch."""

    pool: KdaState[Global]
    live: Value
    matrix: Global
    """The head's state before the first token."""
    history: Window
    window: Window
    """At the start of the request's own, which in decode gets the new inputs."""
    spare: KdaScratch[Global] | None
    row: Entry
    ring_row: Entry

    @property
    def ring(self) -> KdaRing[Global] | None:
        return self.spare if isinstance(self.spare, KdaRing) else None


class Place:
    """A CTA has one head of one request, or a part of its rows."""

    def __init__(self, cta: Cta, operands: Operands, config: Config) -> None:
        self.operands, self.config, inputs = operands, config, operands.inputs
        index = cta.index * config.cluster + cta.member if config.cluster > 1 else cta.index
        unit, self.part = lanes.divide(index, config.parts), index & (config.parts - 1)
        self.request = 0 if operands.is_one_request else lanes.divide(unit, inputs.heads.values)
        self.head = unit - self.request * inputs.heads.values
        self.share = recurrence.Share.of(config, operands.state.recurrent.dtype, self.part, cta.thread)
        self.worker = Worker(cta, inputs, self.head)

    def recorder(self, drafts: Drafts) -> Recorder:
        return Recorder(drafts.count, self.config.parts, self.part)

    def read(self) -> tuple[Entry, pools.Places]:
        """The layer, and the request's rows. Apart from `find`, so that other loads can go between."""
        x = self.operands
        return pools.read_layer(x.layer, x.state, x.scratch), x.requests.read(self.request)

    def find(self, layer: Entry, places: pools.Places) -> Pooled:
        x = self.operands
        pool, spare = pools.in_layer(x.state, layer.index), x.scratch and pools.in_layer(x.scratch, layer.index)
        slot = start = Entry.of(pool.conv, places.slot, layer.exists, x.skip_slot)
        window = history = x.state_order.window(pool.conv[slot.index])
        if x.by_token:
            last = x.by_token.accepted.integer(self.request) - 1
            exists = slot.exists & lanes.below(last, x.inputs.tokens)
            index = x.by_token.slots.integer(self.request, last, where=exists)
            start, history = Entry.of(pool.conv, index, exists, x.skip_slot), window.moved(last)
        row = ring_row = Entry.of(spare.conv, places.scratch_row, start.exists) if spare else start
        if isinstance(spare, KdaRing):
            ring_row = Entry.of(spare.k, places.ring_row, start.exists)
        return Pooled(pool, start.exists, pool.recurrent[start.index][self.head], history, window, spare, row, ring_row)

    def prefetch(self) -> None:
        """What is read here may be stale, so nothing comes of it but hints to L2."""
        pooled = self.find(*self.read())
        self.worker.prefetch_weights()
        self.worker.prefetch_history(pooled.history, pooled.live)
        self.share.prefetch(pooled.matrix, pooled.live)

    def window(self, pooled: Pooled, token: Value) -> Window:
        """The one that is to hold the last inputs as of a token."""
        if pooled.spare and self.operands.scratch_order:
            return self.operands.scratch_order.window(pooled.spare.conv[pooled.row.index][token])
        return pooled.window.moved(token) if self.operands.by_token else pooled.window

    def keep(self, pooled: Pooled, token: Value, rows: recurrence.Rows, where: Value = True) -> None:
        """Stores the state after a token, if the call wants each token's."""
        x, share = self.operands, self.share
        if isinstance(pooled.spare, KdaSnapshots):
            snapshots = pooled.spare.recurrent[pooled.row.index]
            first = share.within(snapshots[0][self.head])
            share.store(first.advance(token, snapshots.strides[0]), rows, pooled.row.exists & where)
        elif x.by_token:
            slot = Entry.of(pooled.pool.conv, x.by_token.slots.integer(self.request, token), where, x.skip_slot)
            share.store(share.within(pooled.pool.recurrent[slot.index][self.head]), rows, slot.exists)

    def sync(self) -> None:
        (lanes.sync_cluster if self.config.cluster > 1 else lanes.sync_cta)()
