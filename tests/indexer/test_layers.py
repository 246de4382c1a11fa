import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import pallas_kernels as pk
from tests.support import (
    BF16,
    INT_MAX,
    ON_GPU,
    REFERENCE,
    assert_same,
    candidate_lists,
    golden,
    ints,
    padded,
    problem,
    stable_top_k,
)


def three_layers(ops, x, blocks, k, count):
    """The results of each role, the consumer's both for any lists and for published ones."""
    selection, published = ops.select_and_publish(*x, k=k, num_candidates=count)
    return (
        ops.select_dense(*x, k=k),
        selection,
        published,
        ops.select_from_candidates(*x, blocks, k=k),
        ops.select_from_candidates(*x, published, k=k, is_sorted=True),
    )


@pytest.mark.parametrize(
    ("capacity", "k", "count", "layout"),
    [
        (700, 64, 4, dict(table_page=None, ratio=2)),
        (3000, 193, 100, dict(heads=64, page=128, table_page=128)),
        (20000, 1, 1, dict(heads=16)),
    ],
)
@given(data=st.data(), seed=st.integers(0, 10**6), damage=st.sampled_from([0, 0.2]))
def test_match_the_reference(ops, capacity, k, count, layout, data, seed, damage):
    lengths = [data.draw(st.sampled_from([-1, 0, 1, 8, 9, k, INT_MAX]) | st.integers(0, capacity)) for _ in range(3)]
    x = problem(lengths, capacity, seed=seed, damage=damage, **layout)
    blocks = candidate_lists(seed, 3, count, capacity)
    assert_same(three_layers(ops, x, blocks, k, count), three_layers(REFERENCE, x, blocks, k, count))


@pytest.mark.parametrize("dtype", [np.float32, BF16])
@given(seed=st.integers(0, 10**6), lengths=st.lists(st.integers(-1, 1100), min_size=3, max_size=3))
def test_best_candidates_matches_the_reference(ops, dtype, seed, lengths):
    values = [np.nan, -np.inf, -np.inf, -1, -0.0, 0, 2, np.inf]
    scores = np.random.default_rng(seed).choice(values[: 1 + seed % 8], (3, 1003)).astype(dtype)
    arguments = scores, ints(*lengths)
    assert_same(
        ops.best_candidates(*arguments, num_candidates=20), REFERENCE.best_candidates(*arguments, num_candidates=20)
    )


@pytest.mark.parametrize("name", ["r1_h32", "r1_h64", "r2_h32", "r2_h64"])
def test_golden(ops, name):
    data = golden(f"fp4_paged_{name}")
    dense, consumer = (pk.Selection(data[f"{role}_positions"], data[f"{role}_slots"]) for role in ("dense", "consumer"))
    for table in (
        pk.PageTable(data["page_table"], 64, data["req"]),
        pk.TokenTable(data["req_table"], data["req"], int(data["ratio"])),
    ):
        x = data["q"], data["weights"], data["cache"], table, data["lens"]
        assert_same(ops.select_dense(*x, k=64), dense)
        assert_same(ops.select_and_publish(*x, k=64, num_candidates=16), (dense, data["published_blocks"]))
        assert_same(ops.select_from_candidates(*x, data["candidate_blocks"], k=64), consumer)


def test_golden_publication(ops):
    data = golden("publish")
    assert_same(ops.best_candidates(data["scores"], data["lens"]), data["published_blocks"])
    assert_same(REFERENCE.best_candidates(data["scores"], data["lens"]), data["published_blocks"])


