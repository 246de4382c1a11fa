"""Every stated limit: the checks accept it, and both front ends refuse one more before anything is built or held."""

import math
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
import torch

import pallas_kernels as pk
from pallas_kernels import bridge, checks
from pallas_kernels.bridge.arguments import torch_dtype
from pallas_kernels.gpu.launcher import Launcher
from tests.real_sizes import shaped
from tests.support import DEVICE, map_arrays


def i32(*shape):
    return shaped("int32", *shape)


def bf16(*shape):
    return shaped("bfloat16", *shape)


def f32(*shape):
    return shaped("float32", *shape)


def cache(pages=9):
    return shaped("uint8", pages, 68 * 8)


def fp4(heads=8, **changes):
    table = pk.PageTable(i32(1, 4), 64)
    return dict(q=bf16(1, heads, 128), weights=bf16(1, heads), cache=cache(), table=table, lengths=i32(1)) | changes


def fp8(heads=8, **changes):
    return fp4(heads, cache=pk.Fp8Cache(shaped("uint8", 9, 132 * 8))) | changes


def blocks(heads=1, **changes):
    return dict(q=bf16(1, heads, 128), keys=bf16(9, 128), table=pk.TokenTable(i32(1, 9)), lengths=i32(1)) | changes


def delta(tokens, *per_head, columns=3):
    """KDA's gate has 128 values `per_head`."""
    weights = pk.KdaWeights(f32(384, 4), f32(1), f32(math.prod(per_head)))
    inputs = dict(qkv=bf16(1, tokens, 384), gate=bf16(1, tokens, 1, *per_head), beta=bf16(1, tokens, 1), slots=i32(1))
    return dict(weights=weights, state=pk.KdaState(f32(1, 1, 128, 128), bf16(1, columns, 384)), **inputs)


SNAPSHOTS = pk.KdaSnapshots(f32(1, 99, 1, 128, 128), bf16(1, 99, 3, 384))


def tree(nodes):
    return dict(state=delta(1)["state"], scratch=SNAPSHOTS, slots=i32(1), accepted=i32(1), parents=i32(1, nodes))


def latent(**changes):
    return dict(q=bf16(1, 4, 576), cache=bf16(9, 576), slots=i32(1, 9), scale=1.0) | changes


def over_blocks(count, block_size):
    pools = dict(k=bf16(9, 1, 128), v=bf16(9, 1, 128), table=pk.TokenTable(i32(1, 9)), lengths=i32(1))
    return dict(q=bf16(1, 4, 128), blocks=i32(1, 1, count), block_size=block_size, **pools)


def queries(rows=1, ratio=1):
    return dict(q=bf16(rows, 1, 128), weights=bf16(rows, 1), rope=pk.Rope(f32(1, 64), i32(rows), ratio), weight_scale=1)


