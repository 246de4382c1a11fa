"""What our kernels need to know of a batch of SGLang's. The first linear layer works it out, for all of them."""

import pkgutil
from typing import Any

import torch
from torch import Tensor

from pallas_kernels.bridge.hooks import require
from pallas_kernels.delta.prefill.chunks import CHUNK
from pallas_kernels.delta.windows import TAPS


def _is_first(backend: Any, layer: Any) -> bool:
    return bool(layer.layer_id == min(backend.state_layer_indices))


def parents_from_links(first_children: Tensor, next_siblings: Tensor) -> Tensor:
    """All are `[requests, nodes]`. A link leads to a later node, or is -1. The root's parent is left open.

    Siblings have their last in common. So each parent signs that node's column, and all its children look there.
    """
    count = first_children.shape[1]
    nodes = torch.arange(count, device=first_children.device).expand(first_children.shape)
    last = nodes.maximum(next_siblings)
    for _ in range(max(count - 3, 0).bit_length()):  # Each doubles the reach, which must be `count - 2`.
        last = last.gather(1, last)
    signed = last.gather(1, first_children.clamp_min(0).long())  # A leaf signs the root's.
    return torch.zeros_like(last).scatter_(1, signed, nodes).gather(1, last)


def parents(backend: Any, layer: Any, requests: int) -> Tensor | None:
    """None for chains. They are kept where SGLang's own convolution would leave them."""
    metadata = backend.forward_metadata
    if (found := metadata.retrieve_parent_token) is None:
        return None
    if _is_first(backend, layer):
        found.copy_(parents_from_links(metadata.retrieve_next_token, metadata.retrieve_next_sibling))
    return found[:requests]


def _in_a_graph(tables: Any) -> tuple[Tensor, Tensor, Tensor]:
    """A request that is not tracked has a window at 0, and so a length of at most 3, which tracks nothing."""
    return tables.has_initial_state, tables.track_dst, tables.track_conv_start - tables.cu_seqlens[:-1] + TAPS


def _eagerly(metadata: Any, batch: Any) -> tuple[Tensor, Tensor, Tensor]:
    if not metadata.has_mamba_track_mask:
        return batch.extend_prefix_lens, metadata.mamba_cache_indices, torch.zeros_like(batch.extend_prefix_lens)
    lengths = batch.mamba_track_aligned_lens() * batch.mamba_track_mask
    return batch.extend_prefix_lens, metadata.mamba_track_indices, lengths


def sequences(backend: Any, layer: Any, batch: Any) -> dict[str, Tensor]:
    """The keywords of a prefill. Their types are always the same, so that one set of kernels serves every batch."""
    if _is_first(backend, layer):
        grid = pkgutil.resolve_name("sglang.srt.runtime_context:mamba_cache_chunk_size")()
        require(grid % CHUNK == 0, f"a prefix cache that cuts at multiples of {CHUNK} tokens")
        metadata, tables = backend.forward_metadata, backend.prefill_graph_metadata
        has_state, track_slots, track_lengths = _eagerly(metadata, batch) if tables is None else _in_a_graph(tables)
        backend.pallas_kernels_sequences = dict(
            slots=metadata.mamba_cache_indices.int(),
            row_starts=metadata.query_start_loc.int(),
            has_state=has_state.int(),
            track_slots=track_slots.long(),
            track_lengths=track_lengths.int(),
        )
    return dict(backend.pallas_kernels_sequences)
