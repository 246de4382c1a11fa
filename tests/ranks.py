"""One process of the ops that span ranks: `python -m tests.ranks shard_map|gloo|nccl FOLDER RANK WORLD FAMILY...`."""

import contextlib
import functools
import os
import sys

import jax
import numpy as np
import torch
from torch import distributed

import pallas_kernels as pk
from pallas_kernels import bridge, dispatch
from pallas_kernels.indexer import scratch
from tests.blocks.support import awkward_problem, by_sorting, dealt
from tests.indexer.support import layers, ragged
from tests.support import REFERENCE, SMALL_GPU, SMALL_SLAB, assert_same, tensors


def blocks_under_shard_map():
    x = awkward_problem()
    for world, replicas, split, implementation in (
        (2, 1, True, "pallas"),
        (4, 1, True, "xla"),
        (4, 1, False, "pallas"),
        (8, 2, True, "pallas"),
    ):
        options = dict(replicas=replicas, split=split, rows_per_request=4, implementation=implementation)
        select = jax.shard_map(
            functools.partial(pk.select_blocks, axis_name="ranks", **options),
            mesh=jax.sharding.Mesh(jax.devices()[:world], "ranks"),
            in_specs=(jax.P(None, "ranks"), jax.P(), jax.P(), jax.P()),
            out_specs=jax.P("ranks"),
        )
        q = np.concatenate(dealt(x.q.swapaxes(0, 1), world, replicas)).swapaxes(0, 1)
        assert_same(jax.jit(select)(*x.replace(q=q)), np.concatenate(dealt(by_sorting(x), world, replicas)))


def blocks_under_gloo(rank, world):
    def gather(x):
        distributed.all_gather(parts := [torch.empty_like(x) for _ in range(world)], x)
        return torch.cat(parts)

    x, group = awkward_problem(), distributed.group.WORLD
    for replicas, options in (
        (1, dict(group=group)),
        (2, dict(group=group, implementation="xla")),
        (2, dict(group=gather, rank=rank, world=world)),
    ):
        q = dealt(x.q.swapaxes(0, 1), world, replicas)[rank].swapaxes(0, 1)
        mine = tensors(list(x.replace(q=q)), "cpu")
        got = bridge.select_blocks(*mine, replicas=replicas, split=True, rows_per_request=4, **options)
        assert_same(got, dealt(by_sorting(x), world, replicas)[rank])


def blocks_under_nccl():
    x = awkward_problem()
    q, *rest = tensors(list(x))
    q = q.repeat(1, 2, 1)[:, :4]
    select = lambda: bridge.select_blocks(q, *rest, group=distributed.group.WORLD, split=True)  # noqa: E731
    select()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = select()
    for lengths in (x.lengths, x.lengths[::-1].copy(), x.lengths // 3):
        rest[-1].copy_(tensors(lengths))
        graph.replay()
        assert_same(out, by_sorting(x.replace(lengths=lengths)))
    graph.reset()


def rows_under_shard_map():
    x, row_starts = ragged([5, 0, 8], [300, 10, 700])
    want = layers(REFERENCE, x)
    for world, implementation in ((8, "pallas"), (2, "pallas"), (4, "xla")):
        options = dict(axis_name="ranks", implementation=implementation, memory_budget=10_000)

        def step(x, row_starts, options=options):
            return jax.tree.map(lambda y: y[None], layers(pk, x, row_starts=row_starts, **options))

        mesh = jax.sharding.Mesh(jax.devices()[:world], "ranks")
        got = jax.jit(jax.shard_map(step, mesh=mesh, in_specs=jax.P(), out_specs=jax.P("ranks")))(list(x), row_starts)
        assert_same(got, jax.tree.map(lambda y, world=world: np.stack([y] * world), want))


def rows_under_gloo(rank, world):
    x, row_starts = ragged([2, 0, 3], [300, 10, 700])  # The last rank has no rows.
    want, mine = layers(REFERENCE, x), tensors(list(x), "cpu")
    options = dict(group=distributed.group.WORLD, row_starts=torch.tensor(row_starts))
    assert_same(layers(bridge, mine, **options), want)
    out = torch.zeros(6, 40, dtype=torch.int32)
    bridge.select_dense(*mine, k=32, out=pk.Selection(None, out), **options)
    assert_same(out, np.pad(want[0].slots, ((0, 1), (0, 8)), constant_values=-1))


def run(way, folder, rank, world, *families):
    rank, world, scratch.MOST_ROWS = int(rank), int(world), SMALL_SLAB
    if way != "shard_map":
        distributed.init_process_group(way, init_method=f"file://{folder}/store", rank=rank, world_size=world)
    with contextlib.nullcontext() if way == "nccl" else dispatch.targeting(SMALL_GPU, interpreted=True):
        for family in families:
            globals()[f"{family}_under_{way}"](*[rank, world] * (way == "gloo"))
            print(f"{family} agree")
    if way != "shard_map":
        distributed.destroy_process_group()


if __name__ == "__main__":
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    run(*sys.argv[1:])