LAYERS = {"select_dense": {}, "select_and_publish": {}, "select_from_candidates": {"candidates": i32(1, 4)}}
SCORERS = LAYERS | {"fp4_scores": {}}
LIMITS = [
    ("top_k", "k", 4096, lambda n: dict(scores=f32(1, 9), k=n)),
    ("top_k", "scores", 2**31 - 2**16, lambda n: dict(scores=bf16(1, n), k=1)),
    ("best_candidates", "scores", 2**21, lambda n: dict(scores=f32(1, n), lengths=i32(1))),
    ("best_candidates", "num_candidates", 4096, lambda n: dict(scores=f32(1, 9), lengths=i32(1), num_candidates=n)),
    ("quantize_fp4", "x", 2**30, lambda n: dict(x=bf16(n, 128))),
    ("store_fp4_keys", "keys", 2**30, lambda n: dict(cache=cache(), keys=bf16(n, 128), slots=i32(n))),
    ("store_fp4_keys", "cache", 2**27, lambda n: dict(cache=cache(n), keys=bf16(1, 128), slots=i32(1))),
    ("prepare_fp4_queries", "q", 2**30, queries),
    ("prepare_fp4_queries", "rope.ratio", 128, lambda n: queries(ratio=n)),
    *((name, "q", 64, lambda n, x=x: fp4(n, **x)) for name, x in SCORERS.items()),
    *((name, "cache", 2**27, lambda n, x=x: fp4(cache=cache(n), **x)) for name, x in SCORERS.items()),
    *((name, "table", 2**21, lambda n, x=x: fp4(table=pk.TokenTable(i32(1, n)), **x)) for name, x in SCORERS.items()),
    *((name, "k", 4096, lambda n, x=x: fp4(k=n, **x)) for name, x in LAYERS.items()),
    ("fp4_scores", "table", 2**15, lambda n: fp4(table=pk.PageTable(i32(1, n), 64))),
    ("fp4_scores", "table", 2**21, lambda n: fp4(table=pk.SlotList(i32(n), i32(1)))),
    ("fp4_scores", "table.ratio", 128, lambda n: fp4(table=pk.TokenTable(i32(1, 9), ratio=n))),
    ("fp4_scores", "candidates", 2**18, lambda n: fp4(candidates=i32(1, n))),
    ("select_from_candidates", "candidates", 2**18, lambda n: fp4(candidates=i32(1, n))),
    ("select_and_publish", "num_candidates", 4096, lambda n: fp4(num_candidates=n)),
    ("keep_tails", "rows", 5, lambda n: dict(candidates=i32(5, 9), row_starts=i32(2), tail_starts=i32(2), rows=n)),
    ("store_fp8_keys", "keys", 2**30, lambda n: dict(cache=fp8()["cache"], keys=bf16(n, 128), slots=i32(n))),
    ("prepare_fp8_queries", "q", 2**30, queries),
    ("index_scores", "q", 64, fp8),
    ("index_scores", "table", 2**21, lambda n: fp8(table=pk.Span(i32(1), n))),
    ("index_scores", "cache", 2**30, lambda n: fp8(cache=pk.Keys(bf16(n, 128)))),
    ("select_dense", "keep_last", 500, lambda n: fp8(keep_first=12, keep_last=n)),
    ("select_blocks", "q", 64, blocks),
    ("select_blocks", "k", 4096, lambda n: blocks(k=n)),
    ("select_blocks", "keys", 2**31 - 1, lambda n: blocks(keys=bf16(n, 128))),
    ("select_blocks", "block_size", 1024, lambda n: blocks(block_size=n)),
    ("select_blocks", "table", 16384, lambda n: blocks(table=pk.TokenTable(i32(1, n)), block_size=1)),
    ("select_blocks", "table", 2**21, lambda n: blocks(table=pk.TokenTable(i32(1, n)), block_size=1024)),
    ("block_scores", "world", 64, lambda n: blocks(world=n)),
    ("block_scores", "q", 8, lambda n: blocks(q=bf16(8, 1, n, 128), world=8)),
    ("local_best_blocks", "k", 128, lambda n: dict(scores=f32(1, 1, 9), k=n, world=8)),
    ("local_best_blocks", "scores", 2048, lambda n: dict(scores=f32(1, 1, n), world=8)),
    ("merge_best_blocks", "candidates", 128, lambda n: dict(candidates=i32(8, 1, 1, n, 2))),
    ("kda_verify", "qkv", 64, lambda n: delta(n, 128) | dict(scratch=SNAPSHOTS, lower_bound=-5.0)),
    ("kda_commit", "parents", 64, tree),
    ("gdn_verify", "qkv", 64, lambda n: delta(n) | dict(scratch=SNAPSHOTS)),
    ("gdn_decode", "qkv", 16, lambda n: delta(n, columns=n + 2) | dict(token_slots=i32(1, n), accepted=i32(1))),
    ("expand_pooled", "pool_size", 128, lambda n: dict(picks=i32(1, 9), lengths=i32(1), pool_size=n)),
    ("sparse_attention", "slots", 2**21, lambda n: latent(slots=i32(1, n))),
    ("sparse_attention", "extra_slots", 2**21, lambda n: latent(extra_cache=bf16(9, 576), extra_slots=i32(1, n))),
    ("block_attention", "blocks", 2**14, lambda n: over_blocks(n, 128)),
    ("block_attention", "block_size", 2**21, lambda n: over_blocks(1, n)),
]


class Accepted(Exception):
    pass


def from_jax(name, arguments):
    leaves, tree = jax.tree.flatten(arguments)
    shapes = {i: x for i, x in enumerate(leaves) if isinstance(x, jax.ShapeDtypeStruct)}
    function = getattr(pk, name)
    jax.jit(lambda xs: function(**tree.unflatten([xs.get(i, x) for i, x in enumerate(leaves)]))).lower(shapes)


def from_torch(name, arguments):
    def hollow(x):
        real = x.shape if x.size < 2**24 else x.shape[1:]
        return torch.empty(real, dtype=torch_dtype(jnp.dtype(x.dtype)), device=DEVICE).expand(x.shape)

    with mock.patch.object(checks, "distinct"):  # A pool of this size can only be pretended.
        getattr(bridge, name)(**map_arrays(hollow, arguments, jax.ShapeDtypeStruct))


@pytest.mark.parametrize("call", [from_jax, from_torch])
@pytest.mark.parametrize(("name", "argument", "limit", "make"), LIMITS, ids=[f"{x[0]}-{x[1]}" for x in LIMITS])
def test_the_limit_is_accepted_and_one_more_refused(kernels, monkeypatch, call, name, argument, limit, make):
    def launch(*_, **__):
        raise Accepted

    monkeypatch.setattr(Launcher, "per_thread", launch)
    with pytest.raises(Accepted):
        call(name, make(limit))
    with pytest.raises(ValueError, match=f"^{argument}[., ]"):
        call(name, make(limit + 1))
