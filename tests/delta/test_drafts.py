"""Trees of drafts, packed drafts of uneven length, and a slot for each token, with both gates."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import pallas_kernels as pk
from tests.delta.support import FAMILIES, Layer, cut, error, path_to, random_parents
from tests.kda.support import assert_close
from tests.support import BF16, INT_MAX, REFERENCE, assert_same, ints

SEEDS = st.integers(0, 2**16)
EVERY = slice(None)


@pytest.mark.parametrize(
    ("family", "nodes", "ring", "variant"),
    [("gdn", 7, False, dict(channels_first=True)), ("kda", 6, True, dict(heads=(1, 1), norm=True, dtype=BF16))],
)
@given(slots=st.permutations([0, 1, 2, 3, 4, -1, 5]), seed=SEEDS)
def test_trees_match_the_reference_whatever_their_parents(ops, family, nodes, ring, variant, slots, seed):
    layer = Layer(family, seed=seed, **variant)
    rng, x = layer.rng, layer.arguments(slots[:2], 2, nodes) | dict(scratch=layer.scratch(nodes + 1, ring))
    bad = rng.choice(ints(-1, -(2**31), INT_MAX, nodes - 1, 64), (2, nodes))
    parents = np.where(rng.random(bad.shape) < 0.2, bad, random_parents(rng, 2, nodes))
    (out, scratch), (want, written) = (layer.run(each, "verify", x, parents=parents) for each in (ops, REFERENCE))
    assert_close(out, want)
    assert_close(scratch, written, x["scratch"])
    assert_same(scratch.conv, written.conv)
    commit = x["state"], written, x["slots"], rng.integers(0, nodes + 2, 2, np.int32)
    more = dict(parents=parents, track_slots=ints(*slots[2:4]), track_steps=rng.integers(-1, 3, 2, np.int32))
    got, want = ops.kda_commit(*commit, **more), REFERENCE.kda_commit(*commit, **more)
    assert_close(got, want, x["state"])
    assert_same(got.conv, want.conv)


@pytest.mark.parametrize(("family", "nodes", "ring"), [("gdn", 64, True), ("kda", 35, False)])
def test_a_node_has_the_bits_of_decoding_its_path(torch_ops, family, nodes, ring):
    layer = Layer(family, heads=(1, 1), pool=2)
    x, parents = layer.arguments([1], 1, nodes), random_parents(np.random.default_rng(3), 1, nodes)
    parents[0, -20:] = np.arange(nodes - 21, nodes - 1)  # Longer than what a commit replays at a time.
    out, scratch = layer.run(torch_ops, "verify", x, scratch=layer.scratch(nodes, ring), parents=parents)
    for leaf in nodes - 1, nodes - 22:
        states, path = [x["state"]], path_to(parents[0], leaf)
        for node in path:
            decoded, state = layer.run(torch_ops, "decode", cut(x, EVERY, node), state=states[-1])
            assert_same(out[:, node], decoded)
            states.append(state)
        tracking = dict(track_slots=ints(0), track_steps=ints(path[len(path) // 2]))
        got = torch_ops.kda_commit(x["state"], scratch, x["slots"], ints(leaf + 1), parents=parents, **tracking)
        for slot, want in enumerate([states[1 + len(path) // 2], states[-1]]):
            assert_same((got.recurrent[slot], got.conv[slot]), (want.recurrent[1], want.conv[1]))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_long_chain_is_a_tree_and_so_is_the_chunked_form(torch_ops, family):
    layer = Layer(family, heads=(1, 1), pool=2)
    x = layer.arguments([1], 1, 19) | dict(scratch=layer.scratch(19, ring=True))
    out, _ = layer.run(torch_ops, "verify", x)
    assert error(out[0], layer.in_float64(cut(x, 0), 0)[0]) < 2**-8
    x["parents"] = random_parents(layer.rng, 1, 19)
    (chunked, ring), (want, written) = (layer.run(torch_ops, "verify", x, chunked=flag) for flag in (True, False))
    assert_same(ring, written)
    assert error(chunked, want) < 2**-11 < error(out, want)


@pytest.mark.parametrize(
    ("family", "is_tree", "ring", "norm"),
    [("gdn", False, False, True), ("kda", False, True, False), ("gdn", True, True, False)],
)
@given(counts=st.lists(st.integers(0, 6), min_size=4, max_size=4), seed=SEEDS)
def test_packed_drafts_match_the_reference(ops, family, is_tree, ring, norm, counts, seed):
    """The first count is that of the rows before any request's, and a request may exceed its room of five."""
    layer = Layer(family, norm=norm, seed=seed)
    x = layer.arguments(layer.rng.permutation([0, 2, 4, -1])[:3], 20) | dict(scratch=layer.scratch(5, ring))
    x |= dict(
        row_starts=np.cumsum(counts, dtype=np.int32), parents=random_parents(layer.rng, 3, 5) if is_tree else None
    )
    (out, scratch), (want, written) = layer.run(ops, "verify", x), layer.run(REFERENCE, "verify", x)
    assert_close(out, want, np.zeros_like(want))
    assert_close(scratch, written, x["scratch"])
    assert_same(scratch.conv, written.conv)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_packed_request_has_the_bits_that_it_has_alone(torch_ops, family):
    layer = Layer(family, norm=family == "gdn")
    x = layer.arguments([4, 0, 2], 20) | dict(scratch=layer.scratch(5, ring=family == "kda"))
    out, _ = layer.run(torch_ops, "verify", x, row_starts=ints(0, 5, 5, 8))
    alone, _ = layer.run(torch_ops, "verify", cut(x, None, slice(5, 8)), slots=ints(2))
    assert_same(out[5:8], alone[0])
    assert out[:8].all(-1).any() and not out[8:].any()


