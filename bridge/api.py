"""The public torch functions, each made from the JAX function of its name."""

import pallas_kernels as pk
from pallas_kernels.blocks import op as blocks
from pallas_kernels.blocks import split
from pallas_kernels.bridge.functions import define
from pallas_kernels.fp4 import op as fp4
from pallas_kernels.fp4 import writer_op as writer
from pallas_kernels.indexer import op as indexer
from pallas_kernels.indexer import sharding, tails
from pallas_kernels.kda import op as kda
from pallas_kernels.topk import op as topk

top_k = define(pk.top_k, topk.TOP_K, results=3)

quantize_fp4 = define(pk.quantize_fp4, writer.QUANTIZE_FP4, results=2, out=False)
dequantize_fp4 = define(pk.dequantize_fp4, writer.DEQUANTIZE_FP4, out=False)
store_fp4_keys = define(pk.store_fp4_keys, writer.STORE_FP4_KEYS, results=0, out=False)
prepare_fp4_queries = define(pk.prepare_fp4_queries, writer.PREPARE_FP4_QUERIES, results=2)
fp4_scores = define(pk.fp4_scores, fp4.FP4_SCORES)

best_candidates = define(pk.best_candidates, indexer.BEST_CANDIDATES)
select_dense = define(pk.select_dense, indexer.SELECT_DENSE, results=2, steps=sharding.select)
select_and_publish = define(pk.select_and_publish, indexer.SELECT_AND_PUBLISH, results=3, steps=sharding.select)
select_from_candidates = define(
    pk.select_from_candidates, indexer.SELECT_FROM_CANDIDATES, results=2, steps=sharding.select
)
keep_tails = define(pk.keep_tails, tails.KEEP_TAILS)

select_blocks = define(pk.select_blocks, blocks.SELECT_BLOCKS, steps=split.select_blocks, later=("row_starts",))
block_scores = define(pk.block_scores, blocks.BLOCK_SCORES, later=("row_starts",))
local_best_blocks = define(pk.local_best_blocks, blocks.LOCAL_BEST_BLOCKS)
merge_best_blocks = define(pk.merge_best_blocks, blocks.MERGE_BEST_BLOCKS)

kda_verify = define(pk.kda_verify, kda.KDA_VERIFY)
kda_commit = define(pk.kda_commit, kda.KDA_COMMIT, results=0, out=False)
kda_decode = define(pk.kda_decode, kda.KDA_DECODE)
