"""A ring of ours, in the memory of SGLang's "lossless" scratch, which is its default for a gated delta net's chains.

SGLang would keep float32 tuples `(u, k, g)` there, and replay them to commit. Neither side can read what the other
wrote, and a commit cannot tell which graph ran before it. So the first verify decides for good whose the memory is.
"""

import contextlib
import dataclasses
import math
import pkgutil
from collections.abc import Callable, Iterator
from typing import Any

import jax
import torch
from torch import Tensor

from pallas_kernels.bridge import api
from pallas_kernels.bridge.hooks import KERNELS, require
from pallas_kernels.delta.config import DIM
from pallas_kernels.records import KdaRing, KdaState


@dataclasses.dataclass
class Loan:
    pools: Any
    dtype: torch.dtype
    """The model's."""
    rows: Tensor
    """Those of a batch that names none."""
    is_ours: bool | None = None
    _ring: KdaRing[Tensor] | None = None

    @property
    def ring(self) -> KdaRing[Tensor]:
        """Our 16-bit v takes half of `u`, which leaves room for beta."""
        if self._ring is None:
            pools = self.pools
            layers, rows, steps, heads = pools.intermediate_ssm_g.shape
            key_heads = (pools.conv[0].shape[-2] // DIM - heads) // 2
            for_v, for_beta = pools.intermediate_ssm_u.view(2, -1)

            def within(memory: Tensor, dtype: torch.dtype, heads: int, *each: int) -> Tensor:
                shape = layers, rows, heads, steps, *each
                return memory.view(-1).view(dtype)[: math.prod(shape)].view(shape)

            self._ring = KdaRing(
                within(pools.intermediate_ssm_k, self.dtype, key_heads, DIM),
                within(for_v, self.dtype, heads, DIM),
                within(pools.intermediate_ssm_g, torch.float32, heads),
                within(for_beta, torch.float32, heads),
                pools.intermediate_conv_window[0],
            )
        return self._ring

    @contextlib.contextmanager
    def deciding(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, TypeError) as error:
            if self.is_ours:
                raise RuntimeError(f"SGLang's scratch holds our ring, so it cannot take this call: {error}") from error
            self.is_ours = False
            raise
        self.is_ours = True

    def verify(self, layer: int, run: Callable[[KdaRing[Tensor]], Tensor]) -> Tensor:
        with self.deciding():
            require(self.is_ours is not False, "a scratch that holds none of SGLang's tuples")
            flags = pkgutil.resolve_name("sglang.srt.runtime_context:get_flags")()
            require(not flags.capture.enable_torch_compile, "a server without --enable-torch-compile")
            require(self.pools.temporal.shape[-2:] == (DIM, DIM), "heads of 128")
            return run(jax.tree.map(lambda x: x[layer], self.ring))

    def commit(self, slots: Tensor, last: Tensor, track_slots: Any, track_steps: Any, rows: Tensor | None) -> None:
        rows, state = self.rows if rows is None else rows, KdaState(self.pools.temporal, self.pools.conv[0])
        api.kda_commit(
            state, self.ring, slots, last + 1,
            scratch_rows=rows, ring_rows=rows, track_slots=track_slots, track_steps=track_steps, **KERNELS,
        )  # fmt: skip


_loans: dict[Tensor, Loan] = {}
"""By SGLang's `u`."""


def loan_of(backend: Any) -> Loan | None:
    """None if the back end has another kind of scratch."""
    pools = backend.state_pool.mamba_cache
    if (u := pools.intermediate_ssm_u) is None:
        return None
    if u not in _loans:
        _loans[u] = Loan(pools, backend._model_runner.dtype, backend.verify_intermediate_state_indices)
    return _loans[u]


def _is_ours(u: Tensor | None) -> bool:
    return u in _loans and bool(_loans[u].is_ours)


# SGLang replays the states, and then scatters the windows. We do both in the second call.


def replay(
    ssm_states: Tensor,
    u_cache: Tensor,
    k_cache: Tensor,
    g_cache: Tensor,
    pool_indices: Tensor,
    cache_indices: Tensor,
    step_indices: Tensor,
    dest_indices: Tensor | None = None,
    use_ptx: bool | None = None,
) -> None:
    """Leaves it to `commit`."""


def replays_our_ring(ssm_states: Tensor, u_cache: Tensor, *_: Any, **__: Any) -> bool:
    return _is_ours(u_cache)


def commit(
    mamba_caches: Any,
    state_indices_tensor: Tensor,
    last_correct_step_indices: Tensor,
    mamba_track_indices: Tensor | None,
    mamba_steps_to_track: Tensor | None,
    src_indices_raw: Tensor | None = None,
    skip_ssm: bool = False,
) -> None:
    with (loan := _loans[mamba_caches.intermediate_ssm_u]).deciding():
        tracked = mamba_track_indices, mamba_steps_to_track
        loan.commit(state_indices_tensor, last_correct_step_indices, *tracked, src_indices_raw)


def commits_our_ring(mamba_caches: Any, *_: Any, **__: Any) -> bool:
    return _is_ours(mamba_caches.intermediate_ssm_u)


def commits_snapshots(mamba_caches: Any, *_: Any, **__: Any) -> bool:
    return getattr(mamba_caches, "intermediate_ssm_u", None) is None
