"""Decode, verify and commit of gated delta nets: grouped heads, one decay a head, and SGLang's windows."""

import functools

import jax
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import pallas_kernels as pk
from pallas_kernels import bridge
from tests.delta.support import Layer, cut, error
from tests.kda.support import assert_close
from tests.support import BF16, INT_MAX, REFERENCE, arrays, assert_same, ints, tensors

SEEDS = st.integers(0, 2**16)
SLOTS = st.permutations([0, 1, 2, 3, -1, -1, 5, INT_MAX]).map(lambda slots: slots[:3])
GROUPED = dict(heads=(2, 4), channels_first=True)
THREES = dict(heads=(1, 3), dtype=BF16, norm=True, bias=True)


@pytest.mark.parametrize(("variant", "tokens", "ring"), [(GROUPED, 4, False), (THREES, 3, True)])
@given(slots=SLOTS, rows=SLOTS, seed=SEEDS)
def test_verify_and_commit_match_the_reference(ops, variant, tokens, ring, slots, rows, seed):
    layer = Layer("gdn", seed=seed, **variant)
    x = layer.arguments(slots, 3, tokens) | dict(scratch=layer.scratch(tokens + 1, ring), scratch_rows=ints(*rows))
    (out, scratch), (want, written) = ops.gdn_verify(**x), REFERENCE.gdn_verify(**x)
    assert_close(out, want)
    assert_close(scratch, written, x["scratch"])
    assert_same(scratch.conv, written.conv)
    commit = x["state"], written, x["slots"], layer.rng.integers(0, tokens + 1, 3, np.int32)
    got, want = (each.kda_commit(*commit, scratch_rows=x["scratch_rows"]) for each in (ops, REFERENCE))
    assert_close(got, want, x["state"])
    assert_same(got.conv, want.conv)


@pytest.mark.parametrize("variant", [GROUPED, THREES, dict(heads=(1, 9), norm=True, activations=np.float16)])
@given(slots=SLOTS, seed=SEEDS)
def test_decode_matches_the_reference(ops, variant, slots, seed):
    """Nine heads fit no cluster, so their windows take a second kernel."""
    x = Layer("gdn", seed=seed, **variant).arguments(slots, 3)
    (out, state), (want, written) = ops.gdn_decode(**x), REFERENCE.gdn_decode(**x)
    assert_close(out, want)
    assert_close(state, written, x["state"])
    assert_same(state.conv, written.conv)


@pytest.mark.parametrize("kernels", ["sm80"], indirect=True)
def test_decode_needs_no_clusters(torch_ops):
    x = Layer("gdn", **THREES).arguments([4, -1, 0], 3)
    assert_close(torch_ops.gdn_decode(**x), REFERENCE.gdn_decode(**x))


def test_verify_is_the_recurrence_in_float64(torch_ops):
    layer = Layer("gdn", **GROUPED)
    x = layer.arguments([3], 1, 4) | dict(scratch=layer.scratch(4, ring=False))
    want_out, want_state = layer.in_float64(cut(x, 0), 0)
    for each in torch_ops, REFERENCE:
        out, scratch = each.gdn_verify(**x)
        assert error(out[0], want_out) < 2**-8 and error(scratch.recurrent[0, 3], want_state) < 2**-14


@pytest.mark.parametrize("ring", [False, True])
def test_verify_commit_and_decode_agree_bit_for_bit(torch_ops, ring):
    layer = Layer("gdn", **GROUPED, norm=True)
    x = layer.arguments([3, 0], 2, 4)
    (out, scratch), state = torch_ops.gdn_verify(**x, scratch=layer.scratch(4, ring)), x["state"]
    for token in range(4):
        decoded, state = torch_ops.gdn_decode(**cut(x, slice(None), token) | dict(state=state))
        assert_same(out[:, token], decoded)
        assert_same(torch_ops.kda_commit(x["state"], scratch, x["slots"], ints(token + 1, token + 1)), state)


