"""Leading axes, very short and very wide rows, integers, and the order by score."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import pallas_kernels as pk
from pallas_kernels import bridge
from tests.support import (
    BF16,
    DEVICE,
    ON_GPU,
    REFERENCE,
    arrays,
    assert_same,
    ints,
    random_scores,
    recording_kernels,
    stable_top_k,
    tensors,
)
from tests.topk.support import any_scores

pytestmark = pytest.mark.filterwarnings("ignore:invalid value encountered in cast")


@pytest.mark.parametrize(
    ("rows", "width", "k", "dtype", "order"),
    [
        (9, 5000, 50, np.float32, "score"),
        (9, 256, 8, BF16, "score"),
        (9, 256, 8, np.float32, "index"),
        (9, 500, 32, np.int32, "score"),
        (9, 1000, 3, np.int16, "index"),
        (8, 700, 300, np.int32, "index"),
        (4, 9000, 4096, np.float16, "score"),
        (2, 70001, 1100, np.int16, "score"),
    ],
)
@given(data=st.data(), seed=st.integers(0, 10**6))
def test_either_order_matches_the_reference_and_a_stable_sort(ops, rows, width, k, dtype, order, data, seed):
    scores = any_scores(seed, (rows, width), dtype)
    length = st.integers(0, width) | st.just(width) | st.sampled_from([-1, 0, 1, k - 1, k + 1])
    lengths, starts = (ints(*[data.draw(x) for _ in range(rows)]) for x in (length, st.integers(-1, 9)))
    options = dict(starts=starts, return_values=True, order=order)
    got = ops.top_k(scores, k, lengths, **options)
    assert_same(got[1], stable_top_k(scores, k, lengths, starts, order))
    assert_same(got, REFERENCE.top_k(scores, k, lengths, **options))


@pytest.mark.parametrize(("k", "kernel"), [(5, "top_k_of_short_rows"), (50, "order_picks")])
def test_offsets_slots_and_surplus_follow_the_order(torch_ops, k, kernel):
    scores, lengths = random_scores(0, 3, 120, np.float32), ints(120, 90, 3)
    table = pk.PageTable(ints([7, -1, 3, 2], [5, 4, 1, 0]), 24, ints(1, 0, 1))
    options = dict(offsets=ints(0, 1000, 7), table=table, return_values=True, order="score")
    values, picks = REFERENCE.top_k(scores, k, lengths, **options)
    out = np.zeros((9, k + 40), np.float32), pk.Selection(*np.zeros((2, 9, k + 40), np.int32))
    with recording_kernels() as seen:
        got = torch_ops.top_k(scores, k, lengths, **options, out=out)
    pad = lambda x, word: np.pad(x, ((0, 6), (0, 40)), constant_values=word)  # noqa: E731
    assert_same(got, (pad(values, -np.inf), pk.Selection(pad(picks.positions, -1), pad(picks.slots, -1))))
    assert kernel in {x.name for x in seen}


@pytest.mark.parametrize("leading", [(2, 3), (), (1, 2, 1, 2), (3, 0)])
def test_any_leading_axes(ops, leading):
    rows = int(np.prod(leading))
    scores, lengths = random_scores(0, 6, 200, np.float32)[:rows], ints(150, 200, 3, 0, 77, 199)[:rows]
    want = REFERENCE.top_k(scores, 8, lengths, return_values=True)
    for front_end in ops, REFERENCE:
        got = front_end.top_k(scores.reshape(*leading, 200), 8, lengths.reshape(leading), return_values=True)
        assert_same(got, tuple(x.reshape(*leading, 8) for x in want))


@pytest.mark.parametrize(("width", "k"), [(200, 8), (70000, 40)])
def test_leading_axes_that_cannot_be_merged_are_read_in_place(kernels, width, k):
    whole = tensors(random_scores(0, 12, width, np.float32).reshape(2, 6, width))
    for scores in whole[:, -2:], whole[:, :2].transpose(0, 1):
        want = stable_top_k(arrays(scores).reshape(4, width), k, order="score").reshape(2, 2, k)
        assert_same(bridge.top_k(scores, k, order="score", implementation="pallas"), want)
    with pytest.raises(ValueError, match="out must be viewable as"):
        bridge.top_k(scores, k, out=torch.empty(2, 3, k, dtype=torch.int32, device=DEVICE)[:, :2])


def test_values_with_leading_axes_have_a_gradient_in_torch(kernels):
    x = torch.randn(2, 3, 200, device=DEVICE, requires_grad=True)
    ours, theirs = bridge.top_k(x, 8, return_values=True, order="score")[0], x.topk(8).values
    assert torch.equal(*(torch.autograd.grad(y.cumsum(-1).sum(), x)[0] for y in (ours, theirs)))


@pytest.mark.parametrize(
    ("width", "k"), [(2**22 + 9, 20), *[(2**21 + 1, 4096), (10**7, 100), (3 * 10**7 + 1, 2000)] * ON_GPU]
)
def test_very_wide_rows(torch_ops, width, k):
    scores = np.random.default_rng(0).integers(0, 10**5, (1, width)).astype(np.float32)
    scores[0, [0, -1]] = 10**5
    assert_same(torch_ops.top_k(scores, k, order="score"), stable_top_k(scores, k, order="score"))


@pytest.mark.gpu
@pytest.mark.parametrize("k", [3, 4096])
def test_the_widest_row_with_all_but_three_scores_equal(k):
    width = 2**31 - 2**16
    scores = torch.zeros(width + 1, dtype=torch.bfloat16, device="cuda")[1:]
    best = [width - 1, 2**30 + 5, 2**22 + 1]
    scores[best] = torch.tensor([3, 2, 1], dtype=torch.bfloat16, device="cuda")
    assert bridge.top_k(scores, k, order="score").tolist() == [*best, *range(k - 3)]
