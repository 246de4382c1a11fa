"""Our kernels under SGLang's real layers on a CPU: `python -m tests.bridge.sglang.models CHECK`."""

import functools
import pkgutil
import sys
from unittest import mock

import msgspec
import numpy as np
import torch

from bench.models import audit, compare
from bench.models.shapes import MODELS
from pallas_kernels.bridge import sglang as adapters
from pallas_kernels.bridge.hooks import Hook
from tests.bridge.sglang import attention, linear
from tests.bridge.sglang.server import Server, sglang
from tests.bridge.sglang.support import Replayed
from tests.fp8 import support as fp8_support
from tests.support import tensors


def minimax():
    blocks, sparse = 4, dict(sparse_attention_freq=[0, 1], sparse_disable_index_value=[0, 1], sparse_topk_blocks=4)
    sparse = MODELS["minimax-m3"].config["sparse_attention_config"] | sparse
    config = dict(num_hidden_layers=2, moe_layer_freq=[0, 0], sparse_attention_config=sparse)
    server = Server("minimax-m3", "verify", "minimax,attention", config, attention_backend="triton", page_size=128)
    layer, keys = server.modules("RadixAttention")[1], server.runner.token_to_kv_pool.get_index_k_buffer(1).normal_()
    for pool in server.runner.token_to_kv_pool.get_kv_buffer(1):
        pool.normal_()

    def check(mode, requests, contexts, counts):
        """The output shows which blocks were chosen."""
        with server.batch(mode, requests, contexts, counts) as batch:
            rows, chosen = len(batch.positions), []
            q, k, index_q = (torch.randn(rows, heads, 128, dtype=torch.bfloat16) for heads in (16, 1, 1))
            _, got = server.runner.attn_backend.forward(q, k, k, layer, batch, idx_q=index_q, idx_k=k, idx_v=None)
        lines = torch.tensor(requests).repeat_interleave(torch.tensor(counts))
        for row, (line, position) in enumerate(zip(lines, batch.positions, strict=True)):
            scores = keys[server.table[line, : position + 1], 0].float() @ index_q[row, 0].float()
            *earlier, _ = (x.max() for x in scores.split(128))
            chosen.append(torch.tensor([*earlier, torch.inf]).argsort(descending=True)[:blocks])
        attention.over_blocks(server, layer, (lines, batch.positions), got, q, chosen)

    check("DECODE", [3, 1, 2, 4], [1500, 130, 1, 128], [1] * 4)
    check("TARGET_VERIFY", [2, 4], [1026, 700], [4, 4])
    with server.needing_no_new_kernel():
        check("EXTEND", [4, 1, 2], [1100, 1, 780], [18, 1, 3])
    assert {"minimax.decode", *MODELS["minimax-m3"].variants["verify"].hooks} <= server.served().keys()


