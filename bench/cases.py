"""The list of what is measured."""

import itertools
from collections.abc import Callable
from typing import Any

from bench import cliffs, growth, inputs
from bench.attention import blocks as over_blocks
from bench.attention import latent
from bench.blocks import cases as blocks
from bench.delta import prefill as delta_prefill
from bench.delta import steps as delta
from bench.fp4 import writer
from bench.fp8 import cases as fp8
from bench.fp8 import writer as fp8_writer
from bench.indexer import cases as indexer
from bench.indexer import prefill, strongest
from bench.kda import cases as kda
from bench.task import Case
from bench.topk import cases as topk
from bench.topk import sorted_cases

GROUPS: dict[str, Callable[..., Case]] = {
    "step": indexer.step,
    "dense layer": strongest.decode,
    "dense layer, by data": strongest.by_data,
    "dense layer, apart": strongest.apart,
    "dense prefill": prefill.dense,
    "fp8 decode": fp8.decode,
    "fp8 decode, ragged": fp8.ragged_decode,
    "fp8 prefill": fp8.prefill,
    "fp8 prefill, ragged": fp8.ragged_prefill,
    "fp8 store": fp8_writer.store,
    "fp8 queries": fp8_writer.queries,
    "fp4": indexer.fp4,
    "ragged": indexer.ragged,
    "prefill": prefill.one_request,
    "prefill within 256 MiB": prefill.budgeted,
    "store": writer.store,
    "queries": writer.queries,
    "top-k": topk.top_k,
    "top-k, other rows": topk.top_k,
    "sorted top-k": sorted_cases.top_k,
    "blocks": blocks.select,
    "blocks, other shapes": blocks.select,
    "blocks, drafts": blocks.select,
    "blocks, one rank": blocks.one_rank,
    "kda snapshots": kda.snapshots,
    "kda snapshots, other shapes": kda.snapshots,
    "kda ring": kda.ring,
    "kda commit": kda.commit,
    "kda decode": kda.decode,
    "gdn step": delta.step,
    "gdn ring": delta.ring,
    "delta tree": delta.tree,
    "delta prefill": delta_prefill.prefill,
    "latent decode": latent.decode,
    "latent prefill": latent.prefill,
    "block attention": over_blocks.decode,
    "block prefill": over_blocks.prefill,
    "cliffs": cliffs.cliff,
    "growth": growth.kernels,
    "growth in XLA": growth.dequantize,
}
TIMED_IN_JAX = "step", "fp4", "prefill within 256 MiB", "sorted top-k", "growth in XLA"

type Key = tuple[str, dict[str, Any]]
"""A group, and the arguments of its function."""


def name(key: Key) -> str:
    return " ".join([key[0], *(f"{axis}={value}" for axis, value in key[1].items())])


