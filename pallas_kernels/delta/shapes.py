"""Makes the state and the scratch of a model's linear-attention layers."""

import dataclasses

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from pallas_kernels import checks
from pallas_kernels.delta.config import DIM, MAX_TOKENS
from pallas_kernels.delta.heads import Heads
from pallas_kernels.delta.windows import TAPS
from pallas_kernels.gpu.lanes import INT_MAX
from pallas_kernels.records import KdaRing, KdaSnapshots, KdaState


@dataclasses.dataclass(frozen=True)
class DeltaPools:
    """The sizes of a KDA layer, or of a gated delta net. Its methods return JAX arrays of zeros.

    `jax.eval_shape(lambda: pools.state(slots))` gives their shapes and types, and allocates nothing.

    Attributes:
        heads: Of v.
        key_heads: Those of q and k in a gated delta net. None stands for KDA.
        layers: The size of a leading layer axis, or None for no such axis.
        dtype: That of the projections.
    """

    heads: int
    key_heads: int | None = None
    layers: int | None = None
    dtype: DTypeLike = jnp.bfloat16
    state_dtype: DTypeLike = jnp.float32

    def __post_init__(self) -> None:
        for name in "heads", *(x for x in ("key_heads", "layers") if getattr(self, x) is not None):
            checks.integer(name, getattr(self, name), 1, INT_MAX)
        if self.heads % self._heads.keys:
            raise ValueError(f"key_heads must divide the {self.heads} heads, got {self.key_heads}")

    @property
    def _heads(self) -> Heads:
        return Heads(self.key_heads or self.heads, self.heads)

    @property
    def channels(self) -> int:
        """The width of `qkv`."""
        return self._heads.channels

    def _zeros(self, dtype: DTypeLike, *shape: int) -> jax.Array:
        return jnp.zeros((self.layers, *shape) if self.layers else shape, dtype)

    def _windows(self, rows: int, tokens: int) -> jax.Array:
        checks.integer("rows", rows, 1, INT_MAX)
        checks.integer("tokens", tokens, 1, MAX_TOKENS)
        return self._zeros(self.dtype, rows, tokens, TAPS, self.channels)

    def state(self, slots: int) -> KdaState[jax.Array]:
        """A slot holds one request, or one entry of a prefix cache."""
        checks.integer("slots", slots, 1, INT_MAX)
        recurrent = self._zeros(self.state_dtype, slots, self.heads, DIM, DIM)
        return KdaState(recurrent, self._zeros(self.dtype, slots, TAPS, self.channels))

    def snapshots(self, rows: int, tokens: int) -> KdaSnapshots[jax.Array]:
        """For a batch of up to `rows` requests, with up to `tokens` drafts each."""
        windows = self._windows(rows, tokens)
        return KdaSnapshots(self._zeros(self.state_dtype, rows, tokens, self.heads, DIM, DIM), windows)

    def ring(self, rows: int, tokens: int) -> KdaRing[jax.Array]:
        """Likewise. It needs a row for each slot, unless the calls give `ring_rows`."""
        windows, scalars = self._windows(rows, tokens), (rows, self.heads, tokens)
        k, v = (self._zeros(self.dtype, rows, heads, tokens, DIM) for heads in (self._heads.keys, self.heads))
        log_decay = self._zeros(jnp.float32, *scalars, *([] if self.key_heads else [DIM]))
        return KdaRing(k, v, log_decay, self._zeros(jnp.float32, *scalars), windows)