@pytest.mark.parametrize(("family", "is_packed"), [("gdn", True), ("kda", False)])
@given(
    slots=st.permutations([0, *range(10), -1]), accepted=st.lists(st.integers(0, 4), min_size=3, max_size=3), seed=SEEDS
)
def test_a_slot_for_each_token_matches_the_reference(ops, family, is_packed, slots, accepted, seed):
    layer, table = Layer(family, pool=9, channels_first=is_packed, seed=seed), ints(*slots[:9]).reshape(3, 3)
    x = layer.arguments(table[:, 0], *([9] if is_packed else [3, 3]), columns=5)
    x |= dict(token_slots=table, accepted=ints(*accepted), skip_slot=0)
    x |= dict(row_starts=ints(0, *layer.rng.integers(0, 4, 3).cumsum())) if is_packed else {}
    (out, state), (want, written) = layer.run(ops, "decode", x), layer.run(REFERENCE, "decode", x)
    assert_close(out, want, np.zeros_like(want))
    assert_close(state, written, x["state"])
    assert_same(state.conv, written.conv)


@pytest.mark.parametrize("family", FAMILIES)
def test_steps_with_a_slot_for_each_token_are_the_accepted_tokens_decoded(torch_ops, family):
    layer, table, accepted = Layer(family), ints(2, 4, 1)[None], 1
    pools = layer.state(columns=5)
    plain = pk.KdaState(pools.recurrent, np.ascontiguousarray(pools.conv[:, :3]))
    for now in 2, 3, 1, 3:
        x = layer.arguments([2], 1, 3)
        out, pools = layer.run(
            torch_ops, "decode", x, state=pools, token_slots=table, accepted=ints(accepted), skip_slot=0
        )
        for token in range(accepted := now):
            decoded, plain = layer.run(torch_ops, "decode", cut(x, EVERY, token), state=plain)
            assert_same(out[:, token], decoded)


@pytest.mark.parametrize(
    ("phase", "changes", "message"),
    [
        ("verify", dict(parents=np.zeros((2, 4), "i4")), r"parents must be int32 or int64 \[2, 3\]"),
        ("verify", dict(row_starts=ints(0, 3, 6)), r"qkv must be .* \[rows, channels\]"),
        ("decode", dict(accepted=ints(1, 1)), "token_slots and accepted must be given together"),
        (
            "decode",
            dict(accepted=ints(1, 1), token_slots=np.ones((2, 3), "i4")),
            r"state\.conv must be .* \[5, 5, 512\]",
        ),
    ],
)
def test_a_bad_argument_is_named(phase, changes, message):
    layer = Layer("gdn")
    x = layer.arguments([3, 0], 2, 3) | (dict(scratch=layer.scratch(3, ring=True)) if phase == "verify" else {})
    with pytest.raises(ValueError, match=message):
        layer.run(REFERENCE, phase, x, **changes)
