"""Calls at real sizes, as a function and the shapes of its arguments. They are planned and compiled, and never run."""

import jax
import jax.numpy as jnp

import pallas_kernels as pk
from pallas_kernels import dispatch, tutorial
from pallas_kernels.topk import like


def shaped(dtype, *shape):
    return jax.ShapeDtypeStruct(shape, jnp.dtype(dtype))


def layer(rows, heads=32, tokens=False, capacity=2**20 + 128):
    requests = shaped("int32", rows)
    table = pk.PageTable(shaped("int32", 99, capacity // 64), 64, requests)
    if tokens:
        table = pk.TokenTable(shaped("int32", 99, 2 * capacity), requests, 2)
    q, weights = shaped("bfloat16", rows, heads, 128), shaped("bfloat16", rows, heads)
    return q, weights, shaped("uint8", 5000, 68 * 64), table, shaped("int32", rows)


def plain(function, rows, heads=64, keys="pages", each=1, ragged=False, capacity=131072, **options):
    """A layer over FP8 pages, which are found by page or by token, or over a span of FP8 or BF16 keys."""
    _, _, _, table, lengths = layer(rows, heads, keys == "tokens", capacity)
    dtype, cache = "bfloat16" if keys == "bfloat16" else "float8_e4m3fn", pk.Fp8Cache(shaped("uint8", 5000, 132 * 64))
    if keys not in ("pages", "tokens"):
        table, cache = pk.Span(lengths, capacity), pk.Keys(shaped(dtype, 99999, 128), shaped("float32", 99999))
    lists = [shaped("int32", rows, 2048)] * (function is pk.select_from_candidates)
    arrays = shaped(dtype, rows, heads, 128), shaped("float32", rows, heads), cache, table, lengths, *lists
    call = lambda starts, *x: function(*x, rows_per_request=each, row_starts=starts, **options)  # noqa: E731
    return call, shaped("int32", 4) if ragged else None, *arrays


def rows_of_requests(function, rows, requests, heads=32, listed=False, **options):
    q, weights, cache, table, lengths = layer(rows, heads, capacity=262144)
    if listed:
        table = pk.SlotList(shaped("int64", 262144), shaped("int32", rows))
    lists = [shaped("int32", rows, 2048)] * (function is pk.select_from_candidates)
    call = lambda starts, *x: function(*x, **options or {"row_starts": starts})  # noqa: E731
    return call, shaped("int32", requests + 1), q, weights, cache, table, lengths, *lists


def store(count, **options):
    rope, norm = pk.Rope(shaped("float32", 9999, 64), shaped("int64", count), 2), pk.RmsNorm(shaped("bfloat16", 128))
    arrays = shaped("uint8", 5000, 68 * 64), shaped("bfloat16", count, 128), shaped("int64", count)
    return lambda rope, norm, *x: pk.store_fp4_keys(*x, rope=rope, norm=norm, **options), rope, norm, *arrays


def store_fp8(count, **options):
    rope, norm = pk.LeadingRope(shaped("float32", 9999, 64), shaped("int64", count)), [shaped("float32", 128)] * 2
    arrays = pk.Fp8Cache(shaped("uint8", 5000, 132 * 64)), shaped("bfloat16", count, 128), shaped("int64", count)
    call = lambda rope, norm, *x: pk.store_fp8_keys(*x, rope=rope, norm=norm, hadamard=True, **options)  # noqa: E731
    return call, rope, pk.LayerNorm(*norm), *arrays


def prefill_blocks(dtype, heads, **options):
    _, *arguments = blocks(dtype, 4096, heads)
    return lambda starts, *x: pk.select_blocks(*x, row_starts=starts, **options), shaped("int32", 4), *arguments


def top_k(dtype, rows, width, k):
    return lambda x, n: pk.top_k(x, k, n), shaped(dtype, rows, width), shaped("int32", rows)


def sorted_like(library, k):
    return lambda x: dispatch.run(like.TOP_K_LIKE, like.TopKLike(x, k, library), None)


def kda(name, dtype, requests, tokens, ring=False, norm=False, lower_bound=-5.0, **more):
    pools = (3, 99) if name == "commit" else (99,)
    lead, channels = (requests,) if name == "decode" else (requests, tokens), 3 * 12 * 128
    state = pk.KdaState(shaped(dtype, *pools, 12, 128, 128), shaped("bfloat16", *pools, 3, channels))
    windows = shaped("bfloat16", *pools, tokens, 3, channels)
    vectors = shaped("bfloat16", *pools, 12, max(tokens, 16), 128)
    scratch = pk.KdaSnapshots(shaped(dtype, *pools, tokens, 12, 128, 128), windows)
    if ring:
        scratch = pk.KdaRing(
            vectors, vectors, shaped("float32", *vectors.shape), shaped("float32", *vectors.shape[:-1]), windows
        )
    slots, gate = shaped("int32", requests), shaped("bfloat16", *lead, 12, 128)
    if name == "commit":
        return (
            lambda *x: pk.kda_commit(*x, scratch_rows=x[2], track_slots=x[2], track_steps=x[3]),
            state,
            scratch,
            slots,
            slots,
        )
    sizes = (channels, 4), (12,), (12 * 128,), *[(channels,), (128,)] * norm
    weights = pk.KdaWeights(*(shaped("float32", *size) for size in sizes))
    inputs = shaped("bfloat16", *lead, channels), gate, shaped("bfloat16", *lead, 12), weights, state, slots
    options = lambda x: dict(lower_bound=lower_bound, norm_gate=x[1] if norm else None, **more)  # noqa: E731
    if name == "decode":
        return lambda *x: pk.kda_decode(*x, **options(x)), *inputs
    return lambda *x: pk.kda_verify(*x, scratch_rows=x[5], **options(x)), *inputs, scratch


def delta_layer(family, lead, dtype="float32", heads=(4, 8), slots=None, **options):
    """The arrays that every phase takes. A gated delta net has SGLang's windows."""
    keys, values = (12, 12) if family == "kda" else heads
    channels, per_head = (2 * keys + values) * 128, (128,) * (family == "kda")
    window = (3, channels) if per_head else (channels, 3)
    sizes = (channels, 4), (values,), (values * 128 if per_head else values,)
    weights = pk.KdaWeights(*(shaped("float32" if per_head else "bfloat16", *size) for size in sizes))
    state = pk.KdaState(shaped(dtype, 99, values, 128, 128), shaped("bfloat16", 99, *window))
    tokens = (shaped("bfloat16", *lead, *rest) for rest in ([channels], [values, *per_head], [values]))
    return *tokens, weights, state, shaped("int32", slots or lead[0])


def gate_of(family):
    return dict(lower_bound=None) if family == "kda" else {}


def gdn_decode(requests, **options):
    return pk.gdn_decode, *delta_layer("gdn", [requests], **options)


def drafts(family, requests, nodes, ring=False, is_tree=True, commits=False, **options):
    *arrays, state, slots = delta_layer(family, [requests, nodes])
    heads, windows = state.recurrent.shape[1], shaped("bfloat16", 99, nodes, *state.conv.shape[1:])
    scratch = pk.KdaSnapshots(shaped("float32", 99, nodes, heads, 128, 128), windows)
    if ring:
        k, v = (shaped("bfloat16", 99, n, nodes, 128) for n in (heads if family == "kda" else 4, heads))
        decay = shaped("float32", *v.shape[: 4 if family == "kda" else 3])
        scratch = pk.KdaRing(k, v, decay, shaped("float32", *v.shape[:3]), windows)
    parents, verify = shaped("int64", requests, nodes) if is_tree else None, getattr(pk, f"{family}_verify")
    if commits:
        return lambda parents, *x: pk.kda_commit(*x, parents=parents), parents, state, scratch, slots, slots
    call = lambda parents, *x: verify(*x, parents=parents, **gate_of(family), **options)  # noqa: E731
    return call, parents, *arrays, state, slots, scratch


def prefill(family, requests, dtype="float32", tracks=False):
    def call(*x):
        more = dict(has_state=x[5], track_slots=x[5], track_lengths=x[5]) if tracks else {}
        return getattr(pk, f"{family}_prefill")(*x, **more, **gate_of(family))

    return call, *delta_layer(family, [8192], dtype, slots=requests), shaped("int32", requests + 1)


def blocks(dtype, rows, heads, sources=(), **options):
    table = pk.PageTable(shaped("int32", 99, 8192), 128, shaped("int32", rows))
    q, keys = shaped("bfloat16", *sources, rows, heads, 128), shaped(dtype, 9999, 1, 128)
    function = pk.block_scores if sources else pk.select_blocks
    return lambda *x: function(*x, **options), q, keys, table, shaped("int32", rows)


def latent(rows, heads, kind="bf16", **options):
    """The paged format has a window beside its selection, as in DeepSeek-V4."""
    q, slots = shaped("bfloat16", rows, heads, 512 if kind == "paged" else 576), shaped("int32", rows, 2048)
    if kind != "paged":
        cache = shaped("bfloat16", 9999, 576) if kind == "bf16" else shaped("uint8", 9999, 656)
        return lambda *x: pk.sparse_attention(*x, scale=0.1, **options), q, cache, slots
    call = lambda sink, *x: pk.sparse_attention(*x, scale=0.1, sink=sink, extra_cache=x[1], extra_slots=x[2])  # noqa: E731
    return call, shaped("float32", heads), q, shaped("uint8", 99, 64, 584), slots


def over_blocks(rows, dtype="bfloat16", heads=16):
    table, k = pk.TokenTable(shaped("int32", 99, 32768), shaped("int64", rows)), shaped(dtype, 9999, 1, 128)
    arrays = shaped("bfloat16", rows, heads, 128), k, k, table, shaped("int32", rows), shaped("int32", 1, rows, 16)
    return pk.block_attention, *arrays


CASES = {
    "latent": latent(140, 16, return_lse=True),
    "latent_8_heads": latent(140, 8, "scaled"),
    "latent_32_heads": latent(164, 32, "scaled"),
    "latent_many_heads": latent(164, 64),
    "latent_with_a_window": latent(100, 128, "paged"),
    "over_blocks_in_pairs": over_blocks(300),
    "over_blocks": over_blocks(140, "float8_e4m3fn"),
    "scores": (pk.fp4_scores, *layer(32)),
    "scores_48_heads": (pk.fp4_scores, *layer(32, 48)),
    "scores_48_heads_by_token": (pk.fp4_scores, *layer(32, 48, tokens=True)),
    "scores_64_heads": (pk.fp4_scores, *layer(32, 64)),
    "scores_64_heads_by_token": (pk.fp4_scores, *layer(16, 64, tokens=True)),
    "dense": (pk.select_dense, *layer(32, tokens=True)),
    "source": (pk.select_and_publish, *layer(1)),
    "consumer": (pk.select_from_candidates, *layer(1), shaped("int32", 1, 2048)),
    "verify": rows_of_requests(pk.fp4_scores, 48, 8, rows_per_request=6),
    "verify_64_heads": rows_of_requests(pk.fp4_scores, 48, 8, 64, listed=True),
    "prefill_source": rows_of_requests(pk.select_and_publish, 2000, 3, listed=True),
    "prefill_consumer": rows_of_requests(pk.select_from_candidates, 4096, 3),
    "fp8_decode": plain(pk.index_scores, 32),
    "fp8_verify": plain(pk.index_scores, 32, 32, each=4),
    "fp8_prefill": plain(pk.select_dense, 4096, ragged=True, k=2048, keep_last=8),
    "fp8_by_token": plain(pk.index_scores, 32, keys="tokens"),
    "bf16_prefill": plain(pk.index_scores, 4096, keys="bfloat16", each=1024),
    "fp8_store": store_fp8(8192, round_scale=False),
    "fp8_queries": (lambda *x: pk.prepare_fp8_queries(*x, weight_scale=1 / 64, hadamard=True), *layer(64)[:2]),
    "pooled": (lambda *x: pk.expand_pooled(*x, pool_size=4), shaped("int32", 32, 512), shaped("int32", 32)),
    "tails": (lambda *x: pk.keep_tails(*x, rows=256), shaped("int32", 4096, 2048), *[shaped("int32", 3)] * 2),
    "gdn_decode": gdn_decode(32),
    "gdn_decode_wide_groups": gdn_decode(2, heads=(1, 16)),
    "gdn_verify": drafts("gdn", 96, 4, ring=True, is_tree=False),
    "gdn_tree": drafts("gdn", 32, 32),
    "kda_tree": drafts("kda", 32, 32, ring=True),
    "kda_tree_chunked": drafts("kda", 32, 24, ring=True, chunked=True),
    "tree_commit": drafts("gdn", 32, 64, ring=True, commits=True),
    "store_few": store(32),
    "store_searched": store(8192, skip_slot=0),
    "store_many": store(8192, distinct=True, ties="zero"),
    "quantize": (pk.quantize_fp4, shaped("float16", 7, 32, 128)),
    "queries": (
        lambda q, weights, rope: pk.prepare_fp4_queries(q, weights, rope=rope, weight_scale=1 / 64),
        *layer(64)[:2],
        pk.Rope(shaped("float32", 9999, 64), shaped("int32", 64)),
    ),
    "best_candidates": (pk.best_candidates, shaped("float32", 4, 131072), shaped("int32", 4)),
    "top_k_one_row": top_k("float32", 1, 131072, 512),
    "top_k_short_rows": top_k("float32", 256, 16384, 2048),
    "top_k_long_rows": top_k("float32", 256, 131072, 512),
    "top_k_widest": top_k("float32", 2, 2**21, 4096),
    "top_k_odd": top_k("float16", 33, 50001, 193),
    "top_k_sorted": (sorted_like("jax", 50), shaped("bfloat16", 64, 151936)),
    "top_k_very_wide": (lambda x: pk.top_k(x, 4096, order="score"), shaped("int32", 1, 2**28)),
    "top_k_routing": (sorted_like("jax", 8), shaped("float32", 32768, 256)),
    "top_k_of_short_rows": top_k("bfloat16", 99, 1000, 6),
    "blocks": blocks("bfloat16", 1, 1),
    "blocks_of_drafts": blocks("float8_e4m3fn", 20, 4, rows_per_request=10, score="lse"),
    "blocks_prefill": prefill_blocks("bfloat16", 1),
    "blocks_prefill_fp8": prefill_blocks("float8_e4m3fn", 4),
    "blocks_prefill_lse": prefill_blocks("bfloat16", 4, score="lse"),
    "blocks_of_a_rank": blocks("bfloat16", 32, 1, [8], rank=3, world=8, replicas=2),
    "blocks_local_best": (
        lambda *x: pk.local_best_blocks(*x, rank=3, world=8, replicas=2),
        shaped("float32", 4, 1, 32, 1024),
    ),
    "blocks_merge": (pk.merge_best_blocks, shaped("int32", 8, 1, 32, 16, 2)),
    "kda_snapshots": kda("verify", "float32", 128, 8),
    "kda_one_request": kda("verify", "bfloat16", 1, 16, norm=True, lower_bound=None),
    "kda_ring": kda("verify", "bfloat16", 128, 8, ring=True, norm=True),
    "kda_chunked": kda("verify", "bfloat16", 128, 8, ring=True, norm=True, chunked=True),
    "kda_chunked_float32": kda("verify", "float32", 128, 13, ring=True, chunked=True),
    "kda_decode": kda("decode", "float32", 128, 1, norm=True),
    "kda_copy": kda("commit", "float32", 128, 8),
    "kda_replay": kda("commit", "bfloat16", 128, 8, ring=True),
    "kda_long_replay": kda("commit", "float32", 128, 32, ring=True),
}

EACH_KERNEL = [
    *("source", "verify", "consumer", "best_candidates", "top_k_widest", "tails", "store_few", "quantize", "queries"),
    *("blocks_of_drafts", "blocks_local_best", "blocks_merge", "kda_decode", "kda_ring", "kda_replay"),
    *("kda_chunked", "blocks_prefill", "top_k_sorted", "top_k_routing", "fp8_verify", "fp8_queries", "pooled"),
    *("gdn_decode_wide_groups", "gdn_tree", "latent", "over_blocks"),
]
IN_TILES = {
    "gdn_prefill": prefill("gdn", 8, "bfloat16", tracks=True),
    "kda_prefill": prefill("kda", 1),
    "page_scores": (
        tutorial.page_scores,
        shaped("bfloat16", 32, 64, 128),
        shaped("bfloat16", 5000, 64, 128),
        shaped("int32", 32, 99),
    ),
}
"""For sm90 alone."""
