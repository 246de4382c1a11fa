"""The methods of vLLM's linear-attention layers that lie between their projections. `self` is the layer.

One call has a whole batch: drafts to verify, or decodes, and perhaps prefills beside either.
"""

import dataclasses
import functools
import itertools
import weakref
from collections.abc import Callable, Hashable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from pallas_kernels.bridge import api
from pallas_kernels.bridge.hooks import KERNELS, require, too_late_to_hand_back
from pallas_kernels.bridge.sizes import doublings
from pallas_kernels.bridge.vllm.common import Layout, batch_of
from pallas_kernels.delta.config import DIM, MOST_AT_ONCE
from pallas_kernels.delta.prefill.chunks import CHUNK
from pallas_kernels.delta.windows import TAPS, has_channels_first
from pallas_kernels.records import KdaState, KdaWeights

_PADDING_SLOT = 0
MOST_GDN_HEADS = dict(prefill=64, verify=128, decode=1024)
"""Over a batch's requests. With more, FlashInfer's prefill and vLLM's own steps were measured level or faster."""
_SPLIT_PREFILL, _SPLIT_PER_HEAD = 8192, 256
"""From so many tokens on FlashInfer splits a long request, which beats us above so many for each head."""

type Gate = Literal["kda", "gdn"]


class _Tokens(NamedTuple):
    qkv: Tensor
    gate: Tensor
    beta: Tensor
    out: Tensor

    def first(self, rows: int) -> "_Tokens":
        return _Tokens(*(x[:rows] for x in self))


class _Norm(NamedTuple):
    """The output's."""

    module: Any
    gate: Tensor


@dataclasses.dataclass(frozen=True)
class _Layer:
    module: Any
    gate: Gate

    def _call(self, phase: str, x: _Tokens, columns: int, norm: _Norm | None = None, **tables: Any) -> None:
        """With speculation vLLM's windows have more `columns` than a prefill or a decode uses."""
        layer, (conv, recurrent) = self.module, self.module.kv_cache
        state = KdaState(recurrent, conv.narrow(2 if has_channels_first(conv) else 1, 0, columns))
        weight = norm.module.weight if norm else None
        weights = KdaWeights(layer.conv1d.weight[:, 0], layer.A_log, layer.dt_bias, layer.conv1d.bias, weight)
        tables |= dict(lower_bound=layer.gate_lower_bound) if self.gate == "kda" else {}
        tables |= dict(norm_gate=norm.gate[: len(x.qkv)], norm_eps=norm.module.eps) if norm else {}
        op = getattr(api, f"{self.gate}_{phase}")
        op(x.qkv, x.gate, x.beta, weights, state, skip_slot=_PADDING_SLOT, out=x.out, **tables, **KERNELS)

    def decode(self, x: _Tokens, slots: Tensor, norm: _Norm | None = None) -> None:
        self._call("decode", x, TAPS, norm, slots=slots)

    def verify(self, x: _Tokens, slots: Tensor, accepted: Tensor, starts: Tensor, norm: _Norm | None = None) -> None:
        tables = dict(slots=slots[:, 0], token_slots=slots, accepted=accepted, row_starts=starts)
        self._call("decode", x, TAPS - 1 + slots.shape[1], norm, **tables)

    def prefill(self, x: _Tokens, slots: Tensor, starts: Tensor, has_state: Tensor, *tracked: Tensor) -> None:
        tables = dict(zip(("track_slots", "track_lengths"), tracked, strict=False))
        self._call("prefill", x, TAPS, None, slots=slots, row_starts=starts, has_state=has_state, **tables)


def _prefill(layer: _Layer, batch: Any, x: _Tokens) -> None:
    """The decodes come first, and their rows get zeros."""
    tables = [batch.non_spec_state_indices_tensor, batch.non_spec_query_start_loc, batch.has_initial_state]
    tables += [batch.checkpoint.state_indices, batch.checkpoint.checkpoint_offsets] if batch.checkpoint else []
    layer.prefill(x, *(table[batch.num_decodes :] for table in tables))


def _drafts(batch: Any) -> tuple[Tensor, Tensor, Tensor]:
    count = batch.num_spec_decodes
    return (
        batch.spec_state_indices_tensor[:count],
        batch.num_accepted_tokens[:count],
        batch.spec_query_start_loc[: count + 1],
    )


def _some(x: _Tokens, rows: Tensor, run: Callable[[_Tokens], None]) -> None:
    qkv, gate, beta = (y.index_select(0, rows) for y in x[:-1])
    run(some := _Tokens(qkv, gate, beta, x.out.new_empty(len(rows), *x.out.shape[1:])))
    x.out.index_copy_(0, rows, some.out)


def _with_prefills(layer: _Layer, batch: Any, x: _Tokens) -> None:
    """Drafts may lie between the prefills, so each kind is then gathered, as in vLLM."""
    if batch.num_spec_decodes:
        _some(x, batch.non_spec_token_indx, functools.partial(_prefill, layer, batch))
    else:
        _prefill(layer, batch, x)
    with too_late_to_hand_back("linear attention"):
        if batch.num_spec_decodes:
            _some(x, batch.spec_token_indx, lambda some: layer.verify(some, *_drafts(batch)))
        elif decodes := batch.num_decodes:
            layer.decode(x.first(decodes), batch.non_spec_state_indices_tensor[:decodes])


def _tracks_chunks(batch: Any) -> bool:
    return not batch.checkpoint or not any(offset % CHUNK for offset in batch.checkpoint.offsets)


class _Kind(NamedTuple):
    """Of layer."""

    gate: Gate
    layouts: tuple[Layout, ...]
    norm: Any
    norm_gate: Layout | None


