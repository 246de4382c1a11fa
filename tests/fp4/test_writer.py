"""The kernels that quantise keys and queries."""

import jax
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import pallas_kernels as pk
from pallas_kernels import bridge
from pallas_kernels.gpu.devices import H100
from pallas_kernels.scoring import writer_op
from tests import offline
from tests.support import BF16, DEVICE, INT_MAX, REFERENCE, Ops, assert_same, few_bit_rope, ints, tensors, vectors

pytestmark = pytest.mark.usefixtures("kernels")
MIDPOINTS = np.array([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5], np.float32)


@pytest.mark.parametrize(("dtype", "leading"), [(BF16, (3, 5)), (np.float16, ()), (np.float32, (1100,))])
@given(st.integers(0, 999), st.sampled_from(["even", "zero"]))
def test_quantising_matches_the_reference(dtype, leading, seed, ties):
    x = vectors(seed, *leading, dtype=dtype, spread=12 if dtype == np.float16 else 100)
    assert_same(Ops("torch").quantize_fp4(x, ties=ties), REFERENCE.quantize_fp4(x, ties=ties))


@pytest.mark.parametrize("ties", ["even", "zero"])
def test_values_at_and_beside_every_tie_and_beyond_the_floats(ops, ties):
    x = np.zeros((3, 128), np.float32)
    x[0, :22] = 6, *np.concatenate([np.nextafter(MIDPOINTS, 0), MIDPOINTS, np.nextafter(MIDPOINTS, 9)])
    x[0, 32:64], x[0, 64], x[0, 96] = -x[0, :32], np.nextafter(np.float32(6), 7), -0.0
    x[1, :3], x[1, 32:35], x[2, :2] = (np.inf, -np.inf, 1), (np.nan, 3e38, -1), (3.4e38, 1e-40)
    payload, scales = ops.quantize_fp4(x, ties=ties)
    assert_same((payload, scales), REFERENCE.quantize_fp4(x, ties=ties))
    codes = np.stack([payload[0] & 15, payload[0] >> 4], 1).ravel()
    assert list(codes[1:22]) == [*range(7), *([0, 2, 2, 4, 4, 6, 6] if ties == "even" else range(7)), *range(1, 8)]


