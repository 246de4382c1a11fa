"""Turns what a thread has loaded (`loads`) into staged tokens, and records them in the scratch.

    q, k, v    convolution, SiLU, and for q and k the L2 norm
    gates      the decay of each channel, and beta

Every CTA of a head stages all its tokens. They take turns to record them.
"""

import dataclasses
from collections.abc import Callable

from jax import lax

from pallas_kernels.delta import recurrence, windows
from pallas_kernels.delta.config import DIM
from pallas_kernels.delta.loads import CHANNELS, K_ROLE, Q_ROLE, V_ROLE, Loads, Worker
from pallas_kernels.delta.pools import Entry
from pallas_kernels.delta.windows import TAPS
from pallas_kernels.gpu import floats, lanes
from pallas_kernels.gpu.floats import Floats
from pallas_kernels.gpu.memory import Global, Pointer
from pallas_kernels.gpu.ptx import Value
from pallas_kernels.records import KdaRing


@dataclasses.dataclass(frozen=True)
class Tokens:
    worker: Worker
    loads: Loads
    history: list[list[Value]]
    part: Value
    """Which of the head's CTAs this is."""

    def write_windows(self, window: Callable[[Value], Global], where: Value) -> None:
        """Stores the last three raw inputs as of each token in `window(token)`."""
        worker, raw = self.worker, self._raw_inputs()
        for i in range(worker.count):
            target, mine = window(worker.first + i), self._is_recorder(worker.first + i, where & worker.convolves)
            for tap in range(TAPS):
                windows.store(target, tap, worker.channel, raw[i + 1 + tap], worker.inputs.qkv.dtype, mine)

    def stage(self, ring: KdaRing[Global] | None, row: Entry) -> None:
        """Fills the CTA's staged tokens, and the ring's `row` if there is one. A barrier of the CTA must follow."""
        lax.cond(self.worker.convolves, lambda: self._stage_vectors(ring, row), lambda: self._stage_gates(ring, row))

    def _stage_vectors(self, ring: KdaRing[Global] | None, row: Entry) -> None:
        worker, dtype = self.worker, self.worker.inputs.qkv.dtype
        raw = [floats.widen(words, dtype) for words in self._raw_inputs()]
        taps = [Floats(list(tap)) for tap in zip(*(channel.widen().words for channel in self.loads.taps), strict=True)]
        bias, vectors = self.loads.conv_bias.widen(), []
        for i in range(worker.count):
            total = bias
            for tap, x in zip(taps, raw[i:], strict=False):
                total = floats.fma(tap, x, total)
            activated = total * floats.sigmoid(total)
            pairs, token = floats.narrow(activated, dtype), worker.first + i
            for role, pool in ((K_ROLE, ring.k), (V_ROLE, ring.v)) if ring else ():
                mine = self._is_recorder(token, row.exists & (worker.role == role))
                self._in_ring(pool, row, token, CHANNELS * worker.lane).store(2 * CHANNELS, pairs, where=mine)
            vectors.append(floats.widen(pairs, dtype) if worker.inputs.round_conv else activated)

        scale = floats.pick(worker.role == Q_ROLE, Floats.full(1, DIM**-0.5), Floats.full(1, 1))
        is_v, ones = worker.role == V_ROLE, Floats.full(worker.count, 1)
        factors = floats.pick(is_v, ones, recurrence.reciprocal_norms(vectors) * scale)
        for i, vector in enumerate(vectors):
            self._put(i, vector * factors[i])

    def _stage_gates(self, ring: KdaRing[Global] | None, row: Entry) -> None:
        worker, loads, gate = self.worker, self.loads, self.worker.inputs.gate
        rate, bias = gate.rate(loads.a_log.widen()), loads.gate_bias.widen()
        for i in range(worker.count):
            logits, token = floats.widen(loads.raw[TAPS + i], worker.inputs.qkv.dtype) + bias, worker.first + i
            log_decay = gate.log_decay(logits, rate)
            if ring:
                mine = self._is_recorder(token, row.exists)
                target = self._in_ring(ring.log_decay, row, token, CHANNELS * worker.lane)
                target.store(4 * CHANNELS, log_decay.words, where=mine)
            self._put(i, floats.exp(log_decay))

        beta, token = floats.sigmoid(loads.beta.widen()).words, worker.first + worker.lane
        worker.cta.shared.tokens.store(token * recurrence.TOKEN_WORDS + recurrence.BETA, *beta, where=loads.has_beta)
        if ring:
            target = self._in_ring(ring.beta, row, token)
            target.store(4, beta, where=self._is_recorder(token, row.exists & loads.has_beta))

    def _raw_inputs(self) -> list[list[Value]]:
        """`Loads.raw`, with the history wherever that reaches back before the request's first token."""
        first, raw = self.worker.first, self.loads.raw
        earlier = [
            [lanes.pick(first + i < TAPS, *words) for words in zip(self.history[i], raw[i], strict=True)]
            for i in range(TAPS)
        ]
        return earlier + raw[TAPS:]

    def _is_recorder(self, token: Value, where: Value) -> Value:
        return where & (token < self.worker.inputs.tokens) & (token & (self.worker.config.parts - 1) == self.part)

    def _in_ring(self, pool: Global, row: Entry, token: Value, *channel: Value) -> Pointer:
        return pool.at(row.index, self.worker.head, token, *channel)

    def _put(self, i: int, values: Floats) -> None:
        """A staged token has its vectors in the order of the roles."""
        worker, token = self.worker, self.worker.first + i
        index = token * recurrence.TOKEN_WORDS + worker.role * DIM + CHANNELS * worker.lane
        worker.cta.shared.tokens.store(index, *values.words, where=token < worker.inputs.tokens)