_kinds: weakref.WeakKeyDictionary[Any, _Kind] = weakref.WeakKeyDictionary()
"""By each layer that has served."""


def _run(module: Any, gate: Gate, x: _Tokens, norm: _Norm | None) -> bool:
    """Returns whether the output has had its norm."""
    batch, layer = batch_of(module.prefix), _Layer(module, gate)
    require(len(module.kv_cache) == 2, "a state that is updated at every step, without ReplaySSM")
    require(module.conv1d.weight.shape[2] == TAPS + 1 and x.out.shape[2] == DIM, f"heads of {DIM}, and 4 taps")
    require(module.num_spec < MOST_AT_ONCE, f"fewer than {MOST_AT_ONCE} drafts")
    require(_tracks_chunks(batch), f"checkpoints at multiples of {CHUNK} tokens")
    x = x.first(batch.num_actual_tokens)
    if batch.num_prefills:
        _with_prefills(layer, batch, x)
    elif batch.num_spec_decodes:
        layer.verify(x, *_drafts(batch), norm)
    else:
        slots = batch.non_spec_state_indices_tensor[: len(x.qkv)]
        layer.decode(x.first(len(slots)), slots, norm)
    if module not in _kinds:
        _kinds[module] = _Kind(gate, tuple(map(Layout.of, x)), norm and norm.module, norm and Layout.of(norm.gate))
    return norm is not None and not batch.num_prefills


def gdn_wins(self: Any, batch: Any) -> bool:
    """The host does not know the longest prefill, so this assumes that one has all the tokens."""
    heads = self.num_v_heads // self.tp_size
    if batch.num_prefills:
        is_split = batch.num_prefill_tokens >= max(_SPLIT_PREFILL, _SPLIT_PER_HEAD * heads + 1)
        is_wide = batch.num_prefills * heads > MOST_GDN_HEADS["prefill"]
        return bool(self.gdn_prefill_backend != "flashinfer" or not (is_split or is_wide))
    if batch.num_spec_decodes * heads > MOST_GDN_HEADS["verify"]:
        return not (self.enable_fused_gdn_spec_decode and self._can_use_fused_gdn_mtp_decode(batch))
    return bool(batch.num_decodes * heads <= MOST_GDN_HEADS["decode"])


def _gdn(self: Any, x: _Tokens, norm: _Norm | None) -> bool:
    require(self.beta_scale == 1 and self.activation in ("silu", "swish"), "a beta below 1, and SiLU")
    require(gdn_wins(self, batch_of(self.prefix)), "a smaller batch, to be the faster")
    return _run(self, "gdn", x, norm)


def gdn(self: Any, mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor) -> None:
    _gdn(self, _Tokens(mixed_qkv, a, b, core_attn_out), None)


def gdn_with_norm(
    self: Any, mixed_qkv: Tensor, b: Tensor, a: Tensor, output_gate: Tensor, core_attn_out: Tensor
) -> None:
    norm = _Norm(self.norm, output_gate) if self.norm.activation == "silu" else None
    if not _gdn(self, _Tokens(mixed_qkv, a, b, core_attn_out), norm):
        self._rms_norm_gated_cuda(core_attn_out, output_gate, core_attn_out)


def kda(self: Any, mixed_qkv: Tensor, g1: Tensor, g2: Tensor, beta: Tensor, core_attn_out: Tensor) -> None:
    if not _run(self, "kda", _Tokens(mixed_qkv, g1[0], beta[0], core_attn_out[0]), _Norm(self.o_norm, g2)):
        core_attn_out.copy_(self.o_norm(core_attn_out, g2))


def has_batch(self: Any, *_: Any, **__: Any) -> bool:
    return batch_of(self.prefix) is not None


def layer_kind(self: Any, *_: Any, **__: Any) -> Hashable:
    batch = batch_of(self.prefix)
    return id(self), batch.num_prefills > 0, batch.num_spec_decodes > 0, _tracks_chunks(batch)


def gdn_kind(self: Any, *_: Any, **__: Any) -> Hashable:
    return layer_kind(self), gdn_wins(self, batch_of(self.prefix))


def _warm_up_layer(layer: _Layer, kind: _Kind, most_requests: int) -> None:
    tokens = layer.module.num_spec + 1
    for requests in doublings(most_requests):
        x = _Tokens(*(layout.blank(requests * tokens) for layout in kind.layouts))
        gathered = _Tokens(*(y.clone(memory_format=torch.contiguous_format) for y in x))
        norm = kind.norm_gate and _Norm(kind.norm, kind.norm_gate.blank(len(x.qkv)))
        slots, starts = (x.qkv.new_zeros(shape, dtype=torch.int32) for shape in ((requests, tokens), requests + 1))
        for fused in None, norm:
            layer.decode(x.first(requests), slots[:, 0], fused)
        if tokens > 1:
            layer.verify(x, slots, starts[:-1], starts, norm)
            layer.verify(gathered, slots, starts[:-1], starts)
        for inputs, tracked in itertools.product([x, gathered][: min(tokens, 2)], ([], [starts[1:]] * 2)):
            layer.prefill(inputs, slots[:, 0], starts, starts[1:] > 0, *tracked)


def warm_up(gate: Gate, config: Any) -> None:
    """Of each kind of layer that has served, the calls that run outside the full graphs."""
    alike = {(type(module), kind.layouts): module for module, kind in _kinds.items() if kind.gate == gate}
    for module in alike.values():
        _warm_up_layer(_Layer(module, gate), _kinds[module], config.scheduler_config.max_num_seqs)
