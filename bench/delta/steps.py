"""Decode and verify of gated delta nets, and trees with their commit, beside the kernels that SGLang 1.0.1 can use."""

import copy
import functools
import importlib
from types import SimpleNamespace
from typing import Any

import jax
import torch

import pallas_kernels as pk
from bench import checks
from bench.delta import inputs
from bench.peers import module
from bench.task import Call, Case, Task
from pallas_kernels import bridge

_PEER, _FLASHINFER = "sglang, Triton", "sglang, FlashInfer"


def _channels_first(x: SimpleNamespace, conv: torch.Tensor) -> torch.Tensor:
    return conv.mT if x.family == "kda" else conv


def _convolve(x: SimpleNamespace, qkv: torch.Tensor, **options: Any) -> Any:
    return module("causal_conv1d_triton", "mamba").causal_conv1d_update(
        qkv, _channels_first(x, x.state.conv), x.weights.conv, activation="silu", conv_state_indices=x.slots, **options
    )


def _peer_decode(x: SimpleNamespace) -> Any:
    out = module("fla.fused_recurrent").fused_recurrent_gated_delta_rule_packed_decode(
        _convolve(x, x.qkv), x.gate, x.beta, x.weights.a_log, x.weights.dt_bias, 128**-0.5, x.state.recurrent,
        x.qkv.new_empty(len(x.qkv), 1, x.heads, 128), x.slots, use_qk_l2norm_in_kernel=True,
    )[0]  # fmt: skip
    return out, x.state


def _peer_verify(x: SimpleNamespace, scratch: Any, is_tree: bool = False, **ring: Any) -> Any:
    rows = dict(intermediate_state_indices=x.rows)
    if isinstance(scratch, pk.KdaRing) and not ring:
        ring = dict(replayssm_rawk=scratch.k, replayssm_rawv=scratch.v, replayssm_g=scratch.log_decay)
        ring |= dict(replayssm_beta=scratch.beta, cache_ring=True)
    parents = dict(retrieve_parent_token=x.found_parents) if is_tree else {}
    tables = dict(retrieve_next_token=x.children, retrieve_next_sibling=x.siblings) if is_tree else {}
    windows = _channels_first(x, scratch.conv)
    convolved = _convolve(x, x.qkv.mT, intermediate_conv_window=windows, **rows, **tables, **parents)
    q, k, v = convolved.mT.reshape(1, -1, 2 * x.keys + x.heads, 128).split([x.keys, x.keys, x.heads], 2)
    gate, beta = (y.flatten(0, 1)[None] for y in (x.gate, x.beta))
    out = module("linear.fused_sigmoid_gating_recurrent").fused_sigmoid_gating_delta_rule_update(
        x.weights.a_log, gate, x.weights.dt_bias, 1.0, 20.0, q, k, v, beta, x.state.recurrent, x.slots,
        use_qk_l2norm_in_kernel=True, cu_seqlens=x.token_offsets, is_kda=x.family == "kda", disable_state_update=True,
        intermediate_states_buffer=getattr(scratch, "recurrent", None), cache_steps=x.qkv.shape[1],
        **rows, **parents, **ring, **x.bound,
    )  # fmt: skip
    return out, scratch


def _peer_tuples(x: SimpleNamespace) -> Any:
    """SGLang's default for chains, with a scratch of its own. Only the output can be compared."""
    return _peer_verify(x, x.scratch, **{f"{name}_states_buffer": y for name, y in x.tuples.items()})[:1]


def _flashinfer(x: SimpleNamespace) -> Any:
    """Behind SGLang's convolution, as `--linear-attn-backend flashinfer` has it."""
    kernels, is_decode = importlib.import_module("flashinfer.gdn_decode"), x.qkv.ndim == 2
    if is_decode:
        convolved, gate, beta = (y[:, None] for y in (_convolve(x, x.qkv), x.gate, x.beta))
    else:
        windows = dict(intermediate_conv_window=x.scratch.conv, intermediate_state_indices=x.rows)
        convolved, gate, beta = _convolve(x, x.qkv.mT, **windows).mT, x.gate, x.beta
    q, k, v = convolved.unflatten(2, (-1, 128)).split([x.keys, x.keys, x.heads], 2)
    given = dict(q=q, k=k, v=v, A_log=x.weights.a_log, a=gate, dt_bias=x.weights.dt_bias, b=beta)
    given |= dict(initial_state=x.state.recurrent, initial_state_indices=x.slots)
    if is_decode:
        return kernels.gated_delta_rule_decode_pretranspose(state=None, **given)[0], x.state
    given |= dict(intermediate_states_buffer=x.scratch.recurrent, disable_state_update=True)
    return kernels.gated_delta_rule_mtp(**given)[0], x.scratch


