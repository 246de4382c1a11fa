"""One small call of every op, as its name and its arguments in NumPy."""

import numpy as np

import pallas_kernels as pk
from tests.attention import support as attention
from tests.blocks import support as blocks_support
from tests.delta.support import Layer
from tests.fp8 import support as fp8_support
from tests.indexer.support import as_slot_list, ragged
from tests.kda import support as kda_support
from tests.support import BF16, E4M3, REFERENCE, candidate_lists, ints, problem


def every_op():
    rng = np.random.default_rng(0)
    scores = rng.integers(-999, 999, (2, 9000)).astype(np.float32)
    x, (chunk, row_starts) = problem([300, 65], 320), ragged([7, 3], [200, 9], 256)
    blocks, keys = blocks_support.problem([700, 129], 768, dtypes=(BF16, E4M3)), x.q[0]
    rope = pk.Rope((rng.integers(-4, 5, (9, 64)) / 4).astype(np.float32), ints(*range(32)) % 9, 2)
    kda, ring = (kda_support.problem([2, -1, 0], 3, ring=ring, norm=True) for ring in (False, True))
    block_scores = REFERENCE.block_scores(*blocks, rank=1, world=2)
    fp8, leading = fp8_support.problem([300, 65], 320, table_page="span"), pk.LeadingRope(rope.table, rope.positions)
    gdn, one = Layer("gdn", channels_first=True), Layer("kda", heads=(1, 1))
    return {
        "top_k": dict(scores=scores, k=40, lengths=ints(9000, 7), return_values=True, table=x.table),
        "quantize_fp4": dict(x=x.q, ties="zero"),
        "dequantize_fp4": dict(payload=x.cache[:3, :64].copy(), scales=x.cache[:3, -4:].copy()),
        "store_fp4_keys": dict(cache=x.cache[None], keys=keys, slots=7 * ints(*range(32)), rope=rope, layer=0),
        "prepare_fp4_queries": dict(q=x.q, weights=x.weights, rope=pk.Rope(rope.table, ints(3, 8)), weight_scale=0.25),
        "fp4_scores": vars(chunk) | dict(row_starts=row_starts),
        "store_fp8_keys": dict(cache=fp8.cache, keys=keys, slots=7 * ints(*range(32)), rope=leading, hadamard=True),
        "prepare_fp8_queries": dict(q=x.q, weights=x.weights, rope=pk.Rope(rope.table, ints(3, 8)), weight_scale=0.25),
        "index_scores": vars(fp8),
        "expand_pooled": dict(picks=ints([0, 2, 9], [1, -1, -1]), lengths=ints(43, 9), pool_size=4, table=x.table),
        "best_candidates": dict(scores=scores, lengths=ints(9000, 7), num_candidates=30),
        "select_dense": vars(as_slot_list(chunk)) | dict(k=20, rows_per_request=1, memory_budget=4000),
        "select_and_publish": vars(x) | dict(cache=x.cache[None], layer=ints(0).reshape(()), k=20, num_candidates=6),
        "select_from_candidates": vars(x) | dict(candidates=candidate_lists(0, 2, 12, 320), k=20),
        "keep_tails": dict(candidates=x.table.pages, row_starts=ints(0, 1, 3), tail_starts=ints(0, 1, 2), rows=2),
        "select_blocks": vars(blocks) | dict(k=3, scale=0.5),
        "block_scores": vars(blocks) | dict(rank=1, world=2),
        "local_best_blocks": dict(scores=block_scores, k=2, rank=1, world=2),
        "merge_best_blocks": dict(candidates=rng.integers(0, 99, (2, 4, 2, 3, 2), np.int32)),
        "sparse_attention": attention.latent_call(0, "scaled", 2, 4, 50)[0],
        "block_attention": attention.block_call(0, BF16, 2, 4, 2, 2, block_size=32)[0],
        "kda_verify": kda.arguments(),
        "kda_commit": dict(state=ring.state, scratch=ring.scratch, slots=ring.slots, accepted=ints(3, 1, 2)),
        "kda_decode": kda.decode_arguments(),
        "kda_prefill": one.arguments([2], 9) | dict(row_starts=ints(0, 8)),
        "gdn_verify": gdn.arguments([2, 0], 2, 3)
        | dict(scratch=gdn.scratch(3, True), parents=ints([-1, 0, 0], [0, 0, 1])),
        "gdn_decode": gdn.arguments([2, -1, 0], 3),
        "gdn_prefill": gdn.arguments([2], 9) | dict(row_starts=ints(0, 8)),
    }


CALLS = every_op()