def all_cases() -> list[Key]:
    def grid(group: str, **axes: Any) -> list[Key]:
        return [(group, dict(zip(axes, values, strict=True))) for values in itertools.product(*axes.values())]

    cases = grid("step", requests=(1, 32), context=(4096, 131072), capacity=(inputs.CAPACITY, 2**20 + 128))
    cases += grid("step", requests=[7], context=[50001], capacity=[inputs.CAPACITY])
    contexts = 4096, 32768, 131072
    cases += grid("dense layer", heads=(32, 64), drafts=(1, 2), requests=(1, 32, 128), context=contexts)
    for heads, drafts, requests in ((32, 1, 32), (64, 2, 32), (32, 6, 8)):
        shape = dict(heads=[heads], drafts=[drafts], requests=[requests], context=[131072])
        cases += grid("dense layer, by data", **shape, data=strongest.DATA)
    for heads, drafts in ((32, 1), (64, 2)):
        cases += grid("dense layer, apart", heads=[heads], drafts=[drafts], requests=(1, 32), context=contexts[::2])
    cases += grid("dense prefill", heads=(32, 64), context=(4096, 8192, 32768, 131072))
    cases += grid("fp8 decode", heads=(32, 64), drafts=(1, 2), requests=(1, 32, 128), context=contexts)
    cases += grid("fp8 decode, ragged", heads=(32, 64), drafts=(1, 4), requests=(5, 70), longest=(20000, 200000))
    cases += grid("fp8 prefill", heads=(32, 64), context=(4096, 8192, 32768, 131072))
    cases += grid("fp8 prefill, ragged", heads=(32, 64), requests=(3, 40), longest=(10000, 100000))
    cases += grid("fp8 store", model=fp8_writer.KEY_OPTIONS, tokens=(1, 32, 700, 65536))
    cases += grid("fp8 queries", model=fp8_writer.QUERY_OPTIONS, rows=(1, 32, 4096))
    for heads, (rows, requests) in itertools.product((32, 64), ((1, 1), (4, 4), (4, 1), (32, 32))):
        cases += grid("fp4", heads=[heads], rows=[rows], requests=[requests], context=(4096, 16384, 131072, 200000))
    for rows, requests, context in ((8, 8, 131072), (48, 8, 131072), (15, 3, 50000)):
        cases += grid("fp4", heads=[32], rows=[rows], requests=[requests], context=[context])
    cases += grid("ragged", batch=("even", "skewed"))
    for rows, context in ((4096, 65536), (4096, 4096), (1001, 30011)):
        cases += grid("prefill", rows=[rows], context=[context])
    cases += grid("prefill within 256 MiB", rows=(4096, 408), requests=[4], context=[262144])
    cases += grid("store", ratio=(1, 2), tokens=(1, 32, 700, 8192, 65536)) + grid("queries", rows=(1, 32, 4096))
    cases += grid("top-k", k=(512, 2048), rows=(1, 32, 256), length=(16384, 131072), scores=("normal", "low"))
    other = "top-k, other rows"
    cases += grid(other, k=(512, 2048), rows=(1, 32, 256), length=(16384, 131072), scores=("rising", "equal"))
    for k, rows, length in (
        (200, 5, 50016),
        (1024, 100, 70016),
        (64, 3000, 3008),
        (512, 3, 1000000),
        (2048, 12, 40000),
        (64, 1, 151936),
        (64, 32, 151936),
        (64, 256, 151936),
    ):
        cases += grid(other, k=[k], rows=[rows], length=[length], scores=["normal"])
    for use, shapes in sorted_cases.SHAPES.items():
        cases += [("sorted top-k", dict(use=use, rows=rows, width=width, k=k)) for rows, width, k in shapes]
    keys = tuple(blocks.DTYPES)
    cases += grid("blocks", keys=keys, heads=(1, 4), context=[131072], batch=(1, 8, 32))
    for heads, context, batch in ((2, 50001, 3), (1, 1000000, 1), (1, 9000, 100), (4, 1500, 200)):
        cases += grid("blocks, other shapes", keys=keys, heads=[heads], context=[context], batch=[batch])
    cases += grid("blocks, drafts", keys=keys, heads=(1, 4), context=[131072], batch=[8], drafts=[4])
    cases += grid("blocks, one rank", keys=keys, context=[131072], world=(4, 8), batch=(8, 32))
    states, batches = ("float32", "bfloat16"), (1, 8, 32, 128)
    cases += grid("kda snapshots", state=states, tokens=(4, 8), batch=batches)
    for heads, tokens, batch in ((3, 6, 21), (16, 6, 50), (24, 13, 3)):
        cases += grid("kda snapshots, other shapes", state=states, heads=[heads], tokens=[tokens], batch=[batch])
    cases += grid("kda ring", state=states, tokens=[8], batch=batches)
    cases += grid("kda commit", scratch=("snapshots", "ring"), state=states, batch=(8, 128))
    cases += grid("kda decode", state=states, batch=batches)
    cases += grid("gdn step", state=states, heads=(8, 32), tokens=(1, 4), batch=(1, 32, 128))
    cases += grid("gdn step", state=["float32"], heads=[12], tokens=(1, 6), batch=(5, 50))
    cases += grid("gdn ring", state=states, heads=(8, 32), tokens=[4], batch=(1, 32, 128))
    for family, heads in ("gdn", 16), ("kda", 12):
        layer: dict[str, Any] = dict(family=[family], heads=[heads], scratch=("snapshots", "ring"))
        cases += grid("delta tree", **layer, nodes=(8, 19, 32), batch=(1, 8, 32))
    cases += grid("delta prefill", family=("gdn", "kda"), heads=(8, 16, 32, 64), requests=(1, 8))
    cases += grid("latent decode", cache=("bf16", "fp8"), heads=(8, 16, 32, 64, 128), batch=(1, 9, 32, 128))
    cases += grid("latent prefill", heads=(16, 32, 64, 128))
    cases += grid("block attention", keys=("bf16", "fp8"), kv_heads=(1, 4), batch=(1, 9, 32, 128))
    cases += grid("block prefill", keys=("bf16", "fp8"), kv_heads=(1, 4))
    cases += grid("cliffs", call=cliffs.CLIFFS)
    sizes = list(growth.SIZES)
    cases += grid("growth", op=growth.WITH_CONTEXT, size=sizes) + grid("growth", op=growth.WITHOUT, size=sizes[:2])
    return cases + grid("growth in XLA", op=["dequantize_fp4"], size=sizes[:2])
