"""Turns what a thread has loaded (`loads`) into staged tokens, and records them in the scratch.

    q, k, v    convolution, SiLU, and for q and k the L2 norm
    gates      the decay, and beta

Every CTA of a head stages all its tokens. They take turns to record them.
"""

import dataclasses
from collections.abc import Callable

from jax import lax

from pallas_kernels.delta import convolution, recurrence
from pallas_kernels.delta.config import DIM
from pallas_kernels.delta.heads import K_VECTOR, Q_VECTOR, V_VECTOR
from pallas_kernels.delta.loads import Parameters, Scalars, Worker
from pallas_kernels.delta.pools import Entry
from pallas_kernels.delta.windows import CHANNELS, Raw, Window
from pallas_kernels.gpu import floats
from pallas_kernels.gpu.floats import Floats
from pallas_kernels.gpu.memory import Global
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.records import KdaRing


@dataclasses.dataclass(frozen=True)
class Recorder:
    """Which of a request's tokens a CTA records."""

    count: Value
    parts: int
    part: Value

    def takes(self, token: Value, where: Value) -> Value:
        return where & (token < self.count) & (token & (self.parts - 1) == self.part)


@dataclasses.dataclass(frozen=True)
class Run:
    """A warpgroup's consecutive tokens, of which the last may not exist."""

    worker: Worker
    recorder: Recorder
    first: Value
    inputs: list[list[Raw]]
    """For each token, its three predecessors' and its own."""

    def write_windows(self, window: Callable[[Value], Window], where: Value) -> None:
        """Stores the last three raw inputs as of each token in `window(token)`."""
        worker = self.worker
        for i, raw in enumerate(self.inputs):
            mine, is_first = self.recorder.takes(self.first + i, where & worker.owns), i == 0 and self.first == 0
            window(self.first + i).store(worker.channel, raw[1:], worker.inputs.qkv.dtype, mine, is_first)

    def stage(self, parameters: Parameters, scalars: Scalars, ring: KdaRing[Global] | None, row: Entry) -> None:
        """Fills the CTA's staged tokens, and the ring's `row` if there is one. A barrier of the CTA must follow."""
        lax.cond(
            self.worker.convolves,
            lambda: self._stage_vectors(parameters, ring, row),
            lambda: self._stage_gates(parameters, scalars, ring, row),
        )

    def _stage_vectors(self, parameters: Parameters, ring: KdaRing[Global] | None, row: Entry) -> None:
        worker, dtype, vectors = self.worker, self.worker.inputs.qkv.dtype, []
        conv = convolution.Convolution.of(parameters.taps, parameters.conv_bias.widen())
        key_head = worker.inputs.heads.key_of(worker.head)
        for i, raw in enumerate(self.inputs):
            activated, token = conv.activate(raw, dtype), self.first + i
            pairs = floats.narrow(activated, dtype)
            for role, pool, head in ((K_VECTOR, ring.k, key_head), (V_VECTOR, ring.v, worker.head)) if ring else ():
                mine = self.recorder.takes(token, row.exists & (worker.role == role) & worker.owns)
                pool.at(row.index, head, token, CHANNELS * worker.lane).store(2 * CHANNELS, pairs, where=mine)
            vectors.append(floats.widen(pairs, dtype) if worker.inputs.round_conv else activated)

        scale = floats.pick(worker.role == Q_VECTOR, Floats.full(1, DIM**-0.5), Floats.full(1, 1))
        is_v, ones = worker.role == V_VECTOR, Floats.full(len(vectors), 1)
        factors = floats.pick(is_v, ones, convolution.reciprocal_norms(vectors) * scale)
        for i, vector in enumerate(vectors):  # A staged token has its vectors in the order of the roles.
            self._put(self.first + i, worker.role * DIM + CHANNELS * worker.lane, vector * factors[i])

    def _stage_gates(self, parameters: Parameters, scalars: Scalars, ring: KdaRing[Global] | None, row: Entry) -> None:
        worker, gate, lane = self.worker, self.worker.inputs.gate, self.worker.lane
        rate, bias = gate.rate(parameters.a_log.widen()), parameters.gate_bias.widen()

        def record(name: str, token: Value, values: Floats, where: Value, *channel: Value) -> None:
            if ring:
                target = getattr(ring, name).at(row.index, worker.head, token, *channel)
                target.store(4 * len(values), values.words, where=self.recorder.takes(token, row.exists & where))

        if scalars.logit:
            log_decay = gate.log_decay(scalars.logit.widen() + bias, rate)
            record("log_decay", self.first + lane, log_decay, scalars.exist)
            self._put(self.first + lane, recurrence.HEAD_DECAY, floats.exp(log_decay), scalars.exist)
        for i, raw in enumerate(self.inputs if gate.per_channel else ()):
            log_decay = gate.log_decay(floats.widen(raw[-1], worker.inputs.qkv.dtype) + bias, rate)
            record("log_decay", self.first + i, log_decay, True, CHANNELS * lane)
            self._put(self.first + i, recurrence.DECAY + CHANNELS * lane, floats.exp(log_decay))
        beta = floats.sigmoid(scalars.beta.widen())
        self._put(self.first + lane, recurrence.BETA, beta, scalars.exist)
        record("beta", self.first + lane, beta, scalars.exist)

    def _put(self, token: Value, index: Value, values: Floats, where: Value = True) -> None:
        self.worker.staged[token].store(index, *values.words, where=where & (token < self.recorder.count))
