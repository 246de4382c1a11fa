"""The block indexer across ranks."""

import jax
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import pallas_kernels as pk
from pallas_kernels import bridge
from tests.blocks.support import awkward_problem, by_sorting, dealt, every_rank_in_turn, problem
from tests.support import BF16, E4M3, REFERENCE, Ops, assert_same, ints, tensors

pytestmark = pytest.mark.usefixtures("kernels")


@pytest.mark.parametrize(("world", "replicas"), [(2, 1), (4, 1), (8, 2), (4, 4)])
def test_every_rank_gets_the_unsplit_result(ops, world, replicas):
    x = awkward_problem()
    assert_same(every_rank_in_turn(ops, x, world, replicas, rows_per_request=4), dealt(by_sorting(x), world, replicas))


@pytest.mark.parametrize(("world", "replicas", "score"), [(3, 1, "lse"), (8, 4, "max")])
@given(st.lists(st.integers(-1, 800), min_size=3, max_size=3), st.integers(0, 99), st.sampled_from([0, 0.3]))
def test_split_equals_unsplit(world, replicas, score, lengths, seed, damage):
    x = problem(lengths, 768, seed=seed, heads=6, dtypes=(BF16, E4M3), page=32, slots=128, damage=damage)
    options = dict(k=5, block_size=32, init_blocks=1, score=score)
    for ops in (Ops("torch"), REFERENCE):
        want = dealt(ops.select_blocks(*x, **options), world, replicas)
        assert_same(every_rank_in_turn(ops, x, world, replicas, **options), want)


@given(st.integers(0, 999), st.integers(0, 3))
def test_the_local_choice_and_the_merge_match_their_references(seed, rank):
    rng = np.random.default_rng(seed)
    scores = rng.choice(np.array([-np.inf, np.nan, -0.0, 0, 1, 2, 1e29, 1e30, np.inf], np.float32), (2, 3, 37))
    for k in (9, 14, 30):
        options = dict(k=k, rank=np.array(rank), world=4)
        assert_same(Ops("torch").local_best_blocks(scores, **options), REFERENCE.local_best_blocks(scores, **options))
    shape = 5, 2, 3, 30
    candidates = np.stack([rng.choice(scores.ravel(), shape).view(np.int32), rng.integers(-300, 60, shape, "i4")], -1)
    assert_same(Ops("torch").merge_best_blocks(candidates), REFERENCE.merge_best_blocks(candidates))


@pytest.mark.parametrize(("world", "replicas"), [(1, 1), (4, 1), (8, 2)])
def test_ties_across_ranks(torch_ops, world, replicas):
    x = problem([256 * 128], 256 * 128, slots=384)
    assert_same(every_rank_in_turn(torch_ops, x, world, replicas), dealt(by_sorting(x), world, replicas))


def test_verify_rows_over_shards(torch_ops):
    keys = np.zeros((640, 128), BF16)
    keys[510], keys[512] = 1, 2
    x = problem([511, 512, 513, 514], 640).replace(q=np.ones((4, 4, 128), BF16), keys=keys)
    x = x.replace(table=pk.PageTable(ints(range(5)), 128, ints(0, 0, 0, 0)))
    got = every_rank_in_turn(torch_ops, x, 4, k=1, local_blocks=0, rows_per_request=4)
    assert_same(got, [ints([[3], [3], [4], [4]])] * 4)


@pytest.mark.gpu
def test_the_split_form_under_shard_map_on_the_gpu():
    x, spec = awkward_problem(), jax.P("ranks")
    select = lambda *x: pk.select_blocks(*x, axis_name="ranks", split=True)  # noqa: E731
    mesh = jax.sharding.Mesh(jax.devices()[:1], "ranks")
    assert_same(jax.jit(jax.shard_map(select, mesh=mesh, in_specs=jax.P(), out_specs=spec))(*x), by_sorting(x))


def collectives(rows, capacity, key_dtype=BF16, **options):
    """The shapes that one of eight ranks sends."""
    shapes = [(rows, 1, 128), BF16], [(99, 128), key_dtype], [(rows, capacity // 128), "int32"], [(rows,), "int32"]

    def select(q, keys, pages, lengths):
        return pk.select_blocks(q, keys, pk.PageTable(pages, 128), lengths, axis_name="ranks", replicas=2, **options)

    jaxpr = jax.make_jaxpr(select, axis_env=[("ranks", 8)])(*(jax.ShapeDtypeStruct(*x) for x in shapes))
    return [eqn.invars[0].aval.shape for eqn in jaxpr.eqns if eqn.primitive.name.startswith("all_")]


def test_the_automatic_choice_and_its_override():
    assert collectives(32, 131072) == [(32, 1, 128), (8, 1, 32, 16, 2)]
    assert collectives(8, 131072) and not collectives(8, 131072, E4M3) and collectives(16, 131072, E4M3)
    assert not collectives(1, 2**20) and collectives(1, 2**20, expected_length=2**20)
    assert not collectives(32, 4096) and not collectives(16, 131072, rows_per_request=4)
    assert collectives(1, 4096, split=True) and not collectives(32, 131072, split=False)
    assert not collectives(0, 4096, split=True) and not collectives(32, 131072, k=200)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(score="sum"), "score must be"),
        (dict(replicas=3), "replicas must divide the 4 ranks"),
        (dict(k=300), "k must make from 1 to 1024 candidates over 4 ranks"),
        (dict(split=1), "split must be True or False"),
        (dict(rank=4), "rank must be from 0 to 3"),
        (dict(world=None), "world must be a Python int"),
        (dict(group=None), "rank and world must be None unless group is a callable"),
        (dict(group="tp", rank=None, world=None), "group must be a ProcessGroup"),
        (dict(out=torch.zeros(1)), "out must"),
        (dict(keys=lambda x: x["keys"].T.contiguous().T), "keys must have a contiguous last axis"),
    ],
)
def test_errors_come_before_any_collective(changes, message):
    x = tensors(vars(problem([5, 9], 256)))
    changes = {name: value(x) if callable(value) else value for name, value in changes.items()}
    options = dict(group=lambda _: pytest.fail("a collective began"), rank=0, world=4, split=True)
    with pytest.raises((ValueError, TypeError), match=message):
        bridge.select_blocks(**x | options | changes)


def test_an_unknown_axis_is_named():
    with pytest.raises(ValueError, match="axis_name must name an axis of a surrounding shard_map"):
        pk.select_blocks(*problem([5], 256), axis_name="ranks")


def test_candidates_are_merged_where_they_lie_whatever_their_strides(kernels):
    candidates = np.random.default_rng(0).integers(0, 99, (2, 4, 2, 3, 2), np.int32)
    apart = tensors(np.moveaxis(candidates, -1, 0).copy()).movedim(0, -1)
    assert_same(bridge.merge_best_blocks(apart, implementation="pallas"), REFERENCE.merge_best_blocks(candidates))
