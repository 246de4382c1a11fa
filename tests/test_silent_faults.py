"""Calls that could go wrong without a word: under tracers and autograd, while warming up, and over shared memory."""

import dataclasses

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import pallas_kernels as pk
from pallas_kernels import bridge
from tests.calls import CALLS
from tests.support import BF16, BOTH, DEVICE, REFERENCE, Ops, arrays, assert_same, ints, problem, stable_top_k, tensors

pytestmark = pytest.mark.usefixtures("kernels")
EAGER_AND_COMPILED = pytest.mark.parametrize(
    "wrap", [lambda f: f, torch.compile(fullgraph=True, backend="aot_eager")], ids=["eager", "compiled"]
)
TRACERS = {
    "make_fx": lambda f, x: make_fx(f)(x),
    "fake": lambda f, x: make_fx(f, tracing_mode="fake")(x),
    "before dispatch": lambda f, x: make_fx(f, pre_dispatch=True)(x),
    "jit": torch.jit.trace,
}


def scores(*shape):
    return torch.randn(*shape, device=DEVICE)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("tracer", TRACERS)
def test_a_tracer_records_the_custom_op(tracer):
    select, first, second = lambda x: bridge.top_k(x, 4) + 0, scores(2, 50), scores(2, 50)
    select(first)  # Its plan must not serve the traced call.
    assert_same(TRACERS[tracer](select, first)(second), stable_top_k(arrays(second), 4))


def test_a_layer_that_ranks_share_is_not_traced_as_if_it_were_whole():
    given, ranks = tensors(CALLS["select_dense"]), dict(group=lambda x: torch.cat([x, x]), rank=1, world=2)
    with pytest.raises(RuntimeError, match="with group= is no custom op"):
        make_fx(lambda q: bridge.select_dense(**given | dict(q=q), **ranks).slots)(given["q"])


def test_fake_tensors_give_fake_results_and_a_negated_view_its_own_values():
    real = scores(2, 50)
    bridge.top_k(real, 4)
    with FakeTensorMode() as mode:
        inside = bridge.top_k(fake := mode.from_tensor(real), 4)
    assert all(type(x) is type(fake) and x.shape == (2, 4) for x in (inside, bridge.top_k(fake, 4)))
    assert_same(bridge.top_k(real._neg_view(), 4), bridge.top_k(-real, 4))


@EAGER_AND_COMPILED
@pytest.mark.parametrize("options", ["plain", "all", "out"])
def test_the_values_of_top_k_have_a_gradient(wrap, options):
    x, lengths, starts = scores(2, 50).requires_grad_(), *tensors((ints(30, 2), ints(7, 0)))
    table = pk.PageTable(tensors(ints([3], [5])), 64)
    given = dict(offsets=-starts, table=table) if options == "all" else {}
    if options == "out":
        given["out"] = scores(3, 6), torch.zeros(3, 6, dtype=torch.int32, device=DEVICE)
    values = wrap(lambda x: bridge.top_k(x, 4, lengths, starts=starts, return_values=True, **given)[0])(x)
    assert_same(values[:2, :4].detach(), bridge.top_k(x.detach(), 4, lengths, starts=starts, return_values=True)[0])
    values.backward(torch.ones_like(values))
    want = np.zeros((2, 50), np.float32)
    want[0, 7 + np.argsort(-arrays(x.detach())[0, 7:37])[:4]] = want[1, :2] = 1
    assert_same(x.grad, want)


@EAGER_AND_COMPILED
@pytest.mark.parametrize(
    ("name", "argument"), [("fp4_scores", "q"), ("kda_decode", "qkv"), ("prepare_fp4_queries", "q")]
)
def test_an_op_without_a_gradient_runs_but_refuses_a_backward_pass(wrap, name, argument):
    torch.compiler.reset()
    given, function = tensors(CALLS[name]), getattr(bridge, name)
    given[argument].requires_grad_()
    got, want = (
        x[0] if isinstance(x, tuple) else x for x in (wrap(function)(**given), function(**tensors(CALLS[name])))
    )
    assert_same(got.detach(), want)
    with pytest.raises(RuntimeError, match=f"{name} has no gradient; detach"):
        got.sum().backward()


@BOTH
def test_autograd_learns_of_what_was_written(implementation):
    out, given = torch.zeros(2, 4, dtype=torch.int32, device=DEVICE), tensors(CALLS["kda_decode"])
    for written, write in (
        (out, lambda: bridge.top_k(scores(2, 50), 4, out=out, implementation=implementation)),
        (given["state"].recurrent, lambda: bridge.kda_decode(**given, implementation=implementation)),
    ):
        for _ in range(2):
            product = (torch.ones((), device=DEVICE, requires_grad=True) * written).sum()
            write()
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                product.backward()


