"""Makes the calls of linear attention that run outside the graphs: prefills and commits."""

import functools
import itertools
from typing import Any

from torch import Tensor

from pallas_kernels.bridge.sglang import kda, tuples
from pallas_kernels.bridge.sglang.common import Server
from pallas_kernels.bridge.sizes import doublings

_LONG_PREFILL = 2048
"""Models lay out the projections of few tokens in another way."""


def _commit(backend: Any, x: Tensor, track: Tensor | None, rows: Tensor | None) -> None:
    pool = backend.state_pool
    pools = pool.get_speculative_mamba2_params_all_layers()
    shared: dict[str, Any] = dict(mamba_track_indices=track, mamba_steps_to_track=track, src_indices_raw=rows)
    if pools.intermediate_ssm is not None:
        kda.scatter_mamba_states_after_mtp_verify(pools, x, x, **shared)
    elif pool.replayssm_is_kda:
        kda.commit_kda_replayssm_after_verify(
            spec_state=pools,
            state_batch_indices=x,
            accept_lens=x,
            last_correct_step_indices=x,
            ring_indices=x if pool.replayssm_request_ring else None,
            **shared,
        )
    elif (loan := tuples.loan_of(backend)) and loan.is_ours is not False:
        loan.commit(x, x, track, track, rows)


def _warm_up(class_name: str, server: Server) -> None:
    """Commits come at any batch size, with or without a slot for the prefix cache."""
    if (backend := server.backend(class_name)) is None:
        return
    if hasattr(backend.state_pool.mamba_cache, "intermediate_conv_window"):
        for requests, is_tracked in itertools.product(doublings(server.most_requests), (False, True)):
            x = server.blank(requests)
            rows = x if backend.state_pool.verify_scratch_by_request_unit else None
            _commit(backend, x, x if is_tracked else None, rows)
    longest = min(_LONG_PREFILL, server.most_rows, server.req_to_token.shape[1] // 2)
    for requests, tokens in (1, 1), (min(2, server.most_requests), 2), (1, longest):
        server.prefill(requests, tokens)


warm_up_kda, warm_up_gdn = (functools.partial(_warm_up, name) for name in ("KDAAttnBackend", "GDNAttnBackend"))