def test_the_chunked_form_changes_only_last_bits_of_the_output(torch_ops):
    layer = Layer("gdn", **GROUPED)
    x = layer.arguments([3, 0], 2, 9) | dict(scratch=layer.scratch(9, ring=True))
    (out, ring), (want, written) = torch_ops.gdn_verify(**x, chunked=True), torch_ops.gdn_verify(**x)
    assert_same(ring, written)
    assert error(out, want) < 2**-11


@pytest.mark.usefixtures("kernels")
def test_a_chains_windows_may_slide_along_one_row_of_columns():
    layer = Layer("gdn", **GROUPED)
    x = layer.arguments([3, 0], 2, 4) | dict(scratch=layer.scratch(4, ring=False))
    (_, want), given = REFERENCE.gdn_verify(**x), tensors(x)
    sliding = tensors(layer.windows(layer.pool, columns=6)).unfold(2, 3, 1).transpose(1, 2)
    given["scratch"] = pk.KdaSnapshots(given["scratch"].recurrent, sliding)
    bridge.gdn_verify(**given, implementation="pallas")
    assert_same(sliding[:2], want.conv[:2])
    accepted = tensors(ints(2, 4))
    state = bridge.kda_commit(given["state"], given["scratch"], given["slots"], accepted, implementation="pallas")
    assert_same(arrays(state.conv)[[3, 0]], want.conv[[0, 1], [1, 3]])
    with pytest.raises(ValueError, match=r"scratch\.conv, for a tree, must have rows that do not overlap"):
        bridge.gdn_verify(**given, parents=torch.zeros_like(given["slots"])[:, None].repeat(1, 4))


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (
            "qkv",
            lambda x: x[..., :-128],
            "qkv must have .* with the 4 value heads a multiple of the key heads, got 896",
        ),
        ("gate", lambda x: x[..., None], "gate must be"),
        ("beta", lambda x: x[..., :2], r"beta must be .* \[2, 3, 4\]"),
        ("scratch", lambda x: pk.KdaRing(x.v, *list(vars(x).values())[1:]), r"scratch\.k must be .* 2, L, 128\]"),
        ("scratch", lambda x: pk.KdaRing(x.k, x.v, x.v.astype("f4"), x.beta, x.conv), r"scratch\.log_decay must be"),
    ],
)
def test_a_bad_argument_is_named(name, change, message):
    layer = Layer("gdn", **GROUPED)
    x = layer.arguments([3, 0], 2, 3) | dict(scratch=layer.scratch(3, ring=True))
    with pytest.raises(ValueError, match=message):
        REFERENCE.gdn_verify(**x | {name: change(x[name])})


@pytest.mark.parametrize(("gate", "key_heads", "layers"), [("gdn", 2, None), ("gdn", 4, 3), ("kda", None, 2)])
def test_the_pools_that_we_make_fit_the_ops(gate, key_heads, layers):
    pools, each = pk.DeltaPools(4, key_heads, layers, np.float16, BF16), [128] * (gate == "kda")
    inputs = (np.zeros((2, 5, *shape), np.float16) for shape in ([pools.channels], [4, *each], [4]))
    weights = pk.KdaWeights(np.zeros((pools.channels, 4), BF16), np.zeros(4, BF16), np.zeros([4, *each], BF16).ravel())
    given, bound = (*inputs, weights, pools.state(3), ints(0, 2)), dict(lower_bound=None) if each else {}
    for scratch in pools.snapshots(2, 5), pools.ring(3, 5):
        verify = functools.partial(getattr(pk, f"{gate}_verify"), layer=layers and 1, **bound)
        assert jax.eval_shape(verify, *given, scratch)[0].shape == (2, 5, 4, 128)
    with pytest.raises(ValueError, match="key_heads must divide the 4 heads"):
        pk.DeltaPools(4, 3)
    with pytest.raises(ValueError, match="tokens"):
        pools.ring(3, 65)
