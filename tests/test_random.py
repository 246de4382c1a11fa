"""Random calls of every op against its reference: 130 of each on a GPU, and a few small ones in the interpreter."""

import jax
import numpy as np
import pytest
import torch

from pallas_kernels import bridge
from tests.agreement import assert_agree, reference
from tests.guarded import Guards
from tests.random_calls import NAMES, random_call
from tests.support import ON_GPU, Ops, arrays, has_kernels, map_arrays, tensors

pytestmark = pytest.mark.usefixtures("kernels")
SHAPES, DRAWS, SCALE = (10, 13, 1) if ON_GPU else (1, 2, 1 / 64)
MAY_HAVE_SURPLUS = "top_k", "best_candidates", "keep_tails", "merge_best_blocks"


def with_surplus(x):
    padding = [(0, 0)] * (x.ndim - 2) + [(0, 2), (0, 3)]
    return np.pad(x, padding, constant_values=-1 if x.dtype == np.int32 else -np.inf)


@pytest.mark.parametrize("shape", range(SHAPES))
@pytest.mark.parametrize("name", NAMES)
def test_an_op_equals_its_reference_and_writes_nothing_else(name, shape, pytestconfig):
    if not has_kernels(name, pytestconfig.getoption("--arch")):
        pytest.skip("it has no kernels there")
    for seed in range(DRAWS):
        arguments, guards = random_call(name, shape, seed, SCALE), Guards()
        want = reference(name, arguments)
        if shape % 5 == 4 if ON_GPU else seed == 0:
            assert_agree(name, arguments, getattr(Ops("jax"), name)(**arguments), want)
        has_out = shape % 3 == 2 if ON_GPU else seed == 1
        if has_out and (name in MAY_HAVE_SURPLUS or name.startswith("select")):
            want = map_arrays(with_surplus, want)
            arguments["out"] = map_arrays(lambda x: np.full_like(x, 85), want)
        assert_agree(name, arguments, arrays(guards.call(name, guards.place(arguments, shape))), want)
        guards.assert_nothing_else_changed()


@pytest.mark.parametrize("stray", ["results", "inputs"])
def test_the_guards_notice_one_stray_byte(stray):
    guards = Guards()
    guards.call("keep_tails", guards.place(random_call("keep_tails", 0, 0, SCALE), 0))
    guards.rooms[-1 if stray == "results" else 0][guards.margin - 1] = 0
    with pytest.raises(AssertionError):
        guards.assert_nothing_else_changed()


def as_bytes(tree):
    """Never copies, since the replays write their inputs through these."""
    return [x.view(-1).view(torch.uint8) for x in jax.tree.leaves(tree) if isinstance(x, torch.Tensor)]


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "shape"), [*((name, 1) for name in NAMES), ("select_and_publish", 2)])
def test_ten_thousand_replays_follow_their_inputs_in_flat_memory(name, shape):
    function, variants, answers = getattr(bridge, name), [], []
    for seed in range(16):
        arguments = random_call(name, shape, seed)
        variants.append(as_bytes(tensors(arguments)))
        got = function(**(captured := tensors(arguments)))
        assert_agree(name, arguments, arrays(got), reference(name, arguments))
        answers.append(torch.cat(as_bytes(got)))
    inputs, expected, wrong = as_bytes(captured), answers[0].clone(), torch.tensor(0, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="relaxed"):
        wrong += (torch.cat(as_bytes(function(**captured))) != expected).any()
    memory = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
    for i in np.random.default_rng(0).integers(0, len(variants), 10_000):
        torch._foreach_copy_([*inputs, expected], [*variants[i], answers[i]])
        graph.replay()
    assert wrong.item() == 0 and (torch.cuda.memory_allocated(), torch.cuda.memory_reserved()) == memory
    expected.bitwise_not_()
    graph.replay()
    assert wrong.item() == 1
