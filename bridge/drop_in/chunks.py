"""The forward passes of flash-linear-attention's `chunk_kda` and `chunk_gated_delta_rule`."""

from typing import Any

import torch
from torch import Tensor

from pallas_kernels.bridge import dispatch
from pallas_kernels.bridge.functions import mirrors
from pallas_kernels.delta.config import DIM
from pallas_kernels.kda.chunks import CHUNKS, Chunks
from pallas_kernels.op import Implementation


@mirrors(Chunks, CHUNKS)
def _chunks(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    initial: Tensor | None,
    final: Tensor,
    row_starts: Tensor | None,
    a_log: Tensor | None,
    dt_bias: Tensor | None,
    lower_bound: float | None,
    beta_limit: float | None,
    scale: float,
    normalises: bool,
    applies_gate: bool,
    implementation: Implementation = None,
    copy: bool = False,
) -> tuple[Tensor, Tensor]:
    call = Chunks(
        q, k, v, g, beta, initial, final, row_starts, a_log, dt_bias, lower_bound, beta_limit, scale, normalises,
        applies_gate,
    )  # fmt: skip
    return dispatch.run(CHUNKS, call, None, implementation, copy)


def _packed(name: str, x: object, axes: int) -> Tensor:
    """Like the originals, it copies what it cannot use as it is."""
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a torch tensor, got {type(x).__name__}")
    if x.ndim != axes:
        raise ValueError(f"{name} must have {axes} axes, got {list(x.shape)}")
    return (x if x.stride(-1) == 1 else x.contiguous()).flatten(0, 1)


def _forward(
    given: tuple[Tensor, Tensor, Tensor, Tensor, Tensor],
    g_axes: int,
    *,
    scale: float | None,
    initial_state: Tensor | None,
    output_final_state: bool,
    normalises: bool,
    beta_is_raw: bool,
    allow_neg_eigval: bool,
    state_v_first: bool,
    cu_seqlens: Tensor | None,
    cp_context: object,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    transpose_state_layout: bool = False,
    **_: object,
) -> tuple[Tensor, Tensor | None]:
    q, k, v, g, beta = map(_packed, ("q", "k", "v", "g", "beta"), given, (4, 4, 4, g_axes, 3))
    if cp_context is not None:
        raise ValueError("cp_context must be None: these functions take whole sequences")
    if cu_seqlens is not None and len(given[0]) != 1:
        raise ValueError(f"q must have a batch of 1 if cu_seqlens is given, got {len(given[0])}")
    if allow_neg_eigval and not beta_is_raw:
        raise ValueError("allow_neg_eigval needs use_beta_sigmoid_in_kernel")
    if use_gate_in_kernel and A_log is None and lower_bound is None:
        raise ValueError("use_gate_in_kernel needs A_log, unless there is a lower_bound")

    def v_first(state: Tensor) -> Tensor:
        return state if state_v_first or transpose_state_layout else state.mT

    requests, sizes = len(given[0]) if cu_seqlens is None else len(cu_seqlens) - 1, (v.shape[-1], k.shape[-1])
    order = 1 if state_v_first or transpose_state_layout else -1
    final = v.new_empty(requests, v.shape[1], *sizes[::order], dtype=torch.float32)
    applies = sizes == (DIM, DIM) and v.itemsize == 2 and v.numel() > 0 and requests > 0
    gate = (A_log, dt_bias, lower_bound) if use_gate_in_kernel else (None, None, None)
    out, _final = _chunks(
        q, k, v, g, beta, None if initial_state is None else v_first(initial_state.float()), v_first(final), cu_seqlens,
        *gate, (2.0 if allow_neg_eigval else 1.0) if beta_is_raw else None,
        k.shape[-1] ** -0.5 if scale is None else float(scale), normalises, use_gate_in_kernel,
        None if applies else "xla",
    )  # fmt: skip
    return out.view(given[2].shape), final if output_final_state else None


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: object = None,
    chunk_indices: object = None,
    cp_context: object = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """flash-linear-attention's function of this name: the outputs `[B, T, HV, V]`, and the float32 final state or None.

    A backward pass through it raises. Whatever only steers the original's kernels is ignored.

    Args:
        q: `[B, T, H, K]`, as is `k`.
        v: `[B, T, HV, V]`, with `HV` a multiple of `H`.
        g: `[B, T, HV]`; the log decay. With `use_gate_in_kernel=True` it is the raw gate, for `A_log` and `dt_bias`.
        beta: `[B, T, HV]`.
        initial_state: `[N, HV, K, V]`, or `[N, HV, V, K]` if `state_v_first`.
        cu_seqlens: `[N + 1]`, for packed sequences in a batch of 1.
    """
    return _forward(
        (q, k, v, g, beta), 3, scale=scale, initial_state=initial_state, output_final_state=output_final_state,
        normalises=use_qk_l2norm_in_kernel, beta_is_raw=use_beta_sigmoid_in_kernel, allow_neg_eigval=allow_neg_eigval,
        state_v_first=state_v_first, cu_seqlens=cu_seqlens, cp_context=cp_context, **kwargs,
    )  # fmt: skip


def chunk_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    safe_gate: bool = False,
    lower_bound: float | None = None,
    disable_recompute: bool = False,
    return_intermediate_states: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: object = None,
    cp_context: object = None,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """flash-linear-attention's function of this name. It is `chunk_gated_delta_rule` with a `g` of `[B, T, HV, K]`.

    With `use_gate_in_kernel`, `lower_bound` chooses between the two gates of `kda_verify`.
    """
    if return_intermediate_states:
        raise ValueError("return_intermediate_states must be False; kda_prefill can keep a state by track_slots")
    return _forward(
        (q, k, v, g, beta), 4, scale=scale, initial_state=initial_state, output_final_state=output_final_state,
        normalises=use_qk_l2norm_in_kernel, beta_is_raw=use_beta_sigmoid_in_kernel, allow_neg_eigval=allow_neg_eigval,
        state_v_first=state_v_first, cu_seqlens=cu_seqlens, cp_context=cp_context,
        use_gate_in_kernel=use_gate_in_kernel, lower_bound=lower_bound, **kwargs,
    )  # fmt: skip
