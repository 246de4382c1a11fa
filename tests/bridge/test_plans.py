"""The host's side of a call: few kernels for any traffic, and few plans."""

import gc
import operator
import threading
import weakref

import jax
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import pallas_kernels as pk
from bench.indexer import traffic
from pallas_kernels import bridge, dispatch
from pallas_kernels.bridge import direct, loading, plans
from pallas_kernels.bridge.symbols import Trace
from pallas_kernels.gpu.buffer import bucket
from pallas_kernels.gpu.devices import H100
from tests.calls import CALLS
from tests.support import DEVICE, REFERENCE, arrays, assert_same, problem, recording_kernels, stable_top_k, tensors


@pytest.fixture
def planned(monkeypatch):
    """The plans that are made for an H100. Nothing is launched."""
    made, make = [], direct.Plan.__init__
    monkeypatch.setattr(direct.Plan, "__init__", lambda plan, *rest: (make(plan, *rest), made.append(plan))[0])
    monkeypatch.setattr(direct.Plan, "_interpret", lambda *_: None)
    plans.sites.clear()
    with dispatch.targeting(H100, interpreted=True):
        yield made


def kernels_of(made):
    return {step.kernel for plan in made for step in plan.steps}


def test_serving_traffic_needs_at_most_forty_kernels_and_none_after_warming_up(planned):
    model = traffic.Model("cpu")
    bridge.warm_up(lambda step: model.step(step, layers=1), traffic.for_warming_up(), progress=False)
    warm = kernels_of(planned)
    planned.clear(), plans.sites.clear()
    for step in traffic.record(0):
        model.step(step)
    assert 25 < len(kernels_of(planned)) <= len(warm) <= 40 and kernels_of(planned) <= warm


def test_growing_tables_strides_and_layers_are_not_planned_again(planned):
    q, weights, cache, table, _ = tensors(list(problem([0, 0], 64 * 900)), "cpu")
    for width in range(520, 900):
        live, positions = table.pages[:, :width].contiguous(), torch.zeros(2, width, dtype=torch.int64)[:, -1]
        pages = pk.PageTable(live, 64, table.requests)
        bridge.select_dense(q, weights, cache.expand(69, -1, -1), pages, positions=positions, layer=width % 69, k=width)
    assert len(planned) <= 4 and len(kernels_of(planned)) == 2


def test_69_layers_at_64_batch_sizes_need_a_plan_for_each_doubling(planned):
    one = tensors(CALLS["kda_decode"], "cpu")
    state = pk.KdaState(*(x.new_empty(69, *x.shape) for x in vars(one["state"]).values()))
    for requests in range(1, 65):
        rows = {name: one[name].new_empty(requests, *one[name].shape[1:]) for name in one if torch.is_tensor(one[name])}
        for layer in range(69):
            bridge.kda_decode(**one | rows | dict(state=state, layer=layer))
    assert len(planned) <= 8
    with pytest.raises(ValueError, match="layer must be from 0 to 68"):
        bridge.kda_decode(**one | rows | dict(state=state, layer=69))


def test_neither_k_nor_a_prompts_length_calls_for_its_own_kernel(planned):
    _, keys, table, _ = tensors(list(CALLS["select_blocks"].values())[:4], "cpu")
    for rows in range(17, 200):
        zeros = torch.zeros(rows, dtype=torch.int32)
        q, lines = torch.empty(rows, 1, 128, dtype=torch.bfloat16), pk.PageTable(table.pages, 128, zeros)
        bridge.select_blocks(q, keys, lines, zeros, rows_per_request=rows)
    assert len(kernels_of(planned)) <= 4
    planned.clear()
    for length in range(1, 3000):
        bridge.top_k(torch.empty(1, length), min(2048, length))
    assert len(kernels_of(planned)) <= 20 and len(planned) <= 40


