import jax
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import pallas_kernels as pk
from pallas_kernels import bridge
from tests.support import BF16, DEVICE, INT_MAX, REFERENCE, assert_same, candidate_lists, golden, ints, problem, tensors

LAYOUTS = [
    dict(heads=32, page=64, table_page=64),
    dict(heads=64, page=128, table_page=256, ratio=2),
    dict(heads=32, page=64, table_page=None, ratio=2),
    dict(heads=8, page=8, table_page=12),
    dict(heads=40, page=128, table_page=8),
]


def compact(scores, blocks):
    wide = np.pad(scores, ((0, 0), (0, 8 + -scores.shape[1] % 8)), constant_values=-np.inf).reshape(len(scores), -1, 8)
    blocks = np.where((blocks >= 0) & (blocks < wide.shape[1]), blocks, -1)
    return np.take_along_axis(wide, blocks[..., None], 1).reshape(len(scores), -1)


@pytest.mark.parametrize("layout", LAYOUTS, ids=lambda layout: "-".join(map(str, layout.values())))
@given(
    lengths=st.lists(st.sampled_from([-3, 0, 1, 63, 64, 65, INT_MAX]) | st.integers(0, 1200), min_size=5, max_size=5),
    seed=st.integers(0, 10**6),
    damage=st.sampled_from([0, 0.1]),
)
def test_matches_the_reference(ops, layout, lengths, seed, damage):
    x = problem(lengths, 1101, seed=seed, damage=damage, **layout)
    assert_same(ops.fp4_scores(*x), REFERENCE.fp4_scores(*x))
    blocks = candidate_lists(seed, 5, 37, 1101)
    assert_same(ops.fp4_scores(*x, candidates=blocks), REFERENCE.fp4_scores(*x, candidates=blocks))


@pytest.mark.parametrize("layout", LAYOUTS[2:], ids=str)
def test_a_wide_table_is_scored_in_the_longest_chunks(ops, layout):
    x = problem([0, 255, 257, 1300, 700], 40000, damage=0.1, **layout)
    assert_same(ops.fp4_scores(*x), REFERENCE.fp4_scores(*x))


@pytest.mark.parametrize("name", ["r1_h32", "r1_h64", "r2_h32", "r2_h64"])
def test_golden(ops, name):
    data = golden(f"fp4_paged_{name}")
    defined = ~np.isnan(data["scores"])
    for table in (
        pk.PageTable(data["page_table"], 64, data["req"]),
        pk.TokenTable(data["req_table"], data["req"], int(data["ratio"])),
    ):
        arguments = data["q"], data["weights"], data["cache"], table, data["lens"]
        scores = ops.fp4_scores(*arguments)
        assert (scores == data["scores"])[defined].mean() >= 0.999
        assert (REFERENCE.fp4_scores(*arguments) == data["scores"])[defined].mean() >= 0.999
        assert (scores[~defined] == -np.inf).all()
        blocks = data["candidate_blocks"]
        assert_same(ops.fp4_scores(*arguments, candidates=blocks), compact(scores, blocks))


@pytest.mark.parametrize("count", [5, 200, 2048, 4096])
def test_candidate_scores_have_the_dense_bits_for_any_input(torch_ops, count):
    x, rng = problem([9000, 4321, 77], 9000), np.random.default_rng(1)
    x = x.replace(q=(rng.normal(size=x.q.shape) * 2.0 ** rng.integers(-9, 9, x.q.shape)).astype(BF16))
    blocks = candidate_lists(0, 3, count, 9000)
    got, want = torch_ops.fp4_scores(*x, candidates=blocks), compact(torch_ops.fp4_scores(*x), blocks)
    assert_same(got.view(np.int32), want.view(np.int32))


def test_every_code_at_every_scale_that_a_writer_produces(torch_ops):
    exponents = np.arange(114, 253)
    cache = np.zeros((len(exponents), 68 * 16), np.uint8)
    cache[:, 0:1024:64], cache[:, 1024:] = np.arange(16), exponents[:, None]
    q, weights = np.zeros((1, 8, 128), BF16), np.zeros((1, 8), BF16)
    q[0, :2, 0], weights[0, :2] = [1, -1], [1, -1]
    table = pk.PageTable(np.arange(len(cache), dtype=np.int32)[None], 16)
    values = np.outer(2.0 ** (exponents - 127), np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]))
    assert_same(torch_ops.fp4_scores(q, weights, cache, table, ints(INT_MAX)), values.reshape(1, -1).astype(np.float32))


