"""KDA verify, commit and decode: their values, and what they leave alone."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import pallas_kernels as pk
from tests.kda.support import F32, assert_close, assert_near_float64, problem
from tests.support import BF16, BOTH, INT_MAX, ON_GPU, REFERENCE, Ops, assert_same, golden, ints, map_arrays

SEEDS = st.integers(0, 2**16)
SLOTS = st.permutations([0, 1, 2, 3, -1, -1, 5, INT_MAX]).map(lambda slots: slots[:3])
VARIANTS = [
    dict(tokens=4),
    dict(tokens=7, heads=3, dtype=BF16, norm=True, bias=True, bound=None),
    dict(tokens=1, heads=1, ring=True, bias=True),
    dict(tokens=16, heads=1, ring=True, dtype=BF16, norm=True),
]


@pytest.mark.parametrize("variant", VARIANTS)
@given(slots=SLOTS, rows=SLOTS, ring_rows=SLOTS, seed=SEEDS)
def test_verify_matches_the_reference(ops, variant, slots, rows, ring_rows, seed):
    x = problem(slots, seed=seed, **variant)
    places = dict(scratch_rows=ints(*rows, 4), ring_rows=ints(*ring_rows) if variant.get("ring") else None)
    (out, scratch), (want, written) = x.verify(ops, **places), x.verify(REFERENCE, **places)
    assert_close(out, want)
    assert_close(scratch, written, x.scratch)
    assert_same(scratch.conv, written.conv)
    assert not out[~np.isin(slots, range(5))].any()


@pytest.mark.parametrize("variant", VARIANTS[:2])
@given(slots=SLOTS, seed=SEEDS)
def test_decode_matches_the_reference(ops, variant, slots, seed):
    x = problem(slots, seed=seed, **variant | {"tokens": 1})
    (out, state), (want, written) = x.decode(ops), x.decode(REFERENCE)
    assert_close(out, want)
    assert_close(state, written, x.state)
    assert_same(state.conv, written.conv)
    assert not out[~np.isin(slots, range(5))].any()


@pytest.mark.parametrize(("ring", "dtype", "layers"), [(0, F32, (2,)), (0, BF16, ()), (1, F32, ()), (1, BF16, (3,))])
@given(
    slots=st.permutations([0, 1, 2, 3, 4, -1, -7, 5]),
    rows=SLOTS,
    accepted=st.lists(st.sampled_from([1, 2, 3, 4, 4, 0, -1, 5]), min_size=3, max_size=3),
    steps=st.lists(st.integers(-1, 4), min_size=3, max_size=3),
    seed=SEEDS,
)
def test_commit_matches_the_reference(ops, ring, dtype, layers, slots, rows, accepted, steps, seed):
    x = problem(slots[:3], 3, heads=1, dtype=dtype, ring=ring, layers=layers, seed=seed)
    arguments = x.state, x.scratch, x.slots, ints(*accepted)
    options = dict(scratch_rows=ints(*rows), track_slots=ints(*slots[3:6]), track_steps=ints(*steps))
    got, want = ops.kda_commit(*arguments, **options), REFERENCE.kda_commit(*arguments, **options)
    assert_close(got, want, x.state)
    assert_same(*((got.conv, want.conv) if ring else (got, want)))


@BOTH
@pytest.mark.parametrize(
    ("variant", "round_conv"), [(dict(tokens=16), True), (VARIANTS[1], True), (VARIANTS[1] | {"dtype": F32}, False)]
)
def test_within_the_derived_bound_of_float64(kernels, implementation, variant, round_conv):
    x = problem([2, 0], **variant)
    out, scratch = x.verify(Ops("torch", implementation), round_conv=round_conv)
    for request in range(2):
        assert_near_float64(x, request, out[request], scratch.recurrent[request, :-1], round_conv)


@pytest.mark.parametrize("variant", [dict(tokens=8, dtype=BF16), dict(tokens=3), VARIANTS[1] | {"tokens": 13}])
def test_the_chunked_form_keeps_the_bound_and_the_ring_in_any_batch(torch_ops, variant):
    x = problem([2, -1, *range(3, 150 if ON_GPU else 10)], ring=True, **variant)
    (out, ring), (sequential, want) = x.verify(torch_ops, chunked=True), x.verify(torch_ops)
    assert_same(ring, want)
    assert_near_float64(x, 0, out[0], np.zeros((0, *x.state.recurrent.shape[1:]), BF16))
    assert 0 < (out != sequential).mean() < 0.005 and not out[1].any()
    assert_same(x.requests(slice(1)).verify(torch_ops, chunked=True)[0], out[:1])


def test_the_bound_notices_one_missing_rounding(torch_ops):
    x = problem([0], 16)
    out, scratch = x.verify(torch_ops)
    with pytest.raises(AssertionError):
        assert_near_float64(x, 0, out[0], scratch.recurrent[0, :1], round_conv=False)


@pytest.mark.parametrize("name", ["kda_fp32", "kda_bf16"])
def test_golden(ops, name):
    g = golden(name)
    lead, state = (int(g["batch"]), int(g["tokens"])), pk.KdaState(g["state"], g["conv_state"])
    inputs = g["qkv"].reshape(*lead, -1), g["gate"].reshape(*lead, 2, 128), g["beta"].reshape(*lead, 2)
    scratch = map_arrays(np.zeros_like, pk.KdaSnapshots(g["snapshots"], g["windows"]))
    arguments = *inputs, pk.KdaWeights(g["conv_weight"], g["a_log"], g["dt_bias"]), state, g["slots"], scratch

    def assert_matches(got, want):
        got = got.reshape(want.shape)
        if want.dtype == BF16:
            assert (got == want).mean() > 0.995
        limit = 2**-7 if want.dtype == BF16 else 0
        np.testing.assert_allclose(got.astype(F32), want.astype(F32), rtol=limit, atol=2e-6 * float(np.abs(want).max()))

    options = dict(lower_bound=float(g["lower_bound"]), scratch_rows=g["scratch_rows"])
    out, written = ops.kda_verify(*arguments, **options)
    assert_matches(out, g["out"])
    assert_matches(written.recurrent, g["snapshots"])
    assert_same(written.conv, g["windows"])
    out, written = ops.kda_verify(*arguments, **options, round_conv=False)
    assert_matches(out, g["out_cute"])
    assert_matches(written.recurrent[..., :8, :], g["snapshots_cute_v8"])


@pytest.mark.parametrize("norm", [False, True])
def test_a_bf16_state_is_the_fp32_one_rounded_once(torch_ops, norm):
    (out, wide), (same, narrow) = (problem([1, 0], 8, dtype=d, norm=norm).verify(torch_ops) for d in (F32, BF16))
    assert_same(same, out)
    assert_same(narrow.recurrent[:2, :8], wide.recurrent[:2, :8].astype(BF16))


@pytest.mark.parametrize("dtype", [F32, BF16])
def test_a_ring_commits_the_snapshots_bits(torch_ops, dtype):
    def run(ring):
        x = problem([3, 0, 5, -1], 8, dtype=dtype, ring=ring, bound=None)
        out, scratch = x.verify(torch_ops, chunked=False)
        tracking = dict(track_slots=ints(1, 2, 4, 4), track_steps=ints(0, 6, -1, 0))
        return x, scratch, (out, torch_ops.kda_commit(x.state, scratch, x.slots, ints(1, 8, 5, 2), **tracking))

    (x, snapshots, want), (_, _, got) = run(False), run(True)
    assert_same(got, want)
    for pool, old, saved in zip(*map(jax.tree.leaves, (got[1], x.state, snapshots)), strict=True):
        assert_same(pool, np.stack([saved[1, 7], saved[0, 0], saved[1, 6], saved[0, 0], old[4], saved[2, 4]]))


@pytest.mark.parametrize(("dtype", "ring"), [(F32, False), (BF16, True)])
def test_one_token_verified_and_committed_is_decode(ops, dtype, ring):
    x = problem([2, -1, 0], 1, dtype=dtype, ring=ring, norm=True)
    out, scratch = x.verify(ops)
    assert_same((out[:, 0], ops.kda_commit(x.state, scratch, x.slots, ints(1, 1, 1))), x.decode(ops))


def test_fp32_verify_is_as_many_decodes_and_bf16_nearly_so(torch_ops):
    for dtype in (F32, BF16):
        x = problem([1], 8, dtype=dtype)
        want = x.verify(torch_ops)[1].recurrent[0, 7].astype(F32)
        for t in range(8):
            x.state = x.token(t).decode(torch_ops)[1]
        gap = np.linalg.norm(x.state.recurrent[1].astype(F32) - want) / np.linalg.norm(want)
        print(f"{np.dtype(dtype)}: {gap:.1e}")
        assert gap == 0 if dtype == F32 else 0 < gap < 2**-8


@pytest.mark.parametrize(("dtype", "ring"), [(F32, False), (BF16, False), (F32, True), (BF16, True)])
def test_each_request_is_as_when_alone_however_the_work_is_split(torch_ops, dtype, ring):
    most, heads = (70, 12) if ON_GPU else (33, 3)
    whole = problem(list(range(most))[::-1], 5, heads=heads, dtype=dtype, ring=ring, norm=True, pool=most)

    def first_request(count):
        x = whole.requests(slice(count))
        out, scratch = x.verify(torch_ops)
        committed = torch_ops.kda_commit(x.state, scratch, x.slots, np.full(count, 2, np.int32))
        token, decoded = x.token(0).decode(torch_ops)
        return out[0], token[0], map_arrays(lambda a: a[-1], (committed, decoded))

    alone = first_request(1)
    for count in (4, 14, most) if ON_GPU else (3, 6, most):
        assert_same(first_request(count), alone)


def test_the_update_gate_is_not_rounded(ops):
    x = problem([0], 1, heads=1)
    x.qkv[:], x.beta[:], x.state.recurrent[:], x.weights.conv[:] = 0, 1, 0, [0, 0, 0, 1]
    x.qkv[0, 0, [128, 256]] = 64
    assert abs(x.verify(ops)[1].recurrent[0, 0, 0, 0, 0] / 64 - 0.73106) < 1e-5


def test_extreme_gates_and_zero_inputs(torch_ops):
    x = problem([0], 4, heads=1, bound=None, ring=True)
    x.gate[0, :, 0] = np.resize([-3e38, -200, -60, -20, -5, 0, 3, 25, 200, 1e30], (4, 128))
    x.qkv[:], x.state.conv[:] = 0, 0
    out, ring = x.verify(torch_ops)
    z = x.gate[0, :, 0].astype(np.float64) + x.weights.dt_bias
    want = -np.exp(x.weights.a_log[0]) * np.logaddexp(0, z)
    np.testing.assert_allclose(ring.log_decay[0, 0, :4], want, rtol=2e-5, atol=1e-37)
    assert not out.any()


def test_a_padding_slot_is_not_the_last_slot(ops):
    x = problem([-1, 2], 4, pool=4)
    out, scratch = x.verify(ops)
    state = ops.kda_commit(x.state, scratch, x.slots, ints(4, 4))
    for new, old, changed in ((scratch, x.scratch, 1), (state, x.state, 2)):
        for a, b in zip(*map(jax.tree.leaves, (new, old)), strict=True):
            assert [row for row in range(4) if (a[row] != b[row]).any()] == [changed]
    assert not out[0].any() and out[1].any()


def test_nan_in_padding_reaches_nothing(torch_ops):
    x = problem([-1, 2], 4, norm=True)
    want = x.verify(torch_ops)
    x.qkv[0] = x.gate[0] = x.beta[0] = x.options["norm_gate"][0] = x.state.recurrent[-1] = np.nan
    assert_same(x.verify(torch_ops), want)


@BOTH
@pytest.mark.parametrize("framework", ["jax", "torch"])
def test_layers(kernels, framework, implementation):
    ops, x = Ops(framework, implementation), problem([1, 0], 1, heads=1, ring=True, layers=(3,))
    x.beta = x.beta.astype(F32)
    one = x.replace(**map_arrays(lambda a: a[2], dict(state=x.state, scratch=x.scratch)))
    for run, before in ((type(x).verify, x.scratch), (type(x).decode, x.state)):
        (want, written), (out, pools) = run(one, ops), run(x, ops, layer=np.array(2, np.int32))
        assert_same((out, pools), (want, jax.tree.map(lambda a, b: np.stack([*a[:2], b]), before, written)))
        for outside in (-1, 3):
            assert_same(run(x, ops, layer=np.array(outside, np.int32)), (np.zeros_like(want), before))
    assert_same(x.replace(scratch=one.scratch).verify(ops, layer=2), one.verify(ops))


def test_no_requests(ops):
    x = problem([], 1, heads=1)
    assert_same(x.verify(ops), (x.gate, x.scratch))
    assert_same(x.decode(ops), (x.gate[:, 0], x.state))
    assert_same(ops.kda_commit(x.state, x.scratch, x.slots, x.slots), x.state)