def test_plans_are_evicted_one_by_one(planned, monkeypatch):
    monkeypatch.setattr(plans, "MOST_PLANS", 3)
    monkeypatch.setattr(plans, "MOST_SITES", 3)
    scores, pages = torch.empty(1, 9), torch.zeros(1, 9, dtype=torch.int32)

    def new_plans(call, values):
        planned.clear()
        return [call(x) is None or len(planned) for x in values]

    by_page = lambda size: bridge.top_k(scores, 1, table=pk.PageTable(pages, size))  # noqa: E731
    assert new_plans(by_page, [1, 2, 3, 1, 4, 3, 1, 4, 2]) == [1, 2, 3, 3, 4, 4, 4, 4, 5]
    given = tensors(CALLS["prepare_fp4_queries"], "cpu")
    by_scale = lambda scale: bridge.prepare_fp4_queries(**given | dict(weight_scale=scale))  # noqa: E731
    assert new_plans(by_scale, [1.0, 2.0, 3.0, 4.0, 2.0, 3.0, 1.0]) == [1, 2, 3, 4, 4, 4, 5]


def test_a_plan_for_other_sizes_launches_what_a_fresh_one_would(planned, monkeypatch):
    launched, model, steps = [], traffic.Model("cpu"), traffic.record(2)[::3]

    def note(plan, sizes, _):
        launched.append(([step.kernel for step in plan.steps], sizes))

    monkeypatch.setattr(direct.Plan, "_interpret", note)
    for step in steps:
        model.step(step, layers=1)
    reused, launched = launched, []
    for step in steps:
        plans.sites.clear()
        model.step(step, layers=1)
    assert launched == reused


def test_results_follow_sizes_that_change(kernels):
    scores = torch.randn(8, 640, device=DEVICE)
    with recording_kernels() as used:
        for rows, width, k in ((5, 10, 7), (6, 11, 1), (8, 333, 100), (7, 4097, 33), (7, 12, 34), (6, 13, 7)):
            table = pk.PageTable(torch.arange(width, dtype=torch.int32, device=DEVICE).expand(rows, width), 64)
            got = bridge.top_k(scores[:rows], k, table=table)
            assert_same(got.slots, stable_top_k(arrays(scores[:rows]), k))
    assert len(used) == 2  # One for the few picks, and one for the many.
    x = problem([700, 300], 704, heads=8)
    for width, k in (11, 5), (5, 600), (7, 2048), (1, 2049):
        y = x.replace(table=pk.PageTable(x.table.pages[:, :width], 64, x.table.requests))
        assert_same(bridge.select_dense(*tensors(list(y)), k=k), REFERENCE.select_dense(*y, k=k))


def program(a, b):
    """It uses integers in each way that a launch might."""
    whole, rest = divmod(a, 8)
    small = min(a, b) if a % 3 and b else len([None] * (b & 3))
    return bucket(a + b), -(-a // (b + 1)) << 2, whole | rest, small, (7 - b, sum(range(b >> 4))), int(b > 9 and a / 64)


@given(st.integers(0, 99), st.integers(0, 99))
def test_a_trace_gives_the_programs_results_or_none(a, b):
    trace = Trace()
    traced = trace.function(program(trace.variable(a), trace.variable(b)))
    assert traced(a, b) == program(a, b)
    assert all(traced(x, y) in (None, program(x, y)) for x in range(100) for y in range(100))


def test_a_trace_serves_other_values_until_one_is_taken_out_of_it():
    trace = Trace()
    x = trace.variable(5)
    assert [trace.function((2 * x, bucket(x)))(n) for n in (7, 9)] == [(14, 8), None]
    operator.index(x)
    assert [trace.function((2 * x,))(n) for n in (5, 7)] == [(10,), None]


def test_a_thread_that_needs_no_compiling_does_not_wait(monkeypatch):
    monkeypatch.setitem(loading.entries, ("loaded", 0), None)
    with loading._compiling:
        (thread := threading.Thread(target=loading.load, args=([("loaded", 0)],))).start()
        thread.join(20)
        assert not thread.is_alive()


@pytest.mark.parametrize("name", CALLS)
def test_a_first_call_holds_no_tensor_until_the_next_garbage_collection(planned, name):
    gc.disable()
    try:
        given = tensors(CALLS[name], "cpu")
        results = getattr(bridge, name)(**given)
        held = [weakref.ref(x) for x in jax.tree.leaves((given, results)) if torch.is_tensor(x)]
        del given, results
        assert not any(x() is not None for x in held)
    finally:
        gc.enable()
