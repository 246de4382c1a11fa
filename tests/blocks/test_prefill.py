"""The block indexer with many rows for each request."""

import dataclasses

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import pallas_kernels as pk
from pallas_kernels import bridge
from pallas_kernels.records import PagedTokenTable
from tests.blocks.support import by_sorting, problem
from tests.support import BF16, E4M3, INT_MAX, ON_GPU, REFERENCE, Ops, assert_same, ints, tensors

pytestmark = pytest.mark.usefixtures("kernels")


def ragged(counts, contexts, capacity, **options):
    """Each request's last `counts` tokens, and their `row_starts`."""
    lengths = [n for count, end in zip(counts, contexts, strict=True) for n in range(end - count + 1, end + 1)]
    x = problem(lengths, capacity, **options)
    requests = np.repeat(np.arange(len(counts)) % 3, counts)
    return x.replace(table=dataclasses.replace(x.table, requests=requests)), ints(0, *np.cumsum(counts))


@pytest.mark.parametrize(
    ("dtypes", "heads", "page", "block_size"),
    [((BF16, BF16), 1, 128, 128), ((np.float16, np.float16), 3, None, 40), ((BF16, E4M3), 4, 16, 64)],
)
@given(st.data())
def test_against_the_reference(dtypes, heads, page, block_size, data):
    most = 700 if ON_GPU else 40
    counts = data.draw(st.lists(st.integers(0, most) | st.just(most), min_size=3, max_size=3).filter(any))
    contexts = [data.draw(st.integers(count - 2, 800)) for count in counts]
    options = dict(seed=data.draw(st.integers(0, 99)), damage=data.draw(st.sampled_from([0, 0.3])))
    x, starts = ragged(counts, contexts, 768, heads=heads, dtypes=dtypes, page=page, **options)
    options = dict(block_size=block_size, init_blocks=1, local_blocks=2, row_starts=starts)
    assert_same(Ops("torch").block_scores(*x, **options), REFERENCE.block_scores(*x, **options))
    assert_same(Ops("torch").select_blocks(*x, k=4, **options), REFERENCE.select_blocks(*x, k=4, **options))


def test_against_a_stable_sort(ops):
    x, starts = ragged([70, 1, 33], [2200, 5, 2060], 2304, heads=2, slots=384)
    assert_same(ops.select_blocks(*x, row_starts=starts), by_sorting(x))
    x, _ = ragged([40, 40], [2200, 40], 2304, heads=1, slots=384)
    assert_same(ops.select_blocks(*x, rows_per_request=40), by_sorting(x))


@pytest.mark.parametrize("score", ["max", "lse"])
def test_scores_are_those_of_decode(torch_ops, score):
    (x, starts), rng = ragged([37, 3], [700, 129], 768, heads=2), np.random.default_rng(0)
    x = x.replace(q=rng.normal(size=x.q.shape).astype(BF16), keys=rng.normal(size=x.keys.shape).astype(BF16))
    got, want = (torch_ops.block_scores(*x, score=score, row_starts=each) for each in (starts, None))
    np.testing.assert_allclose(got, want, rtol=0 if score == "max" else 2e-6)


def test_rows_past_the_last_start_are_each_alone(torch_ops):
    x, starts = ragged([35, 2, 1], [600, 300, 500], 640, heads=1)
    assert_same(torch_ops.select_blocks(*x, k=2, row_starts=starts[:2]), by_sorting(x, 2))


@pytest.mark.parametrize("starts", [(0, 50, 20), (5, -7, INT_MAX), (0, 0, 0)])
def test_bad_starts_give_ids_that_are_in_range(torch_ops, starts):
    x, _ = ragged([30, 10], [600, 300], 640, heads=1)
    ids = torch_ops.select_blocks(*x, k=2, row_starts=ints(*starts))
    assert ((ids >= -1) & (ids < 5)).all()


@pytest.mark.parametrize("is_prefill", [False, True])
def test_a_token_table_of_whole_pages_is_read_as_its_pages(torch_ops, is_prefill):
    x, starts = ragged([34, 2], [600, 300], 640, heads=1, page=64)
    tokens = (64 * x.table.pages[..., None] + np.arange(64, dtype=np.int32)).reshape(3, -1)
    options = dict(row_starts=starts if is_prefill else None)
    got = torch_ops.block_scores(*x.replace(table=PagedTokenTable(tokens, x.table.requests, page_size=64)), **options)
    assert_same(got, REFERENCE.block_scores(*x.replace(table=pk.TokenTable(tokens, x.table.requests))))


def test_row_starts_pass_through_a_compiled_graph():
    x, starts = ragged([34, 2], [600, 300], 640, heads=1)
    select = torch.compile(bridge.select_blocks, backend="aot_eager", fullgraph=True)
    assert_same(select(*tensors(list(x)), k=2, row_starts=tensors(starts)), by_sorting(x, 2))
