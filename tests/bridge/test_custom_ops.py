"""The ops under `torch.library` and `torch.compile`."""

import jax
import pytest
import torch

from pallas_kernels import bridge
from pallas_kernels.bridge import custom_ops
from pallas_kernels.bridge.arguments import torch_dtype
from tests.calls import CALLS
from tests.support import DEVICE, ON_GPU, assert_same, tensors

pytestmark = pytest.mark.usefixtures("kernels")
BACKEND = "inductor" if ON_GPU else "aot_eager"


def arguments(name, monkeypatch):
    """All that the function passes on, defaults included."""
    seen = []
    with monkeypatch.context() as patch:
        patch.setattr(torch.compiler, "is_compiling", lambda: True)
        patch.setattr(custom_ops, "call", lambda op, given: seen.append(given))
        getattr(bridge, name)(**tensors(CALLS[name]))
    return seen[0]


@pytest.mark.parametrize("name", CALLS)
def test_opcheck(name, monkeypatch):
    custom = custom_ops.REGISTRY[name]
    overloads = getattr(torch.ops.pallas_kernels, name)
    given = arguments(name, monkeypatch)
    for key in given.keys() & {"keys", "q"}:  # opcheck cannot compare FP8 tensors.
        given[key] = given[key].bfloat16()
    torch.library.opcheck(overloads.default, tuple(custom.flatten(given)))
    if "out" in overloads.overloads() and name != "prepare_fp8_queries":
        given["out"] = custom.op.results(
            lambda shape, dtype: torch.zeros(shape, dtype=torch_dtype(dtype), device=DEVICE), **given
        )
        torch.library.opcheck(overloads.out, tuple(custom.flatten(given)))


@pytest.mark.parametrize("name", CALLS)
def test_a_compiled_call_is_one_graph_and_equals_the_eager_one(name):
    torch.compiler.reset()
    eager, traced = tensors(CALLS[name]), tensors(CALLS[name])
    function = getattr(bridge, name)
    assert_same(
        torch.compile(lambda given: function(**given), fullgraph=True, backend=BACKEND)(traced), function(**eager)
    )
    assert_same(*([x for x in jax.tree.leaves(given) if torch.is_tensor(x)] for given in (traced, eager)))


def test_the_options_for_ranks_may_be_passed_as_none():
    given = tensors(CALLS["select_blocks"])
    compiled = torch.compile(lambda x: bridge.select_blocks(**x, group=None), fullgraph=True, backend="aot_eager")
    assert_same(compiled(given), bridge.select_blocks(**given))


def test_one_graph_serves_every_shape_and_fills_an_output():
    graphs = []

    @torch.compile(fullgraph=True, dynamic=True, backend=lambda graph, _: graphs.append(graph) or graph)
    def select(scores, pages, out):
        bridge.top_k(2 * scores, 5, table=bridge.PageTable(pages, 8), out=bridge.Selection(None, out))
        return bridge.top_k(scores, 5) + 1

    for rows, width in ((3, 100), (4, 200), (7, 900)):
        scores, out = torch.randn(rows, width, device=DEVICE), torch.zeros(rows, 6, dtype=torch.int32, device=DEVICE)
        got = select(scores, torch.arange(120, dtype=torch.int32, device=DEVICE).repeat(rows, 1), out)
        assert_same([got - 1, out[:, :5], out[:, 5]], [*[bridge.top_k(scores, 5)] * 2, 0 * out[:, 5] - 1])
    assert len(graphs) == 1
