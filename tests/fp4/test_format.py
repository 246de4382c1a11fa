import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import pallas_kernels as pk
from pallas_kernels import bridge
from tests.support import BF16, BOTH, REFERENCE, Ops, assert_same, golden, ints, tensors

GRID = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])


@pytest.mark.usefixtures("kernels")
@BOTH
@pytest.mark.parametrize("framework", ["jax", "torch"])
@pytest.mark.parametrize(("ties", "suffix"), [("even", "rne"), ("zero", "ties_to_zero")])
def test_golden(framework, implementation, ties, suffix):
    ops, data = Ops(framework, implementation), golden("fp4_store")
    assert_same(ops.quantize_fp4(data["keys"], ties=ties), (data[f"payload_{suffix}"], data[f"scales_{suffix}"]))
    assert_same(
        ops.store_fp4_keys(data["cache_before"], data["keys"], data["slots"], ties=ties), data[f"cache_{suffix}"]
    )


@given(seed=st.integers(0, 10**6), exponent=st.integers(-20, 100))
def test_each_element_goes_to_the_nearest_code_of_the_least_scale(seed, exponent):
    x = (np.random.default_rng(seed).normal(size=(5, 128)) * 2.0**exponent).astype(BF16)
    payload, scales = REFERENCE.quantize_fp4(x)
    groups = np.abs(x.astype(np.float64)).reshape(5, 4, 32)
    scale = 2.0 ** np.ceil(np.log2(np.maximum(groups.max(-1, keepdims=True) / 6, 1e-4)))
    assert_same(scales, (127 + np.log2(scale[..., 0])).astype(np.uint8))
    error = np.abs(REFERENCE.dequantize_fp4(payload, scales).astype(np.float64) - x.astype(np.float64))
    assert_same(error, np.abs(groups[..., None] - GRID * scale[..., None]).min(-1).reshape(5, 128))


def test_values_on_the_grid_come_back_exactly(ops):
    x = np.zeros((1, 128), BF16)
    x[0, :4] = [4, 3, 1, 0.5]
    assert_same([REFERENCE.dequantize_fp4(*each.quantize_fp4(x)) for each in (ops, REFERENCE)], [x, x])


def test_store_skips_bad_slots_and_keeps_the_last_duplicate():
    keys = np.random.default_rng(0).normal(size=(6, 128)).astype(BF16)
    cache = np.full((2, 3, 68 * 8), 0xAB, np.uint8)
    got = REFERENCE.store_fp4_keys(cache, keys, ints(9, -1, 24, 0, 9, 2**30), skip_slot=0, layer=1)
    payload, scales = REFERENCE.quantize_fp4(keys[4])
    cache[1, 1, 64:128], cache[1, 1, 516:520] = payload, scales
    assert_same(got, cache)
    assert_same(REFERENCE.store_fp4_keys(cache, keys, ints(*range(6)), layer=np.array(-1, np.int32)), cache)


def test_a_donated_cache_is_updated_in_place():
    cache = jax.numpy.zeros((4, 68 * 64), np.uint8)
    address = cache.unsafe_buffer_pointer()
    cache = jax.jit(pk.store_fp4_keys, donate_argnums=0)(cache, np.ones((1, 128), BF16), ints(70))
    assert cache.unsafe_buffer_pointer() == address
    assert cache[1, 6 * 64] == 0x66


@pytest.mark.usefixtures("kernels")
@BOTH
def test_the_bridge_updates_the_callers_tensor(implementation):
    cache, keys, slots = tensors((np.zeros((4, 64, 1, 68), np.uint8), np.ones((1, 128), BF16), np.int64([70])))
    assert bridge.store_fp4_keys(cache, keys, slots, implementation=implementation) is cache
    assert cache.view(4, -1)[1, 6 * 64] == 0x66
