"""Scores and layers over FP8 and BF16 keys. `test_random` has more shapes, and poisons what may not be read."""

import dataclasses

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import pallas_kernels as pk
from pallas_kernels import bridge
from tests.fp8.support import CACHES, as_pages, problem
from tests.indexer.support import layers
from tests.support import BF16, E4M3, ON_GPU, REFERENCE, Ops, assert_same, ints, recording_kernels, stable_top_k

OPS = Ops("torch")
IN_TILES = pytest.mark.usefixtures("tiles")


def scorers(kernels):
    return {name for x in kernels if (name := x.body.__name__).startswith("score")}


def test_the_reference_is_the_formula():
    rng = np.random.default_rng(0)
    q, keys = (rng.normal(size=shape).astype(E4M3) for shape in ((1, 5, 128), (128, 128)))
    weights, scales = rng.normal(size=(1, 5)).astype(np.float32), rng.random(128, np.float32)
    want = scales * (weights @ (q[0].astype("f8") @ keys.astype("f8").T).clip(0))
    paged = as_pages(keys, scales, 64), pk.PageTable(ints([1, 0]), 64)
    got = REFERENCE.index_scores(q, weights, *paged, ints(128))
    np.testing.assert_allclose(got, np.roll(want, 64), atol=1e-4)
    got = REFERENCE.index_scores(q, weights, pk.Keys(keys, scales), pk.Span(ints(100), 30), ints(99))
    np.testing.assert_allclose(got, np.pad(want[:, 100:], [(0, 0), (0, 2)], constant_values=-np.inf), atol=1e-4)


@pytest.mark.usefixtures("kernels")
@given(
    lengths=st.lists(st.integers(-3, 330), min_size=1, max_size=3),
    kind=st.sampled_from(CACHES),
    table_page=st.sampled_from([None, 16, "span"]),
    heads=st.sampled_from([13, 64]),
    each=st.sampled_from([1, 3]),
)
@settings(max_examples=40 if ON_GPU else 4)
def test_gathered_keys_score_as_the_reference(lengths, kind, table_page, heads, each):
    x = problem(np.repeat(lengths, each), 320, kind=kind, table_page=table_page, heads=heads, each=each, damage=0.1)
    assert_same(OPS.index_scores(*x, rows_per_request=each), REFERENCE.index_scores(*x))