def deepseek_v41():
    """A dense layer, a source and a consumer, audited as in the model benchmark against SGLang's torch path."""
    config = dict(num_hidden_layers=4, compress_ratios=[0, 2, 1, 1], kv_source_layer_ids=[1, 2], q_lora_rank=256)
    config |= dict(index_source_layer_ids=[1, 2, 3], candidate_source_layer_id=2, candidate_topk_blocks=96)
    server = Server("deepseek-v4.1", "decode", "indexer,writer", config | dict(dspark_target_layer_ids=[3]))
    backend, pool = server.runner.attn_backend, server.runner.token_to_kv_pool
    layers = [x for x in server.modules("MQALayer") if x.indexer]
    for layer in layers:
        cache = pool.get_index_k_with_scale_buffer(layer.layer_id).random_(256)
        cache[:, cache.shape[1] // 68 * 64 :].random_(125, 129)
    checks, serve, scoring = audit.Audit(), Hook.__call__, sglang("layers.attention.dsv4.v41_indexer.scoring")
    Hook.__call__ = lambda *args, **kwargs: checks.around_hook(serve, *args, **kwargs)

    def scores_in_torch(layer, q, weights, slots, lengths, *_):
        """Triton's interpreter cannot multiply BF16, as SGLang's decode kernel does."""
        keys = (pool.get_low_ratio_index_k_dequant(layer.layer_id, x) for x in slots)
        scores = torch.cat(list(map(layer.indexer.scores, q[:, None], keys, weights[:, None])))
        return scores.where(torch.arange(slots.shape[1]) < lengths[:, None], -torch.inf)

    def select(mode, requests, contexts, counts):
        with server.batch(mode, requests, contexts, counts) as batch:
            lines = batch.req_pool_indices.repeat_interleave(torch.tensor(counts))
            for layer in layers:
                x, q_lora = torch.randn(2, len(lines), 256, dtype=torch.bfloat16)
                scoring.fp4_index_logits_decode = functools.partial(scores_in_torch, layer)
                backend._low_ratio_index_topk(layer, x, q_lora, lines, batch.positions, batch)

    select("DECODE", [3, 1], [1500, 130], [1, 1])
    with server.needing_no_new_kernel():
        select("EXTEND", [4, 1, 2], [1300, 1, 780], [5, 1, 3])
    with server.needing_no_new_kernel():
        select("EXTEND", [2], [900], [1])
    assert len(server.served()) == 6
    for what, (agreed, total) in checks.counts.items():
        assert agreed >= compare.least_share(what) * total > 0, checks.counts
    Hook.__call__ = serve
    _shared_prefills(server, layers)
    _packed_queries(server, layers, scoring)


def _packed_queries(server, layers, scoring):
    """Queries that the engine packed ahead select as they do unpacked, and nothing is projected again."""
    backend, x = server.runner.attn_backend, torch.randn(2, 256).bfloat16()

    def picks(layer, batch, hidden, **packed):
        arguments = layer, hidden, hidden, batch.req_pool_indices, batch.positions
        backend._low_ratio_index_topk(*arguments, batch, **packed)
        return backend._make_low_ratio_decode_indexer_inputs(*arguments, batch.forward_mode).out_page_indices.clone()

    with server.batch("DECODE", [3, 1], [1500, 130], [1, 1]) as batch:
        for layer in layers:
            q = scoring.quantize_index_q(layer.indexer.queries(x, layer.freqs_cis, batch.positions))
            unrelated, want = picks(layer, batch, -x), picks(layer, batch, x)
            got = picks(layer, batch, -x, index_q=(*q, layer.indexer.head_weights(x).float()))
            assert torch.equal(got, want) and not torch.equal(got, unrelated)


def _shared_prefills(server, layers):
    """Rows split among ranks, and a consumer that runs only on each request's tail, select as the whole batch does."""
    backend, counts, tails, last_rows = server.runner.attn_backend, [5, 1, 3], [2, 1, 1], [3, 4, 5, 8]
    with server.batch("EXTEND", [4, 1, 2], [1300, 1, 780], counts) as batch:
        lines, x = batch.req_pool_indices.repeat_interleave(torch.tensor(counts)), torch.randn(9, 256).bfloat16()
        dense, source, consumer = (
            backend._make_low_ratio_prefill_indexer_inputs(layer, x, x, lines, batch.positions, batch, None)
            for layer in layers
        )

    def picks(select, inputs, *published, **changes):
        out = torch.empty(len(changes.get("x", x)), 512, dtype=torch.int32)
        select(msgspec.structs.replace(inputs, out_raw_indices=out, out_page_indices=None, **changes), *published)
        return out

    shared = dict(token_to_kv_pool=server.runner.token_to_kv_pool, req_to_token=server.table, selector=None)
    whole, sent = adapters.make_full_topk_indexer(index_heads=32, index_topk=512, **shared).topk_prefill, {}
    for _ in range(2):  # The first turn fills in what the second gathers.
        shard = functools.partial(sglang("layers.attention.dsv4.v41_indexer.RowShard"), world=2, row_align=4)
        got = [picks(whole, dense, row_shard=shard(group=Replayed(rank, sent), rank=rank)) for rank in range(2)]
    assert sent and all(torch.equal(each, picks(whole, dense)) for each in got)
    among, _ = adapters.make_candidate_indexer(
        page_size=256, candidate_topk_blocks=96, candidate_block_size=8, **shared
    )
    published = among.publish_prefill(source)
    tail = {name: getattr(consumer, name)[last_rows] for name in ("x", "q_lora", "positions")}
    got = picks(among.consume_prefill, consumer, published.tail(tails), req_rows=None, rows_per_request=tails, **tail)
    assert torch.equal(got, picks(among.consume_prefill, consumer, published)[last_rows])


def _fill_with_fp8(pages):
    """Returns the keys' values and scales, by slot."""
    keys = fp8_support.random_keys(np.random.default_rng(0), 64 * len(pages))
    pages.copy_(tensors(fp8_support.as_pages(*keys, 64).pages))
    return tensors(keys)


def _fp8_queries(rows, heads):
    return torch.randint(-3, 4, (rows, heads, 128)).to(torch.float8_e4m3fn), torch.randint(-8, 9, (rows, heads, 1)) / 8


def _assert_best_slots(got, q, weights, keys, visible):
    """`visible` has each row's slots."""
    for picks, query, weight, slots in zip(got, q.float(), weights, visible, strict=True):
        scores = ((query @ keys[0].float()[slots].T).relu() * weight).sum(0) * keys[1][slots]
        best = scores.argsort(descending=True, stable=True)[: len(picks)].sort().values
        assert picks.tolist() == slots[best].tolist() + [-1] * (len(picks) - len(best))


def _fp8_indexer(server):
    """Decode, and prefill alone and with its rows split among two ranks. The queries end in padding."""
    (indexer,) = server.modules("Indexer")
    keys = _fill_with_fp8(server.runner.token_to_kv_pool.get_index_k_with_scale_buffer(0))

    def check(select, mode, requests, contexts, counts):
        q, weights = _fp8_queries(sum(counts) + 1, indexer.n_heads)
        with server.batch(mode, requests, contexts, counts) as batch, server.needing_no_new_kernel():
            got = select(batch, 0, q, weights, server.runner.attn_backend.get_indexer_metadata(0, batch))
        lines = batch.req_pool_indices.repeat_interleave(torch.tensor(counts))
        visible = [server.table[line, : n + 1] for line, n in zip(lines, batch.positions, strict=True)]
        _assert_best_slots(got, q, weights, keys, [*visible, lines[:0]])

    def on_two_ranks(*arguments):
        split, sent = sglang("layers.attention.dsa.dsa_indexer:_IndexerTpSplit"), {}
        for rank, rows in enumerate([(0, 3), (3, 9)]):
            with mock.patch.object(
                indexer, "_indexer_tp_split", return_value=split(Replayed(rank, sent), *rows, [3, 6])
            ):
                got = indexer._get_topk_ragged(*arguments)
        return got

    check(indexer._get_topk_paged, "DECODE", [3, 1], [500, 36], [1, 1])
    for select in indexer._get_topk_ragged, on_two_ranks:
        check(select, "EXTEND", [4, 1, 2], [301, 1, 182], [5, 1, 3])


def deepseek_v4():
    """Its queries and keys are made by CUDA kernels, so they are given."""
    config = dict(num_hidden_layers=1, compress_ratios=[4], q_lora_rank=256, index_n_heads=32)
    server = Server("deepseek-v4", "decode", "fp8", config)
    backend, (indexer,) = server.runner.attn_backend, server.modules("C4Indexer")
    keys = _fill_with_fp8(server.runner.token_to_kv_pool.get_index_k_with_scale_buffer(0))
    pkgutil.resolve_name(type(backend).__module__).create_paged_compressor_data = mock.Mock()
    for mode, *sizes in ("DECODE", [3, 1], [2500, 130], [1, 1]), ("EXTEND", [4, 1, 2], [2300, 1, 780], [5, 1, 3]):
        q, weights = _fp8_queries(sum(sizes[2]), 32)
        backend._forward_prepare_normal = mock.Mock(return_value=(q, weights))
        with server.batch(mode, *sizes) as batch, server.needing_no_new_kernel():
            backend.forward_c4_indexer(x=q, q_lora=q, c4_indexer=indexer, forward_batch=batch)
        lines = batch.req_pool_indices.repeat_interleave(torch.tensor(sizes[2]))
        visible = [server.table[line, 3 : n + 1 : 4] // 4 for line, n in zip(lines, batch.positions, strict=True)]
        _assert_best_slots(backend.forward_metadata.core_metadata.c4_sparse_page_indices, q, weights, keys, visible)
    assert server.served() == {"fp8.compressed": 2}


def _v32_server(families, kernel, **settings):
    config = dict(num_hidden_layers=1, index_topk=64, q_lora_rank=128, num_attention_heads=8, num_key_value_heads=8)
    torch.cuda.get_device_capability = lambda *_: (9, 0)  # This back end asks, even on a CPU.
    settings |= dict(attention_backend="dsa", page_size=64, dsa_prefill_backend=kernel, dsa_decode_backend=kernel)
    return Server("deepseek-v3.2", "decode", families, config, **settings)


def deepseek_v32():
    """Its top-k, through the metadata of its attention back end, then its whole indexer, and its attention."""
    server = _v32_server("topk,fp8,attention", "flashmla_sparse")

    def check(mode, requests, contexts, counts):
        with server.batch(mode, requests, contexts, counts) as batch, server.needing_no_new_kernel():
            metadata, repeats = server.runner.attn_backend.get_indexer_metadata(0, batch), torch.tensor(counts)
            scores, ends = torch.randn(sum(counts), sum(contexts)), torch.tensor(contexts)
            starts = (ends.cumsum(0) - ends).repeat_interleave(repeats).int() * (mode == "EXTEND")
            got = metadata.topk_transform(scores, 64, ks=starts if mode == "EXTEND" else None)
        lines = batch.req_pool_indices.repeat_interleave(repeats)
        for row, start, position, line, slots in zip(scores, starts, batch.positions, lines, got, strict=True):
            best = row[start : start + position + 1].argsort(descending=True)[:64].sort().values
            assert slots.tolist() == server.table[line, best].tolist() + [-1] * (64 - len(best))

    check("DECODE", [3, 1], [1500, 36], [1, 1])
    check("EXTEND", [4, 1, 2], [1301, 1, 782], [5, 1, 3])
    _fp8_indexer(server)
    attention.latent(server)
    assert server.served() == {
        "topk.paged": 1,
        "topk.packed": 1,
        "fp8.decode": 1,
        "fp8.prefill": 3,
        "attention.bf16": 2,
    }


def deepseek_v32_in_fp8():
    server = _v32_server("attention", "flashmla_kv", kv_cache_dtype="fp8_e4m3")
    server.runner.attn_backend._compute_flashmla_metadata = mock.Mock()
    attention.latent(server)
    assert server.served() == {"attention.fp8": 2}


if __name__ == "__main__":
    torch.manual_seed(0)
    (globals() | vars(linear))[sys.argv[1]]()