def test_many_uneven_rows(torch_ops):
    lengths = np.random.default_rng(0).choice([0, 0, 1, 1, 9, 300], 150)
    lengths[77] = 2000
    x = problem(lengths, 2000)
    assert_same(torch_ops.fp4_scores(*x), REFERENCE.fp4_scores(*x))


def test_positions_float32_weights_layers_and_page_views(ops):
    x = problem([0, 1, 1, 2, 100], 128, ratio=2)
    want = REFERENCE.fp4_scores(*x)
    cache = np.stack([np.zeros_like(x.cache), x.cache]).reshape(2, -1, 64, 1, 68)
    arguments = x.q, x.weights.astype(np.float32) * np.float32(1 + 2**-10), cache, x.table
    positions = ints(0, 1, 2, 3, 200)
    for each in (ops, REFERENCE):
        assert_same(each.fp4_scores(*arguments, positions=positions, layer=1), want)
        assert_same(each.fp4_scores(*arguments, positions=positions, layer=np.array(1, np.int32)), want)
        assert (each.fp4_scores(*arguments, positions=positions, layer=np.array(2, np.int32)) == -np.inf).all()


@pytest.mark.usefixtures("kernels")
def test_without_fill_unseen_scores_are_left_alone():
    x = problem([1000, 0, 3], 4096)
    out = torch.full((3, 4096), torch.inf, device=DEVICE)
    bridge.fp4_scores(*tensors(list(x)), fill=False, out=out)
    want = REFERENCE.fp4_scores(*x)
    assert_same(out, np.where(want == -np.inf, np.inf, want))
    assert (bridge.top_k(out, 512, tensors(x.lengths)).amax(1) < tensors(x.lengths)).all()


@pytest.mark.parametrize("stale", [-1, INT_MAX, 5])
def test_a_stale_table_tail_is_not_followed(torch_ops, stale):
    x = problem([65], 512, lines=1)
    want = REFERENCE.fp4_scores(*x)
    x.table.pages[0, 2:] = stale
    assert_same(torch_ops.fp4_scores(*x), want)


def test_a_request_outside_the_table_sees_nothing(torch_ops):
    x = problem([50] * 5, 64)
    x.table.requests[1:] = [-1, 3, 2**32, -(2**40)]
    scores = torch_ops.fp4_scores(*x)
    assert np.isfinite(scores[0, :50]).all() and (scores[1:] == -np.inf).all()


@pytest.mark.usefixtures("kernels")
def test_pages_past_four_gibibytes():
    x, pages = problem([256], 256, pages=4, lines=1), [2047, 2048, 4095, 4096]
    x.table.pages[0] = range(4)
    q, weights, small, table, lengths = tensors(list(x))
    wide = torch.empty(4100, 2**20, dtype=torch.uint8, device=DEVICE)[:, : small.shape[1]]
    wide[pages] = small
    far, blocks = pk.PageTable(tensors(ints(pages)), 64), tensors(ints([31, 0, 17]))
    for options in ({}, {"candidates": blocks}):
        want = bridge.fp4_scores(q, weights, small, table, lengths, **options)
        assert_same(bridge.fp4_scores(q, weights, wide, far, lengths, **options), want)
    published = lambda cache, table: bridge.select_and_publish(q, weights, cache, table, lengths, num_candidates=9)[1]  # noqa: E731
    assert_same(published(wide, far), published(small, table))
    layered = wide.as_strided((2, 2, small.shape[1]), (4095 * 2**20, 2**20, 1))
    got = bridge.fp4_scores(q, weights, layered, pk.PageTable(tensors(ints([0, 1])), 64), lengths, layer=1)
    assert_same(got, REFERENCE.fp4_scores(*x)[:, 128:])


@pytest.mark.gpu
def test_a_jax_cache_past_four_gibibytes():
    x = problem([128], 128, pages=2, lines=1)
    x.table.pages[0] = range(2)
    cache = jax.numpy.concatenate([jax.numpy.zeros((1_000_000, 68 * 64), np.uint8), x.cache])
    got = pk.fp4_scores(*x.replace(cache=cache, table=pk.PageTable(x.table.pages + 1_000_000, 64)))
    assert_same(got, REFERENCE.fp4_scores(*x))
