"""One process of the ops that span ranks: `python -m tests.ranks shard_map|gloo|nccl FOLDER RANK WORLD FAMILY...`."""

import contextlib
import functools
import os
import re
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
from tests.support import REFERENCE, SMALL_GPU, SMALL_SLAB, assert_same, ints, random_scores, tensors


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


def _columns_problem(world):
    """Rows whose best scores tie across the ranks, and lengths that end in each rank."""
    scores = np.concatenate([random_scores(3, 4, 40 * world, np.float32), np.full((2, 40 * world), -np.inf, "f4")])
    return scores.reshape(2, 3, -1), ints([999, 45, 0], [7, 40 * world - 1, 41])


def columns_under_shard_map():
    for world, k, order, dtype, implementation in (
        (2, 8, "score", np.float32, "pallas"),
        (4, 50, "index", np.float32, "pallas"),
        (8, 8, "score", np.int32, "xla"),
    ):
        scores, lengths = _columns_problem(world)
        scores = scores if dtype is np.float32 else -abs(scores.view(dtype) >> 1) - 2

        def both(x, n, k=k, order=order, **options):
            return [pk.top_k(x, k, given, return_values=True, order=order, **options) for given in (n, None)]

        mesh, specs = jax.sharding.Mesh(jax.devices()[:world], "ranks"), (jax.P(None, None, "ranks"), jax.P())
        split = functools.partial(both, axis_name="ranks", implementation=implementation)
        split = jax.jit(jax.shard_map(split, mesh=mesh, in_specs=specs, out_specs=jax.P()))
        whole = functools.partial(both, implementation="xla")
        assert_same(split(scores, lengths), whole(scores, lengths))
        sent = re.findall(r"all_gather.*: \(tensor<([\dx]+)x[fi]32>", split.lower(scores, lengths).as_text())
        assert set(sent) == {f"1x6x{min(k, 40)}"}
        if world == 2:
            gradients = [
                jax.grad(lambda x, f=f, n=lengths: f(x, n)[0][0].clip(-9, 9).sum())(scores) for f in (split, whole)
            ]
            assert_same(*gradients)


def columns_under_gloo(rank, world):
    scores, lengths = _columns_problem(world)
    whole, n = tensors((scores, lengths), "cpu")
    mine, options = whole.chunk(world, -1)[rank].requires_grad_(), dict(return_values=True, order="score")
    values, indices = bridge.top_k(mine, 8, n, group=distributed.group.WORLD, **options)
    assert_same((values.detach(), indices), REFERENCE.top_k(scores, 8, lengths, **options))
    picked = (indices[..., None] == torch.arange(40 * rank, 40 * rank + 40)).any(-2)
    assert torch.equal(torch.autograd.grad(values.sum(), mine)[0], picked.float())
    out = torch.zeros(2, 3, 8, dtype=torch.int32)
    bridge.top_k(mine.detach(), 8, group=distributed.group.WORLD, out=out)
    assert_same(out, REFERENCE.top_k(scores, 8))


def columns_under_nccl():
    scores = random_scores(0, 4, 50000, np.float32)
    got = bridge.top_k(tensors(scores), 50, order="score", group=distributed.group.WORLD)
    assert_same(got, REFERENCE.top_k(scores, 50, order="score"))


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