@pytest.mark.parametrize(
    ("rows", "heads", "ratio", "longest"),
    [
        (6, 32, 1, 193),
        (6, 64, 2, 8193),
        (4, 64, 1, 32769),
        (1, 32, 1, 150000),
        pytest.param(64, 64, 1, 32769, marks=pytest.mark.gpu),
        pytest.param(2, 32, 1, 1048580, marks=pytest.mark.gpu),
    ],
)
def test_real_sizes_at_a_capacity_just_over_a_million(torch_ops, rows, heads, ratio, longest):
    lengths = np.minimum(np.resize([longest, 16385, 16384, 0, 65, 1, 64, 63], rows), longest)
    x = problem(lengths, 1048580 // ratio, heads=heads, ratio=ratio, table_page=None, pages=999)
    x.q[lengths == 0] = np.nan
    narrow = x.replace(table=pk.TokenTable(x.table.slots[:, : longest * ratio], x.table.requests, ratio))
    blocks = candidate_lists(0, rows, 2048, longest)
    blocks[rows // 2] = -1
    assert_same(three_layers(torch_ops, x, blocks, 512, 2048), three_layers(REFERENCE, narrow, blocks, 512, 2048))


def test_best_candidates_of_a_long_row(torch_ops):
    scores = np.random.default_rng(0).normal(size=(2, 2**20 + 8)).astype(BF16)
    arguments = scores, ints(2**20 + 4, 70000)
    assert_same(torch_ops.best_candidates(*arguments), REFERENCE.best_candidates(*arguments))


def test_selections_follow_our_own_scores_for_any_query(torch_ops):
    x = problem([40000 if ON_GPU else 17000, 5000], 40000, pages=700)
    x = x.replace(q=np.random.default_rng(0).normal(size=x.q.shape).astype(BF16))
    scores = torch_ops.fp4_scores(*x)
    selection, published = torch_ops.select_and_publish(*x)
    assert_same(selection.positions, stable_top_k(scores, 512, x.lengths))
    assert_same(published, REFERENCE.best_candidates(scores, x.lengths))


def test_negative_lengths(ops):
    x = problem([-4, -1, 0, 1, 700], 1024)
    got = ops.select_dense(*x).positions
    assert_same(got[:4], padded([[], [], [], [0]], 512))
    table = pk.PageTable(x.table.pages, 64, x.table.requests[4:])
    assert_same(got[4:], ops.select_dense(x.q[4:], x.weights[4:], x.cache, table, x.lengths[4:]).positions)


def test_a_bad_page_is_invisible_and_leaves_no_hole(ops):
    x = problem([192], 192, pages=8, lines=1)
    x.table.pages[0] = [3, 0, 5]
    want = ops.fp4_scores(*x).copy()
    x.table.pages[0, 1], want[0, 64:128] = 8, -np.inf
    assert_same(ops.fp4_scores(*x), want)
    assert_same(ops.select_dense(*x, k=192).positions, padded([[*range(64), *range(128, 192)]], 192))


def test_a_nan_score_beats_an_invisible_position(torch_ops):
    x = problem([192], 192, pages=8, lines=1)
    x.table.pages[0], x.q[:] = [8, 3, 5], np.nan
    assert_same(torch_ops.select_dense(*x, k=4).positions, ints(range(64, 68)))
    assert_same(torch_ops.select_from_candidates(*x, ints([20, 1, 9]), k=9).positions, ints([*range(72, 80), 160]))


def test_a_dirty_page_tail_changes_nothing(torch_ops):
    x, results = problem([130], 256, page=128, table_page=128, pages=2, lines=1), []
    x.table.pages[0] = [0, 1]
    for byte in (0, 0xFF):
        x.cache[1, 2 * 64 : 128 * 64] = x.cache[1, 128 * 64 + 2 * 4 :] = byte
        results.append((torch_ops.fp4_scores(*x), three_layers(torch_ops, x, ints([16, 17, 2]), 100, 5)))
    assert_same(*results)


def test_an_unfinished_group_is_never_chosen(ops):
    x = problem([0] * 4, 64, ratio=2, table_page=None)
    got = ops.select_dense(x.q, x.weights, x.cache, x.table, positions=ints(0, 1, 2, 3), k=3)
    assert_same(got.positions, padded([[], [0], [0], [0, 1]], 3))


def test_repeated_candidates_count_once(ops):
    got = ops.select_from_candidates(*problem([100], 128), ints([7, 2, 7, 7]), k=20)
    assert_same(got.positions, padded([[*range(16, 24), *range(56, 64)]], 20))


def test_a_false_promise_of_order_selects_only_visible_candidates(torch_ops):
    got = torch_ops.select_from_candidates(*problem([100], 128), ints([7, INT_MAX, -5, 13, 2]), k=20, is_sorted=True)
    assert set(got.positions[0]) == {-1, *range(16, 24), *range(56, 64)}


def test_no_rows(ops):
    selection, published = ops.select_and_publish(*problem([], 128), k=4, num_candidates=3)
    assert (selection.slots.shape, published.shape) == ((0, 4), (0, 3))


@pytest.mark.usefixtures("kernels")
def test_in_64_bit_mode():
    x, blocks = problem([300, 20], 512), candidate_lists(0, 2, 9, 512)
    want = three_layers(REFERENCE, x, blocks, 16, 9)
    with jax.enable_x64(True):
        x = x.replace(lengths=x.lengths.astype(np.int64))
        assert_same(three_layers(pk, x, blocks, 16, 9), want)
        assert_same(three_layers(REFERENCE, x, blocks, 16, 9), want)


@pytest.mark.gpu
def test_jit_does_not_copy_the_cache():
    x = problem([500, 9], 512, pages=20000)
    x.cache = np.stack([x.cache] * 2).reshape(2, -1, 64, 1, 68)

    def write_and_select(q, weights, cache, table, lengths, layer):
        cache = pk.store_fp4_keys(cache, q[:, 0], lengths, layer=layer)
        selection, blocks = pk.select_and_publish(q, weights, cache, table, lengths, layer=layer)
        return cache, selection, pk.select_from_candidates(q, weights, cache, table, lengths, blocks, layer=layer)

    memory = jax.jit(write_and_select, donate_argnums=2).lower(*x, 1).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 2**20 < x.cache.nbytes == memory.alias_size_in_bytes


@pytest.mark.parametrize("damage", [0.5, 0.9995])
def test_a_long_row_with_few_visible_pages(torch_ops, damage):
    """Its groups are ranked by a cluster, and with the greater damage fewer than k of them exist."""
    x = problem([2**19 if ON_GPU else 2**17 + 9] + [70] * 3, 2**19, heads=8, damage=damage, lines=1)
    assert_same(torch_ops.select_dense(*x), REFERENCE.select_dense(*x))
