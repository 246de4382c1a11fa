"""The group scorer's INT8 products have the bits of the row scorer's BF16 ones, and are used whenever they can be."""

from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pallas_kernels import bridge, dispatch
from pallas_kernels.gpu import tensor_core
from tests.indexer.support import ragged, with_scales
from tests.support import BF16, REFERENCE, SMALL_GPU, assert_same, problem, tensors

pytestmark = pytest.mark.usefixtures("kernels")
PAGE = 64


def assert_same_bits(ops, x, rows):
    got, want = ops.fp4_scores(*x, rows_per_request=rows), ops.fp4_scores(*x)
    assert_same(np.isnan(got), np.isnan(want))
    assert_same(*(np.nan_to_num(scores, posinf=np.inf, neginf=-np.inf).view(np.int32) for scores in (got, want)))


@pytest.mark.parametrize(("heads", "rows"), [(32, 6), (64, 2), (21, 2), (40, 3)])
@given(st.integers(90, 162), st.integers(0, 4), st.integers(-36, 34), st.integers(-133, 100), st.integers(0, 99))
def test_any_magnitudes_give_the_same_bits(torch_ops, heads, rows, scale, spread, unit, weight, seed):
    x, rng = ragged([rows], [300], 320, heads=heads, seed=seed)[0], np.random.default_rng(seed)
    q, weights = rng.integers(-127, 128, x.q.shape) * 2.0**unit, rng.normal(size=x.weights.shape) * 2.0**weight
    x = with_scales(x, scale, spread, seed).replace(q=q.astype(BF16), weights=weights.astype(BF16))
    assert_same_bits(torch_ops, x, rows)


def test_both_sides_of_every_limit_give_the_same_bits(torch_ops):
    """A request for each kind of query, and two pages, a chunk, for each kind of key."""
    units, sizes = [-33, -32, 0, 0, 0, 0, 0, 0, 31, 32], [1, 1, 2.0**-133, 2.0**74, 2.0**75, np.inf, np.nan, 0, 1, 1]
    x, rng = ragged([2] * len(units), [1152] * len(units), 1152, heads=8, pages=18)[0], np.random.default_rng(0)
    x.table.pages[:] = range(18)
    q = rng.integers(-127, 128, x.q.shape) * np.exp2(units).repeat(2)[:, None, None]
    weights = np.sign(rng.normal(size=x.weights.shape)) * np.repeat(sizes, 2)[:, None]
    x = with_scales(x, np.repeat([0, 95, 96, 97, 127, 158, 159, 160, 252], 2), 3)
    assert_same_bits(torch_ops, x.replace(q=q.astype(BF16), weights=weights.astype(BF16)), 2)


@pytest.mark.parametrize("odd", [np.nan, np.inf, 2.0**-7, 2.0**-133, 256])
def test_one_element_off_the_grid_is_not_lost(torch_ops, odd):
    x = with_scales(ragged([2], [130], 192, heads=8)[0], 125, 3)
    x.q[1, 7], x.weights[1] = 0, [0] * 7 + [1]
    x.q[1, 7, [0, 127]] = 1, odd
    assert_same_bits(torch_ops, x, 2)


def test_a_long_row_passes_in_and_out_of_int8(torch_ops):
    """Its first chunks miss, after which the scorer looks only now and then."""
    x = ragged([2], [2**17], 2**17, heads=8, pages=2)[0]
    x = x.replace(cache=np.stack([with_scales(x, 125, spread).cache[0] for spread in (3, 4)]))
    x.table.pages[:] = np.arange(2**17 // PAGE) % 64 < 8
    assert_same_bits(torch_ops, x, 2)


def test_many_lone_rows_of_64_heads_match_the_reference(torch_ops):
    x = problem(np.random.default_rng(0).choice([0, 1, 130, 300], 40), 320, heads=64, damage=0.1)
    assert_same(torch_ops.fp4_scores(*x), REFERENCE.fp4_scores(*x))


@pytest.mark.parametrize(
    ("spread", "on_grid", "kind"), [(3, True, "int8"), (4, True, "bfloat16"), (3, False, "bfloat16")]
)
def test_the_data_decide_which_products_are_made(spread, on_grid, kind):
    x = with_scales(ragged([2], [256], 256)[0], 125, spread)
    x = x.replace(q=x.q if on_grid else x.q + BF16(2**-9))
    watching = mock.patch.object(tensor_core, "_bits", wraps=tensor_core._bits)
    with watching as product, dispatch.targeting(SMALL_GPU, interpreted=True):
        bridge.fp4_scores(*tensors(list(x), "cpu"), rows_per_request=2)
    assert {call.args[1].name for call in product.call_args_list} == {kind}