@BOTH
def test_what_is_written_may_interleave_with_other_tensors_but_not_overlap_them(implementation):
    room, x = torch.ones(2, 17, dtype=torch.int32, device=DEVICE), scores(2, 50)
    table = pk.PageTable(tensors(ints([3], [5])), 64)

    def select(positions, slots, lengths):
        out = pk.Selection(room[:, positions : positions + 4], room[:, slots : slots + 4])
        return bridge.top_k(x, 4, room[:, lengths], table=table, out=out, implementation=implementation)

    assert select(0, 4, 16).slots[:, 0].tolist() == [192, 320]
    before = room.clone()
    for places, names in (
        ((0, 0, 16), "out.positions .* out.slots"),
        ((4, 7, 16), "out.positions .* out.slots"),
        ((0, 4, 4), "out.slots .* lengths"),  # With the alignments of the call that was planned.
    ):
        with pytest.raises(ValueError, match=f"{names}; give it memory of its own"):
            select(*places)
    assert torch.equal(room, before)


@BOTH
def test_pools_that_share_memory_are_refused(implementation):
    verify, store = tensors((CALLS["kda_verify"], CALLS["store_fp4_keys"]))
    snapshots, changed = verify["scratch"], dataclasses.replace
    for changes, message in (
        (dict(scratch=changed(snapshots, conv=snapshots.conv[:1].expand_as(snapshots.conv))), "scratch.conv must have"),
        (dict(state=changed(verify["state"], recurrent=snapshots.recurrent[:, 0])), "must not overlap state.recurrent"),
    ):
        with pytest.raises(ValueError, match=message):
            bridge.kda_verify(**verify | changes, implementation=implementation)
    with pytest.raises(ValueError, match="cache must have rows that do not overlap"):
        bridge.store_fp4_keys(
            **store | dict(cache=store["cache"][:, :1].expand(1, 9, -1)), implementation=implementation
        )


def test_warming_up_leaves_safe_values_in_out():
    with torch.inference_mode():
        out = torch.full((2, 4), 2**30, dtype=torch.int32, device=DEVICE)
    bridge.warm_up(lambda x: x.gather(1, bridge.top_k(x, 4, out=out).long()), [scores(2, 50)], progress=False)
    assert not out.any()


@pytest.mark.gpu
def test_a_graph_that_is_recorded_while_warming_up_has_the_kernel():
    select = torch.compile(lambda x: bridge.top_k(x, 7) + 1, mode="reduce-overhead")
    bridge.warm_up(lambda _: select(scores(3, 777)).clone(), range(4), progress=False)
    for _ in range(3):
        assert_same(select(x := scores(3, 777)) - 1, stable_top_k(arrays(x), 7))


@BOTH
@pytest.mark.parametrize("neighbour", [127, 200, 255])
@pytest.mark.parametrize("length", [1, 3])
def test_scale_bytes_0_and_255_whatever_their_neighbours(implementation, neighbour, length):
    """Key 0 is 4 * 2^-127 in its first element. Key 2 is all ones, under a scale of NaN."""
    x, ops = problem([length], 64, heads=8, pages=1), Ops("torch", implementation)
    x.cache[:], x.q[:], x.weights[:] = 0, 0, 1
    x.cache[0, 0], x.cache[0, 128:192], x.q[0, 0] = 6, 0x22, 2.0**100
    x.cache[0, 4096:][4:12] = [neighbour] * 4 + [255] * 4
    want = np.float32([2.0**-25, np.nan if neighbour == 255 else 0, np.nan])
    assert_same(ops.fp4_scores(*x)[0, :length], want[:length])
    assert_same(ops.select_dense(*x, k=1).positions, ints([0]))
    values = REFERENCE.dequantize_fp4(np.full(64, 0x66, np.uint8), np.uint8([0, 1, 254, 255]))
    assert_same(values[::32], np.array([2.0**-125, 2.0**-124, np.inf, np.nan], BF16))


@BOTH
def test_an_index_that_its_offset_would_carry_past_int32_is_dropped(implementation):
    offsets = np.int64([2**31 - 3, 2**32, -(2**32), -5])
    got = Ops("torch", implementation).top_k(np.ones((4, 3), np.float32), 3, offsets=offsets)
    assert_same(got, ints([2**31 - 3, 2**31 - 2, -1], [-1] * 3, [-1] * 3, [-5, -4, -3]))