@pytest.mark.parametrize("count", [9, 1300])
@given(st.integers(0, 999), st.sampled_from([1, 2]))
def test_storing_matches_the_reference_with_repeated_and_bad_slots(count, seed, ratio):
    rng = np.random.default_rng(seed)
    cache = rng.integers(0, 256, (2, count // 8, 68 * 8), np.uint8)
    slots = rng.choice(ints(*range(-1, count + 3), INT_MAX, -(2**31)), count)
    arguments = (cache, vectors(seed, count), slots)
    options = dict(rope=few_bit_rope(seed, count, 2), skip_slot=0, layer=ratio - 1)
    assert_same(Ops("torch").store_fp4_keys(*arguments, **options), REFERENCE.store_fp4_keys(*arguments, **options))


def test_the_last_of_many_keys_for_one_slot_is_stored(torch_ops):
    keys, cache = vectors(0, 17000), np.zeros((1, 68 * 8), np.uint8)
    got = torch_ops.store_fp4_keys(cache, keys, np.arange(17000) % 3)
    assert_same(got, REFERENCE.store_fp4_keys(cache, keys[-3:], ints(2, 0, 1)))


def test_the_last_key_is_stored_when_the_batch_takes_several_launches(ops, monkeypatch):
    monkeypatch.setattr(writer_op, "_KEYS_PER_LAUNCH", 1024)
    arguments = np.zeros((99, 68 * 8), np.uint8), vectors(0, 2500), np.random.default_rng(0).integers(0, 800, 2500)
    assert len(offline.record(H100, pk.store_fp4_keys, *arguments)) == 3
    assert_same(ops.store_fp4_keys(*arguments), REFERENCE.store_fp4_keys(*arguments))


def test_the_norm_differs_from_the_reference_only_by_rare_roundings_and_not_with_the_batch(ops):
    keys, turn, norm = vectors(0, 1280, spread=2), few_bit_rope(0, 1280), pk.RmsNorm(vectors(1, spread=1), 1e-5)
    cache, slots = np.zeros((20, 64, 1, 68), np.uint8), np.arange(1280, dtype=np.int32)
    got = ops.store_fp4_keys(cache, keys, slots, rope=turn, norm=norm, distinct=True)
    assert (got != REFERENCE.store_fp4_keys(cache, keys, slots, rope=turn, norm=norm)).mean() < 1e-4
    few = ops.store_fp4_keys(cache, keys[:960], slots[:960], rope=pk.Rope(turn.table, turn.positions[:960]), norm=norm)
    assert_same(few[:15], got[:15])


def test_rope_turns_the_second_half_by_the_groups_first_position(ops):
    table, key = np.tile(np.float32([1, 0]), (4, 32)), np.zeros((1, 128), BF16)
    table[2], key[0, [0, 64, 65]] = np.tile([0, 1], 32), (3, 1, 4)
    cache = ops.store_fp4_keys(np.zeros((1, 68 * 8), np.uint8), key, ints(0), rope=pk.Rope(table, ints(3), 2))
    key[0, 64:66] = -4, 1
    assert_same(REFERENCE.dequantize_fp4(cache[:, :64], cache[:, 512:516]), key)


def test_both_stages_halve_the_scale_of_a_group_that_rounds_to_three(ops):
    key, cache = np.zeros((1, 128), BF16), np.zeros((1, 68 * 8), np.uint8)
    key[0, 0] = 3.25
    assert ops.store_fp4_keys(cache, key, ints(0))[0, [0, 512]].tolist() == [5, 127]
    assert ops.store_fp4_keys(cache, key, ints(0), rope=few_bit_rope(0, 1))[0, [0, 512]].tolist() == [7, 126]


@pytest.mark.parametrize(("rows", "heads", "dtype"), [(3, 5, BF16), (40, 32, np.float32)])
@given(st.integers(0, 999))
def test_queries_match_the_reference(rows, heads, dtype, seed):
    arguments = vectors(seed, rows, heads), vectors(seed, rows, dtype=dtype)[:, :heads]
    options = dict(rope=few_bit_rope(seed, rows), weight_scale=0.0123)
    want = REFERENCE.prepare_fp4_queries(*arguments, **options)
    assert_same(Ops("torch").prepare_fp4_queries(*arguments, **options), want)
    assert_same(Ops("jax").prepare_fp4_queries(*arguments, **options), want)


def test_under_vmap_and_differentiation():
    keys, caches, slots = vectors(0, 3, 2, dtype=np.float32), np.zeros((3, 1, 544), np.uint8), ints(5, 1)
    got = jax.jit(jax.vmap(lambda cache, keys: pk.store_fp4_keys(cache, keys, slots, skip_slot=1)))(caches, keys)
    assert_same(got, np.stack([REFERENCE.store_fp4_keys(caches[0], x, slots, skip_slot=1) for x in keys]))
    assert_same(jax.vmap(pk.quantize_fp4)(keys), REFERENCE.quantize_fp4(keys))
    rounded = REFERENCE.dequantize_fp4(*REFERENCE.quantize_fp4(keys)).astype(np.float32)
    assert_same(jax.grad(lambda x: (x * pk.dequantize_fp4(*pk.quantize_fp4(x))).sum())(keys), rounded)


def test_strided_keys_and_a_pool_with_gaps():
    keys, turn, slots = vectors(0, 20), few_bit_rope(0, 20), np.arange(20) * 3
    want = np.full((8, 68 * 8 + 32), 85, np.uint8)
    pool, room = tensors(want), torch.zeros(20, 301, dtype=torch.bfloat16, device=DEVICE)
    bridge.store_fp4_keys(pool[:, :544], room[:, 1:257:2].copy_(tensors(keys)), tensors(slots), rope=tensors(turn))
    want[:, :544] = REFERENCE.store_fp4_keys(want[:, :544], keys, slots, rope=turn)
    assert_same(pool, want)


@pytest.mark.gpu
def test_a_graph_stores_new_keys_past_32_bits_and_jax_stores_in_place():
    pool = torch.empty(4100, 2**20, dtype=torch.uint8, device="cuda")[:, :544].zero_()
    keys, slots = tensors((vectors(0, 2), ints(-1, -1)))
    bridge.store_fp4_keys(pool, keys, slots)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        bridge.store_fp4_keys(pool, keys, slots)
    slots.copy_(tensors(ints(2048 * 8, 4099 * 8 + 7)))
    graph.replay()
    store = jax.jit(pk.store_fp4_keys, donate_argnums=0).lower(
        np.zeros(pool.shape, np.uint8), vectors(0, 2), ints(0, 0)
    )
    assert store.compile().memory_analysis().temp_size_in_bytes < 4096
    assert_same(
        pool, REFERENCE.store_fp4_keys(np.zeros(pool.shape, np.uint8), vectors(0, 2), ints(2048 * 8, 4099 * 8 + 7))
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(rope=ints(1)), "rope must be a Rope"),
        (dict(rope=few_bit_rope(0, 3)), r"rope.positions must be int32 or int64 \[2\]"),
        (dict(rope=pk.Rope(np.zeros((4, 32), np.float32), ints(0, 1))), r"rope.table must be .* \[positions, 64\]"),
        (dict(rope=few_bit_rope(0, 2), keys=vectors(0, 2).astype(np.int32)), "keys must be bfloat16 "),
        (dict(norm=pk.RmsNorm(vectors(0)[:64])), r"norm.weight must be .* \[128\]"),
        (dict(norm=pk.RmsNorm(vectors(0), 0.0)), "norm.eps must be finite and positive"),
        (dict(distinct=1), "distinct must be True or False"),
    ],
)
def test_a_bad_argument_is_named(ops, changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ops.store_fp4_keys(**dict(cache=np.zeros((1, 544), np.uint8), keys=vectors(0, 2), slots=ints(0, 1)) | changes)


def test_a_slot_is_not_overwritten_by_one_that_only_shares_its_low_word(torch_ops):
    cache, keys, slots = np.zeros((1, 68 * 64), np.uint8), vectors(0, 600), np.full(600, 2**32 + 5)
    slots[[0, 1, 599]] = 5, 7, 7
    assert_same(
        torch_ops.store_fp4_keys(cache, keys, slots), REFERENCE.store_fp4_keys(cache, keys[[0, 599]], ints(5, 7))
    )
