"""Which of SGLang's functions the plugin hooks, in the families that an operator can name."""

from collections.abc import Callable
from typing import Any

from pallas_kernels.bridge.hooks import Hook
from pallas_kernels.bridge.plugin import Family
from pallas_kernels.bridge.sglang import (
    attention,
    delta_layers,
    delta_warming,
    fp8,
    indexers,
    kda,
    minimax,
    selection,
    tuples,
    writer,
)

_KERNELS, _ATTENTION = "sglang.kernels.ops", "sglang.srt.layers.attention"
_V4, _V41 = f"{_KERNELS}.attention.dsv4", f"{_ATTENTION}.dsv4.v41_indexer"
_KDA, _GDN = f"{_ATTENTION}.linear.kda_backend.KDAAttnBackend", f"{_ATTENTION}.linear.gdn_backend.GDNAttnBackend"
_MINIMAX = f"{_KERNELS}.attention.minimax_sparse"
_SCATTER = f"{_KERNELS}.mamba.mamba_state_scatter_triton.scatter_mamba_states_after_mtp_verify"


def _indexer() -> Family:
    hooks = {}
    for phase in ("prefill", "decode"):
        for role, method, owners in (
            ("dense", f"topk_{phase}", ["full_topk.FullTopKIndexer"]),
            ("source", f"publish_{phase}", ["dense_blocks.DenseBlocksBackend", "sparse_table.SparseTableBackend"]),
            ("consumer", f"consume_{phase}", ["dense_blocks.DenseBlocksBackend", "sparse_table.SparseTableBackend"]),
        ):
            hook = Hook(f"indexer.{role}_{phase}", getattr(indexers, method), indexers.layer_kind)
            hooks[hook] = [f"{_V41}.{owner}.{method}" for owner in owners]
    return Family(hooks, indexers.warm_up)


def _fp8() -> Family:
    indexer, backend = f"{_ATTENTION}.dsa.dsa_indexer.Indexer", f"{_ATTENTION}.dsv4.indexer.C4IndexerBackendMixin"
    hooks = {
        Hook("fp8.decode", fp8.get_topk_paged, fp8.layer_kind): [f"{indexer}._get_topk_paged"],
        Hook("fp8.prefill", fp8.get_topk_ragged, fp8.layer_kind): [f"{indexer}._get_topk_ragged"],
        Hook("fp8.compressed", fp8.forward_c4_indexer, fp8.compressed_kind): [f"{backend}.forward_c4_indexer"],
    }
    return Family(hooks, fp8.warm_up)


def _named_alike(name: str, adapter: Callable[..., Any], module: str, **options: Any) -> dict[Hook, list[str]]:
    """For an adapter that has the name of SGLang's function."""
    return {Hook(name, adapter, **options): [f"{module}.{adapter.__name__}"]}


def _topk() -> Family:
    hooks = _named_alike("topk.paged", selection.topk_transform_paged_v2, f"{_V4}.topk")
    hooks |= _named_alike("topk.packed", selection.topk_transform_packed_v2, f"{_V4}.topk")
    hooks |= _named_alike("topk.ragged", selection.topk_transform_ragged_v2, f"{_V4}.topk")
    hooks |= _named_alike("topk.deep_select", selection.topk_page_transform, f"{_KERNELS}.attention.deep_select")
    return Family(hooks, selection.warm_up)


def _minimax() -> Family:
    backend = f"{_ATTENTION}.minimax_sparse.bf16_backend.MiniMaxBF16SparseAttnBackend"
    ranks = f"{_ATTENTION}.minimax_sparse_ops.indexer_cp.MiniMaxIndexerCP"
    decode, prefill = f"{_MINIMAX}.decode", f"{_MINIMAX}.prefill"
    hooks = _named_alike("minimax.decode", minimax.flash_decode_with_topk_idx, f"{decode}.flash_with_topk_idx")
    hooks[Hook("minimax.count_drafts", minimax.verify_num_draft)] = [f"{backend}._verify_num_draft"]
    hooks |= _named_alike("minimax.verify", minimax.verify_topk_idx, f"{decode}.verify_topk_idx")
    hooks |= _named_alike("minimax.prefill", minimax.flash_prefill_with_topk_index, f"{prefill}.flash_with_topk_idx")
    hooks[Hook("minimax.across_ranks", minimax.indexer_cp_call)] = [f"{ranks}.__call__"]
    return Family(hooks, minimax.warm_up)


def _attention() -> Family:
    x, backend = attention, f"{_ATTENTION}.dsa_backend.DeepseekSparseAttnBackend"
    hooks = _named_alike("attention.bf16", x._forward_flashmla_sparse, backend, kind=x.heads_kind)
    hooks |= _named_alike("attention.fp8", x._forward_flashmla_kv, backend, kind=x.heads_kind)
    for phase in "decode", "prefill":
        adapter = getattr(x, f"flash_{phase}_with_gqa_share_sparse")
        hooks |= _named_alike(f"attention.blocks_{phase}", adapter, f"{_MINIMAX}.{phase}.topk_sparse")
    return Family(hooks, x.warm_up)


def _delta_layer(gate: str, backend: str, verifies_in: str) -> dict[Hook, list[str]]:
    x, hooks = delta_layers, {}
    for phase, method, kind, covers in (
        ("decode", "forward_decode", x.decode_kind, None),
        ("verify", verifies_in, x.verify_kind, x.is_verify),
        ("prefill", "forward_extend", x.prefill_kind, x.is_prefill),
    ):
        hooks[Hook(f"{gate}.{phase}", getattr(x, f"{gate}_{phase}"), kind, covers=covers)] = [f"{backend}.{method}"]
    return hooks


def _linear_attention() -> dict[str, Family]:
    """One function commits the snapshots of both gates."""
    commit = kda.scatter_mamba_states_after_mtp_verify
    snapshots = {Hook("kda.commit_snapshots", commit, kda.commit_kind, covers=tuples.commits_snapshots): [_SCATTER]}
    of_kda = _delta_layer("kda", _KDA, "_forward_target_verify") | snapshots
    ring = f"{_KERNELS}.attention.linear.kda_replayssm_spec_decode"
    of_kda |= _named_alike("kda.commit_ring", kda.commit_kda_replayssm_after_verify, ring, kind=kda.commit_kind)
    of_gdn = _delta_layer("gdn", _GDN, "forward_extend") | snapshots
    replay = f"{_ATTENTION}.hybrid_linear_attn_backend._reconstruct_ssm_from_tuples"
    of_gdn[Hook("gdn.skip_replay", tuples.replay, covers=tuples.replays_our_ring)] = [replay]
    of_gdn[Hook("gdn.commit_ring", tuples.commit, covers=tuples.commits_our_ring)] = [_SCATTER]
    return dict(kda=Family(of_kda, delta_warming.warm_up_kda), gdn=Family(of_gdn, delta_warming.warm_up_gdn))


def make() -> dict[str, Family]:
    store = _named_alike("writer.store", writer.index_k_norm_rope_pack_store, f"{_V4}.fp4_indexer_rope")
    return {
        "indexer": _indexer(),
        "writer": Family(store, writer.warm_up),
        "scorer": Family(_named_alike("scorer.paged", selection.fp4_index_logits_paged, f"{_V4}.fp4_indexer")),
        "fp8": _fp8(),
        "topk": _topk(),
        "minimax": _minimax(),
        "attention": _attention(),
        **_linear_attention(),
    }
