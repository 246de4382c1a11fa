"""Writing FP8 keys and preparing FP8 queries. `test_random` has exact cases of every option, and bad slots."""

import importlib.util

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import pallas_kernels as pk
from bench.fp8 import writer as models
from tests.fp8.support import as_pages
from tests.support import BF16, E4M3, REFERENCE, assert_same, few_bit_rope, ints, vectors


def empty(slots):
    return pk.Keys(np.zeros((slots, 128), E4M3), np.zeros(slots, np.float32))


def in_float64(x, norm, rope, hadamard):
    x = x.astype("f8")
    x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + norm.eps) * norm.weight + norm.bias
    a, b = (slice(0, 64, 2), slice(1, 64, 2)) if rope.interleaved else (slice(32), slice(32, 64))
    angles = rope.table[rope.positions]
    turned = (x[:, a] + 1j * x[:, b]) * (angles[:, :32] + 1j * angles[:, 32:])
    x[:, a], x[:, b] = turned.real, turned.imag
    for _ in range(7 * hadamard):
        x = np.hstack([x[:, ::2] + x[:, 1::2], x[:, ::2] - x[:, 1::2]]) / 2**0.5
    return x


@given(st.integers(0, 99), st.booleans(), st.booleans(), st.booleans())
def test_a_key_is_within_a_rounding_of_its_definition(torch_ops, seed, interleaved, hadamard, fused):
    rng, keys, slots = np.random.default_rng(seed), vectors(seed, 9, spread=2), ints(*range(9))
    norm = pk.LayerNorm(*rng.normal(size=(2, 128)).astype(np.float32))
    rope = pk.LeadingRope(few_bit_rope(seed, 9).table, slots, interleaved)
    want = in_float64(keys, norm, rope, hadamard)
    for ops in torch_ops, REFERENCE:
        got = ops.store_fp8_keys(empty(9), keys, slots, norm=norm, rope=rope, hadamard=hadamard, fused=fused)
        np.testing.assert_allclose(got.values.astype("f8") * got.scales[:, None], want, rtol=2**-4, atol=0.03)
        assert (np.frexp(got.scales)[0] == 0.5).all() and (np.abs(got.values.astype("f4")).max(1) >= 224).all()


@pytest.mark.parametrize("kernels", ["sm80", "sm90"], indirect=True)
def test_every_bfloat16_rounds_to_the_nearest_e4m3(kernels, torch_ops):
    """Each key's largest element is 448, so that its scale is 1."""
    values = np.arange(2**16, dtype=np.uint16).view(BF16)
    values = np.resize(values[np.abs(values.astype("f4")) <= 448], (274, 127))
    keys = np.hstack([values, np.full((274, 1), 448, BF16)])
    got = torch_ops.store_fp8_keys(empty(274), keys, ints(*range(274)), distinct=True)
    assert_same([got.values.view("u1"), got.scales], [keys.astype(E4M3).view("u1"), np.ones(274, np.float32)])


def test_pages_hold_values_and_then_scales_and_odd_keys_harm_no_other(ops):
    keys, slots = vectors(0, 5), ints(70, 3, 127, 0, 64)
    keys[0], keys[1, 5], keys[2, 9] = 0, np.nan, np.inf
    plain, pages = (REFERENCE.store_fp8_keys(empty(128), keys, slots), np.zeros((2, 132 * 64), np.uint8))
    got, want = ops.store_fp8_keys(pk.Fp8Cache(pages), keys, slots), as_pages(plain.values, plain.scales, 64)
    assert_same(got.pages[:, 128 * 64 :], want.pages[:, 128 * 64 :])
    assert_same(*(x.pages[:, : 128 * 64].view(E4M3) for x in (got, want)))  # A NaN may have either sign.
    assert plain.scales[70] == 2.0 ** np.ceil(np.log2(1e-4 / 448)) and np.isnan(plain.values[3]).sum() == 1


@given(st.integers(0, 99), st.integers(1, 40))
def test_a_querys_scale_goes_into_its_weight(torch_ops, seed, heads):
    q, weights = vectors(seed, 3, heads, spread=9), np.random.default_rng(seed).normal(size=(3, heads)).astype(BF16)
    got = torch_ops.prepare_fp8_queries(q, weights, weight_scale=0.25)
    keys = REFERENCE.store_fp8_keys(empty(3 * heads), q.reshape(-1, 128), ints(*range(3 * heads)))
    assert_same(got, (keys.values.reshape(q.shape), weights.astype("f4") / 4 * keys.scales.reshape(3, heads)))
    assert_same(got, REFERENCE.prepare_fp8_queries(q, weights, weight_scale=0.25))


def test_a_fused_transform_and_its_scale_round_one_after_the_other(torch_ops):
    """Sums of small integers are exact, and many of them lie half way between two E4M3 values once scaled."""
    q, signs = np.random.default_rng(0).integers(-8, 9, (90, 7, 128)), np.arange(128)[:, None] & np.arange(128)
    mixed = (q @ (-1.0) ** np.bitwise_count(signs)).astype("f4") * np.float32(128**-0.5)
    scales = np.abs(mixed).max(-1) / np.float32(448)
    options = dict(weight_scale=1.0, hadamard=True, round_scale=False, fused=True)
    for ops in torch_ops, REFERENCE:
        got = ops.prepare_fp8_queries(q.astype(BF16), np.ones_like(scales), **options)
        assert_same(got, ((mixed * (1 / scales)[..., None]).astype(E4M3), scales))


@pytest.mark.gpu
@pytest.mark.skipif(not importlib.util.find_spec("sglang"), reason="needs SGLang")
@pytest.mark.parametrize(
    ("case", "model"),
    [*((models.store, x) for x in models.KEY_OPTIONS), *((models.queries, x) for x in models.QUERY_OPTIONS)],
)
def test_the_bytes_are_sglangs(case, model):
    torch.manual_seed(0)
    make, tasks = case(model, 999)
    x, (task,) = make(), tasks.values()
    copy = type(x)(**{name: y.clone() if torch.is_tensor(y) else y for name, y in vars(x).items()})
    assert task.check(x, "sglang", task.graphed["sglang"](copy))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(cache=np.zeros((2, 132 * 64), np.uint8)), "cache must be a Fp8Cache or a Keys, got an array"),
        (dict(cache=pk.Keys(np.zeros((9, 128), BF16))), "cache"),
        (dict(keys=vectors(0, 2)[:, :64]), r"keys must be .*128\]"),
        (dict(norm=pk.LayerNorm(vectors(0), vectors(0)[:9])), r"norm.bias must be .* \[128\]"),
        (dict(rope=pk.LeadingRope(np.zeros((9, 32), np.float32), ints(0, 1))), "rope.table must be"),
        (dict(hadamard=1), "hadamard must be True or False"),
    ],
)
def test_a_bad_argument_is_named(ops, changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ops.store_fp8_keys(**dict(cache=empty(9), keys=vectors(0, 2), slots=ints(0, 1)) | changes)
