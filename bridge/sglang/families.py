"""Which of SGLang's functions the plugin hooks, in the families that an operator can name."""

import dataclasses
from collections.abc import Callable

from pallas_kernels.bridge.hooks import Hook
from pallas_kernels.bridge.sglang import fp8, indexers, kda, kda_backend, minimax, selection, writer
from pallas_kernels.bridge.sglang.common import Server

_KERNELS, _ATTENTION = "sglang.kernels.ops", "sglang.srt.layers.attention"
_V4, _V41 = f"{_KERNELS}.attention.dsv4", f"{_ATTENTION}.dsv4.v41_indexer"
_KDA, _MINIMAX = f"{_ATTENTION}.linear.kda_backend.KDAAttnBackend", f"{_KERNELS}.attention.minimax_sparse"


@dataclasses.dataclass(frozen=True)
class Family:
    """Its hooks are applied all together or not at all, since one may rely on what another did."""

    hooks: dict[str, Hook]
    """By the dotted name of SGLang's function."""
    warm_up: Callable[[Server], None] = lambda server: None
    """Makes every kind of call that runs outside the decode graphs."""


def _indexer() -> Family:
    hooks: dict[str, Hook] = {}
    for phase in ("prefill", "decode"):
        for role, method, owners in (
            ("dense", f"topk_{phase}", ["full_topk.FullTopKIndexer"]),
            ("source", f"publish_{phase}", ["dense_blocks.DenseBlocksBackend", "sparse_table.SparseTableBackend"]),
            ("consumer", f"consume_{phase}", ["dense_blocks.DenseBlocksBackend", "sparse_table.SparseTableBackend"]),
        ):
            hook = Hook(f"indexer.{role}_{phase}", getattr(indexers, method), indexers.layer_kind)
            hooks |= {f"{_V41}.{owner}.{method}": hook for owner in owners}
    return Family(hooks, indexers.warm_up)


def _fp8() -> Family:
    indexer, backend = f"{_ATTENTION}.dsa.dsa_indexer.Indexer", f"{_ATTENTION}.dsv4.indexer.C4IndexerBackendMixin"
    hooks = {
        f"{indexer}._get_topk_paged": Hook("fp8.decode", fp8.get_topk_paged, fp8.layer_kind),
        f"{indexer}._get_topk_ragged": Hook("fp8.prefill", fp8.get_topk_ragged, fp8.layer_kind),
        f"{backend}.forward_c4_indexer": Hook("fp8.compressed", fp8.forward_c4_indexer, fp8.compressed_kind),
    }
    return Family(hooks, fp8.warm_up)


def _topk() -> Family:
    hooks = {
        f"{_V4}.topk.topk_transform_paged_v2": Hook("topk.paged", selection.topk_transform_paged_v2),
        f"{_V4}.topk.topk_transform_packed_v2": Hook("topk.packed", selection.topk_transform_packed_v2),
        f"{_V4}.topk.topk_transform_ragged_v2": Hook("topk.ragged", selection.topk_transform_ragged_v2),
        f"{_KERNELS}.attention.deep_select.topk_page_transform": Hook(
            "topk.deep_select", selection.topk_page_transform
        ),
    }
    return Family(hooks, selection.warm_up)


def _minimax() -> Family:
    backend = f"{_ATTENTION}.minimax_sparse.bf16_backend.MiniMaxBF16SparseAttnBackend"
    hooks = {
        f"{_MINIMAX}.decode.flash_with_topk_idx.flash_decode_with_topk_idx": Hook(
            "minimax.decode", minimax.flash_decode_with_topk_idx
        ),
        f"{backend}._verify_num_draft": Hook("minimax.count_drafts", minimax.verify_num_draft),
        f"{_MINIMAX}.decode.verify_topk_idx.verify_topk_idx": Hook("minimax.verify", minimax.verify_topk_idx),
        f"{_MINIMAX}.prefill.flash_with_topk_idx.flash_prefill_with_topk_index": Hook(
            "minimax.prefill", minimax.flash_prefill_with_topk_index
        ),
        f"{_ATTENTION}.minimax_sparse_ops.indexer_cp.MiniMaxIndexerCP.__call__": Hook(
            "minimax.across_ranks", minimax.indexer_cp_call
        ),
    }
    return Family(hooks, minimax.warm_up)


def _kda() -> Family:
    hooks = {
        f"{_KDA}.forward_decode": Hook("kda.decode", kda_backend.forward_decode, kda_backend.decode_kind),
        f"{_KDA}._forward_target_verify": Hook(
            "kda.verify", kda_backend.forward_target_verify, kda_backend.verify_kind
        ),
        f"{_KERNELS}.mamba.mamba_state_scatter_triton.scatter_mamba_states_after_mtp_verify": Hook(
            "kda.commit_snapshots", kda_backend.commit_snapshots, kda_backend.commit_kind
        ),
        f"{_KERNELS}.attention.linear.kda_replayssm_spec_decode.commit_kda_replayssm_after_verify": Hook(
            "kda.commit_ring", kda.commit_kda_replayssm_after_verify, kda_backend.commit_kind
        ),
    }
    return Family(hooks, kda_backend.warm_up)


def make() -> dict[str, Family]:
    store = Hook("writer.store", writer.index_k_norm_rope_pack_store)
    scores = Hook("scorer.paged", selection.fp4_index_logits_paged)
    return {
        "indexer": _indexer(),
        "writer": Family({f"{_V4}.fp4_indexer_rope.index_k_norm_rope_pack_store": store}, writer.warm_up),
        "scorer": Family({f"{_V4}.fp4_indexer.fp4_index_logits_paged": scores}),
        "fp8": _fp8(),
        "topk": _topk(),
        "minimax": _minimax(),
        "kda": _kda(),
    }
