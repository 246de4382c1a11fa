"""Prefill over packed sequences, with both gates."""

import dataclasses

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from tests.delta.support import FAMILIES, Layer, assert_as_chunks_allow, cut, error
from tests.support import BF16, INT_MAX, ON_GPU, REFERENCE, Ops, assert_same, ints

pytestmark = pytest.mark.usefixtures("tiles")
TORCH = Ops("torch")
ROWS = 1000 if ON_GPU else 200
LENGTHS = st.one_of(st.sampled_from([0, 1, 2, 63, 64, 65, 128]), st.integers(0, ROWS // 2))


@pytest.mark.parametrize(
    ("framework", "family", "variant"),
    [
        ("torch", "gdn", dict(channels_first=True, dtype=BF16, bias=True)),
        ("jax", "kda", dict(heads=(1, 1), bound=-5.0)),
        pytest.param("jax", "gdn", dict(heads=(8, 24), activations=np.float16), marks=pytest.mark.gpu),
        pytest.param("torch", "kda", dict(heads=(24, 24), dtype=BF16, bias=True), marks=pytest.mark.gpu),
    ],
)
@settings(max_examples=10 if ON_GPU else 2, phases=[Phase.generate])
@given(lengths=st.tuples(*[LENGTHS] * 3), slots=st.permutations([0, 1, 2, 3, 4, -1, INT_MAX]), seed=st.integers(0, 99))
def test_prefill_matches_the_reference(framework, family, variant, lengths, slots, seed):
    layer = Layer(family, seed=seed, **variant)
    rng, x = layer.rng, layer.arguments(slots[:3], ROWS)
    x |= dict(row_starts=np.cumsum([seed % 2 * 3, 65 + lengths[0], *lengths[1:]]), has_state=rng.random(3) < 0.7)
    x |= dict(track_slots=ints(*slots[3:6]), track_lengths=rng.choice(ints(64, 64, 128, 0, 60), 3), skip_slot=4)
    x["row_starts"] = x["row_starts"].astype(np.int32)
    assert_as_chunks_allow(layer.run(Ops(framework), "prefill", x), layer.run(REFERENCE, "prefill", x), x["state"])


def one_request(layer, rows):
    return layer.arguments([3], rows) | dict(row_starts=ints(0, rows))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("kind", ["usual", "wiping", "lasting, with keys alike"])
def test_prefill_is_near_the_recurrence_in_float64(family, kind):
    layer = Layer(family, heads=(1, 1))
    x = one_request(layer, 150)
    if kind == "wiping":  # From no decay at all to a log decay of -50,000, side by side.
        x["gate"] = layer.rng.choice([-3000, -3, -3, 0, 0.3, 1, 3000], x["gate"].shape).astype(BF16)
        x["weights"] = dataclasses.replace(x["weights"], a_log=np.log(np.float32([16])))
    elif kind != "usual":
        x["gate"], x["beta"] = np.full_like(x["gate"], -12), np.full_like(x["beta"], 6)
        x["qkv"][:, :256] = x["qkv"][:1, :256] + x["qkv"][:, :256] / 8
    want_out, want_state = layer.in_float64(x, 0)
    for each, most in (TORCH, 2**-5 if "alike" in kind else 2**-7), (REFERENCE, 2**-9):
        out, state = layer.run(each, "prefill", x)
        assert error(out, want_out) < most and error(state.recurrent[3], want_state) < most


@pytest.mark.parametrize("family", FAMILIES)
def test_a_request_has_the_same_bits_in_any_batch_and_from_a_checkpoint(family):
    layer = Layer(family, heads=(1, 1))
    x = one_request(layer, 150)
    alone, after = layer.run(TORCH, "prefill", cut(x, slice(7, 147)), row_starts=ints(0, 140))
    others = 140 if ON_GPU else 1
    batch = dict(slots=ints(1, 3, *[-1] * others), row_starts=ints(0, 7, 147, *[150] * others))
    batch |= dict(track_slots=ints(-1, 0, *[-1] * others), track_lengths=np.full(2 + others, 64, np.int32))
    out, state = layer.run(TORCH, "prefill", x, **batch)
    assert_same((out[7:147], state.recurrent[3], state.conv[3]), (alone, after.recurrent[3], after.conv[3]))
    rest, state = layer.run(
        TORCH, "prefill", cut(x, slice(71, 147)), state=state, slots=ints(0), row_starts=ints(0, 76)
    )
    assert_same((rest, state.recurrent[0], state.conv[0]), (alone[64:], after.recurrent[3], after.conv[3]))


def test_nan_in_a_request_or_in_an_unused_state_stays_there():
    layer = Layer("gdn", heads=(1, 1))
    x = layer.arguments([1, 3], 70) | dict(row_starts=ints(0, 30, 65), has_state=ints(0, 1))
    want = layer.run(TORCH, "prefill", x)
    x["qkv"][30:], x["gate"][30:], x["beta"][30:], x["state"].recurrent[1], x["state"].conv[1] = [np.nan] * 5
    out, state = layer.run(TORCH, "prefill", x)
    assert_same((out[:30], out[65:], state.recurrent[1]), (want[0][:30], want[0][65:], want[1].recurrent[1]))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(row_starts=ints(0, 3, 5)), r"slots must be int32 or int64 \[2\]"),
        (dict(row_starts=ints(0), slots=ints()), "row_starts must describe at least one request"),
        (dict(track_slots=ints(1)), "track_slots and track_lengths must be given together"),
        (dict(has_state=np.ones(1, "f4")), "has_state must be int32 or int64 or bool"),
    ],
)
def test_a_bad_argument_is_named(changes, message):
    layer = Layer("gdn")
    with pytest.raises(ValueError, match=message):
        layer.run(TORCH, "prefill", one_request(layer, 5), **changes)