def _peer_tree(x: SimpleNamespace) -> Any:
    """It has no ring for trees."""
    (out, scratch), scatter = _peer_verify(x, x.snapshots, is_tree=True), module("mamba_state_scatter_triton", "mamba")
    where = x.slots, x.last_steps, x.rows
    scatter.fused_mamba_state_scatter_with_mask(x.state.recurrent[None], scratch.recurrent[None], *where)
    scatter.fused_conv_window_scatter_with_mask(x.state.conv[None], scratch.conv[None], *where)
    return out, x.state


def _decode(x: SimpleNamespace, **options: Any) -> Any:
    return bridge.gdn_decode(*inputs.given(x), **options)


def _verify(x: SimpleNamespace, **options: Any) -> Any:
    return getattr(bridge, f"{x.family}_verify")(*inputs.given(x), x.scratch, **x.bound, **options)


def _tree(x: SimpleNamespace, chunked: bool = False, **options: Any) -> Any:
    out, _ = _verify(x, parents=x.parents, chunked=chunked, **options)
    return out, bridge.kda_commit(x.state, x.scratch, x.slots, x.accepted, parents=x.parents, **options)


def _task(least_bytes: float, ours: Any, peers: dict[str, Call], has_ring: bool) -> Task:
    def check(x: SimpleNamespace, name: str, got: Any) -> bool:
        """Against the XLA reference, which cannot write windows that slide."""
        x = copy.deepcopy(x)
        if hasattr(x, "scratch"):
            x.scratch = jax.tree.map(torch.Tensor.contiguous, x.scratch)
        return checks.close_in_norm(name, got, ours(x, implementation="xla")[: len(got)])

    chunked = {"ours, chunked": functools.partial(ours, chunked=True)} if has_ring else {}
    return Task(least_bytes, {"ours": ours} | peers | chunked, check, updates=True)


def _bytes(family: str, state: str, heads: int, tokens: int, batch: int, matrices: int) -> float:
    """A token's inputs are read, and written once more for the windows."""
    channels = (2 * inputs.key_heads(family, heads) + heads) * 128
    return batch * (matrices * heads * 128**2 * getattr(torch, state).itemsize + (3 + 2 * tokens) * 2 * channels)


def _chain(state: str, heads: int, tokens: int, batch: int, has_ring: bool) -> Case:
    def make() -> SimpleNamespace:
        inputs.add_scratch(x := inputs.layer("gdn", state, heads, batch, batch, tokens), has_ring=has_ring, slides=True)
        return x

    least_bytes = _bytes("gdn", state, heads, tokens, batch, 1 if has_ring else 1 + tokens)
    others: dict[str, Call] = {"sglang, tuples": _peer_tuples} if has_ring else {}
    if not has_ring and state == "float32":  # On Hopper, SGLang gives FlashInfer's verify no other.
        others[_FLASHINFER] = _flashinfer
    task = _task(least_bytes, _verify, {_PEER: lambda x: _peer_verify(x, x.scratch)} | others, has_ring)
    return make, {"gdn ring" if has_ring else "gdn step": task}


def step(state: str, heads: int, tokens: int, batch: int) -> Case:
    """Decode, or verify with snapshots."""
    if tokens > 1:
        return _chain(state, heads, tokens, batch, has_ring=False)
    peers: dict[str, Call] = {_PEER: _peer_decode, _FLASHINFER: _flashinfer}
    task = _task(_bytes("gdn", state, heads, 1, batch, 2), _decode, peers, has_ring=False)
    return functools.partial(inputs.layer, "gdn", state, heads, batch, batch), {"gdn step": task}


def ring(state: str, heads: int, tokens: int, batch: int) -> Case:
    return _chain(state, heads, tokens, batch, has_ring=True)


def tree(family: str, heads: int, scratch: str, nodes: int, batch: int) -> Case:
    """Verify and commit, with a float32 state."""

    def make() -> SimpleNamespace:
        x = inputs.layer(family, "float32", heads, batch, batch, nodes)
        inputs.add_scratch(x, has_ring=scratch == "ring", slides=False)
        inputs.add_trees(x)
        return x

    least_bytes = _bytes(family, "float32", heads, nodes, batch, 3 + nodes * (scratch != "ring"))
    return make, {f"tree with {scratch}": _task(least_bytes, _tree, {_PEER: _peer_tree}, scratch == "ring")}