@IN_TILES
@given(
    lengths=st.lists(st.integers(-3, 5000), min_size=2, max_size=150),
    heads=st.sampled_from([8, 24, 32, 40, 64]),
    each=st.sampled_from([1, 2, 3, 4, 6, 16, 40]),
    page=st.sampled_from([64, 128]),
)
@example(lengths=[380, 0, 65, 300, 7, 200, 9], heads=64, each=2, page=128)  # Both rings go round.
@settings(max_examples=40, phases=["explicit", *["generate"] * ON_GPU])
def test_pages_score_in_tiles_as_the_reference(lengths, heads, each, page):
    lengths = (np.array(lengths[: 400 // each])[:, None] - np.arange(each)).ravel()
    x = problem(lengths, 4096 if ON_GPU else 384, heads=heads, each=each, page=page, table_page=page, damage=0.1)
    assert_same(OPS.index_scores(*x, rows_per_request=each), REFERENCE.index_scores(*x))


@IN_TILES
def test_a_prefill_in_tiles_publishes_and_selects_within_a_budget():
    x, options = problem(range(120, 134), 192, each=14, heads=64), dict(k=20, num_candidates=5)
    budget = pk.scratch_bytes(8, 192, fp4=False)
    with recording_kernels() as kernels:
        got = OPS.select_and_publish(*x, row_starts=ints(0, 9, 14), memory_budget=budget, **options)
    assert_same(got, REFERENCE.select_and_publish(*x, **options))
    assert scorers(kernels) == {"score_tiles"}


@pytest.mark.usefixtures("kernels")
def test_long_rows_of_a_prefill_go_by_their_maxima_in_every_layer():
    x = problem(range(9000, 9003), 9088, kind="bf16", table_page=16, each=3, heads=8, pages=150)
    with bridge.dispatch.coarsely():
        got = layers(OPS, x, k=512, num_candidates=700, row_starts=ints(0, 3))
    assert_same(got, layers(REFERENCE, x, k=512, num_candidates=700))


@pytest.mark.gpu
@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("kind", CACHES)
@pytest.mark.parametrize(("each", "k"), [(1, 512), (8, 2048), (104, 512)], ids=["decode", "verify", "prefill"])
def test_the_layers_at_real_sizes(kind, each, k):
    """A consumer's list has all of the shortest rows. It scores the next few whole, and the longest by their lists."""
    lengths = (ints([9000], [17000], [30000], [45000], [70000]) - np.arange(each)).ravel()
    x, options = problem(lengths, 70016, kind=kind, each=each, pages=1200, damage=0.01), dict(k=k, num_candidates=2048)
    assert_same(layers(OPS, x, rows_per_request=each, **options), layers(REFERENCE, x, **options))


@pytest.mark.gpu
@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("heads", [32, 64])
def test_a_row_has_the_same_bits_in_every_phase_table_and_budget(heads):
    """On numbers whose sums do round."""
    rng, x = np.random.default_rng(0), problem(range(4000, 4048), 4096, each=48, heads=heads, pages=90)
    keys = pk.Keys((40 * rng.normal(size=(90 * 64, 128))).astype(E4M3), rng.random(90 * 64, np.float32))
    q, weights = (40 * rng.normal(size=x.q.shape)).astype(E4M3), rng.normal(size=x.weights.shape).astype(np.float32)
    x = x.replace(q=q, weights=weights, cache=as_pages(keys.values, keys.scales, 64))
    slots = (64 * x.table.pages[x.table.requests[0], :, None] + np.arange(64)).ravel()
    span = pk.Span(0 * x.lengths, 4096)
    gathered = x.replace(cache=pk.Keys(keys.values[slots], keys.scales[slots]), table=span)
    scores = OPS.index_scores(*x)
    np.testing.assert_allclose(scores, want := REFERENCE.index_scores(*x), atol=2**-9 * want.max())
    for problem_, options in (
        *((x, dict(rows_per_request=each)) for each in (2, 4, 6, 48)),
        (x, dict(row_starts=ints(0, 1, 30, 48))),
        (gathered, {}),
        (gathered, dict(rows_per_request=48)),
    ):
        assert_same(OPS.index_scores(*problem_, **options), scores)
        for budget in None, pk.scratch_bytes(7, 4096, fp4=False):
            picks = OPS.select_dense(*problem_, k=512, memory_budget=budget, **options).positions
            assert_same(picks, stable_top_k(scores, 512))
    table = dataclasses.replace(x.table, requests=x.table.requests[5:6])
    assert_same(OPS.index_scores(q[5:6], weights[5:6], x.cache, table, x.lengths[5:6]), scores[5:6])


@pytest.mark.parametrize("kernels", ["sm80", "sm89", "sm100", "sm120"], indirect=True)
def test_the_form_for_each_other_chip(kernels):
    x, lists = problem([300, 301, 65, 66], 320, each=2, heads=64, damage=0.1), ints(*[[30, 2, 7, -1]] * 4)
    cache = pk.Fp8Cache(x.cache.pages.copy())
    x = x.replace(cache=OPS.store_fp8_keys(cache, x.q[0].astype(BF16), 9 * ints(*range(64))))
    assert_same(x.cache, REFERENCE.store_fp8_keys(cache, x.q[0].astype(BF16), 9 * ints(*range(64))))
    assert_same(OPS.select_dense(*x, k=20, rows_per_request=2), REFERENCE.select_dense(*x, k=20))
    assert_same(OPS.select_from_candidates(*x, lists, k=9), REFERENCE.select_from_candidates(*x, lists, k=9))


def test_the_first_and_last_keys_are_kept_and_offsets_added(ops):
    x = problem([300, 4, 9], 320, kind="bf16", table_page="span")
    x.table.starts[:] = 0
    scores = REFERENCE.index_scores(*x).copy()
    for row, length in zip(scores, x.lengths, strict=True):
        row[:2] = row[length - 3 : length] = np.inf
    want = stable_top_k(scores, 8, x.lengths)
    got = ops.select_dense(*x, k=8, keep_first=2, keep_last=3, offsets=ints(1000, 0, 50)).positions
    assert_same(got, np.where(want >= 0, want + ints([1000], [0], [50]), -1))


@IN_TILES
@pytest.mark.parametrize("table_page", [64, None])
def test_a_nan_among_the_visible_keys_ranks_last_and_spoils_no_other(table_page):
    x = problem([64, 64], 64, pages=1, table_page=table_page)
    (x.table.pages if table_page else x.table.slots)[:] = 0 if table_page else np.arange(64)
    clean = REFERENCE.index_scores(*x).copy()
    x.cache.pages[0, 5 * 128 + 7] = 0x7F
    x.cache.pages[0, 64 * 128 :].view(np.float32)[9] = np.nan
    clean[:, [5, 9]] = np.nan
    assert_same(OPS.select_dense(*x, k=62).positions, stable_top_k(clean, 62))


@given(st.lists(st.integers(0, 99), min_size=1, max_size=4), st.sampled_from([1, 3, 4]))
def test_pooled_picks_are_followed_by_the_open_pool(torch_ops, lengths, size):
    lengths = ints(*lengths)
    picks = stable_top_k(np.random.default_rng(0).normal(size=(len(lengths), 99)), 6, lengths // size)
    got = torch_ops.expand_pooled(picks, lengths, pool_size=size)
    assert_same(got, REFERENCE.expand_pooled(picks, lengths, pool_size=size))
    for row, picked, length in zip(got, picks, lengths, strict=True):
        want = [token for token in range(length) if token // size in (*picked, length // size)]
        assert row.tolist() == want + [-1] * (7 * size - 1 - len(want))


X = problem([5, 9], 128, kind="e4m3", table_page="span")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(cache=pk.Fp8Cache(np.zeros((2, 68 * 64), np.uint8))), r"cache.pages must have pages of 132 \* P bytes"),
        (dict(cache=pk.Keys(X.cache.values[:, :64])), r"cache.values must be .*128\]"),
        (dict(cache=pk.Keys(X.cache.values, X.cache.scales[1:])), r"cache.scales must be float32 \[1280\]"),
        (dict(table=pk.Span(ints(0), 128)), r"table.starts must be int32 or int64 \[2\]"),
        (dict(table=pk.Span(ints(0, 0), 0)), "table.* must"),
        (dict(q_scales=np.zeros((2, 32, 4), np.uint8)), "q_scales"),
        (dict(keep_first=-1), "keep_first must be from 0"),
        (dict(offsets=ints(1)), r"offsets must be int32 or int64 \[2\]"),
    ],
)
def test_a_bad_argument_is_named(ops, changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ops.select_dense(**vars(X) | changes)
