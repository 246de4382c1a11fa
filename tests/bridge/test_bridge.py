"""Direct launch over torch tensors as an engine holds them."""

import inspect
import threading

import jax
import numpy as np
import pytest
import torch

import pallas_kernels as pk
from pallas_kernels import bridge, reference
from tests.support import (
    BOTH,
    DEVICE,
    REFERENCE,
    arrays,
    assert_same,
    candidate_lists,
    ints,
    map_arrays,
    padded,
    problem,
    run_python,
    stable_top_k,
    tensors,
)

pytestmark = pytest.mark.usefixtures("kernels")
GUARD = 85


def spaced(x, gap=16, step=1):
    """The same values in a view with a gap after each row, and `step` between elements."""
    room = torch.full((*x.shape[:-1], x.shape[-1] * step + gap), GUARD, dtype=x.dtype, device=x.device)
    return room[..., : x.shape[-1] * step : step].copy_(x)


def step(ops, layers, **options):
    """Three dense layers, a source, and four consumers of its publication."""
    dense = [ops.select_dense(*x, **options) for x in layers[:3]]
    source, blocks = ops.select_and_publish(*layers[3], **options, num_candidates=256)
    consume = lambda x: ops.select_from_candidates(*x[:2], *layers[3][2:], blocks, is_sorted=True, **options)  # noqa: E731
    return [*dense, source, *map(consume, layers[4:]), blocks]


def step_inputs(lengths, seed):
    layers = [
        problem([n // ratio for n in lengths], 40000 // ratio, seed=seed + i, ratio=ratio, table_page=None, pages=300)
        for i, ratio in enumerate([2, 2, 2, 1, 1, 1, 1, 1])
    ]
    layers[3].table.slots[0, 64:128] = -1 if seed else 0
    return [list(x) for x in layers]


@pytest.mark.parametrize("table_page", [64, None])
def test_strided_views_and_int64_indices(table_page):
    x, blocks = problem([700, 0, 129], 1024, table_page=table_page), candidate_lists(0, 3, 40, 1024)
    q, weights, cache, table, lengths = tensors(list(x))
    table = map_arrays(lambda t: spaced(t, 3, 2), table, torch.Tensor)
    views = spaced(q, 1, 2), spaced(weights, 1, 2), spaced(cache, 4096), table, spaced(lengths.long(), 0, 3)
    assert table.requests.dtype == torch.int64
    assert_same(bridge.fp4_scores(*views), REFERENCE.fp4_scores(*x))
    got = bridge.select_from_candidates(*views, spaced(tensors(blocks), 5), k=64)
    assert_same(got, REFERENCE.select_from_candidates(*x, blocks, k=64))


def test_int64_lengths_saturate():
    got = bridge.top_k(torch.ones(3, 4, device=DEVICE), 4, tensors(np.int64([2**32 + 1, -(2**32) + 1, 2**31])))
    assert_same(got, ints([0, 1, 2, 3], [-1] * 4, [0, 1, 2, 3]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_scores_at_any_address_and_row_stride(dtype):
    room = torch.randn(5, 1111, device=DEVICE).to(dtype)
    for first in range(9):
        scores, lengths = room[:, first : first + 1000], ints(1000, 999, 500, 9, 0)
        assert_same(bridge.top_k(scores, 33, tensors(lengths)), stable_top_k(arrays(scores), 33, lengths))
    want = REFERENCE.best_candidates(arrays(scores), lengths, num_candidates=20)
    assert_same(bridge.best_candidates(scores, tensors(lengths), num_candidates=20), want)


@BOTH
def test_outputs_get_minus_one_in_surplus_rows_and_columns_and_nothing_beyond(implementation):
    x = problem([700, 3], 1024)
    room = torch.full((3, 6, 80), GUARD, dtype=torch.int32, device=DEVICE)
    out = pk.Selection(None, room[0, :5, :64]), room[1, :3, :12]
    got = bridge.select_and_publish(*tensors(list(x)), k=50, num_candidates=9, out=out, implementation=implementation)
    assert got[0].positions is None and got[0].slots is out[0].slots and got[1] is out[1]
    want = np.full(room.shape, GUARD, np.int32)
    want[0, :5, :64] = want[1, :3, :12] = -1
    selection, want[1, :2, :9] = REFERENCE.select_and_publish(*x, k=50, num_candidates=9)
    want[0, :2, :50] = selection.slots
    assert_same(room, want)


def test_the_dlpack_fallback_gives_the_same_selections(unknown_jax):
    layers = tensors(step_inputs([3000, 70], 0))
    want = step(bridge, layers, implementation="pallas")
    with unknown_jax():
        assert_same(step(bridge, layers, implementation="pallas"), want)
        shifted = torch.cat([layers[0][0].flatten()[:8], layers[0][0].flatten()])[8:].view_as(layers[0][0])
        for q in spaced(layers[0][0]), shifted:
            assert_same(bridge.select_dense(q, *layers[0][1:]), want[0])


@pytest.mark.gpu
def test_a_graph_of_the_whole_step_follows_changed_inputs():
    layers = [[spaced(x[0]), x[1], spaced(x[2]), *x[3:]] for x in tensors(step_inputs([64, 64, 64], 0))]
    for _ in range(2):
        step(bridge, layers)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step(bridge, layers)
    for seed, lengths in enumerate([[9000, 3, 0], [40000, 16385, 700], [1, 65, -2], [33000, 33000, 33000]], 1):
        fresh = step_inputs(lengths, 10 * seed)
        jax.tree.map(torch.Tensor.copy_, layers, tensors(fresh))
        graph.replay()
        assert_same(results, step(REFERENCE, fresh))


@pytest.mark.gpu
def test_a_graph_of_top_k_follows_changed_inputs():
    scores, lengths, pages = tensors(
        (np.zeros((4, 300000), np.float32), ints(0, 0, 0, 0), np.zeros((4, 4800), np.int32))
    )
    call = lambda: bridge.top_k(scores, 512, lengths, table=pk.PageTable(pages, 64))  # noqa: E731
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = call()
    for longest in (300000, 600, 20000, 300000):
        scores.normal_(), lengths.random_(longest // 2, longest), pages.random_(10**6)
        graph.replay()
        assert_same(got, REFERENCE.top_k(*arrays((scores, 512, lengths)), table=arrays(pk.PageTable(pages, 64))))


@pytest.mark.gpu
def test_a_page_that_goes_bad_after_capture_becomes_invisible():
    x, keys = problem([192], 192, pages=8, lines=1), torch.randn(512, 128, dtype=torch.bfloat16, device="cuda")
    x.table.pages[0] = [3, 0, 5]
    q, _, _, table, lengths = given = tensors(list(x))

    def call():
        blocks = bridge.select_blocks(q, keys, table, lengths, k=3, block_size=64)
        return bridge.fp4_scores(*given), bridge.select_dense(*given, k=192).positions, blocks[0]

    want = call()[0]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = call()
    table.pages[0, 1], want[0, 64:128] = 8, -torch.inf
    graph.replay()
    assert_same(got, (want, padded([[*range(64), *range(128, 192)]], 192), ints([0, 2, -1])))


@pytest.mark.gpu
def test_inputs_written_by_a_kernel_that_admits_its_successor_early():
    """Each scorer starts, and looks at its inputs, while `top_k` has yet to write its lengths, table or candidates."""
    q, weights, cache, _, _ = tensors(list(problem([0, 0], 64, pages=4096)))
    noise = torch.empty(24, 2, 4096, device="cuda")
    lengths, pages, blocks = (torch.zeros(2, n, dtype=torch.int32, device="cuda") for n in (1, 64, 300))

    def layers(between=lambda: None):
        for i in range(24):
            out, width = [(lengths, 4096), (pages, 4096), (blocks, 512)][i % 3]
            bridge.top_k(noise[i, :, :width], out.shape[1], out=out)
            arguments = q, weights, cache, pk.PageTable(pages, 64), lengths[:, 0], blocks
            between()
            yield bridge.select_from_candidates(*arguments, k=64, is_sorted=True)

    noise.normal_()
    list(layers())
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = list(layers())
    for _ in range(5):
        noise.normal_()
        graph.replay()
        assert_same(got[3:], list(layers(torch.cuda.synchronize))[3:])


@pytest.mark.gpu
def test_calls_neither_wait_for_the_device_nor_copy_the_cache():
    x = tensors(list(problem([500, 9], 512, pages=20000)))
    x[2] = spaced(x[2])
    bridge.select_dense(*x)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    torch.cuda._sleep(2 * 10**9)
    for _ in range(20):
        bridge.select_dense(*x)
    assert not torch.cuda.current_stream().query()
    assert torch.cuda.memory_allocated() == before and torch.cuda.max_memory_allocated() - before < 2**16


@pytest.mark.gpu
def test_two_threads_on_two_streams():
    rows = torch.randn(2, 1, 131072, device="cuda")
    results = [[], []]

    def work(i):
        with torch.cuda.stream(torch.cuda.Stream()):
            results[i] += [bridge.top_k(rows[i], 512) for _ in range(200)]

    torch.cuda.synchronize()
    threads = [threading.Thread(target=work, args=(i,)) for i in range(2)]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    torch.cuda.synchronize()
    for row, got in zip(rows, results, strict=True):
        assert_same(torch.cat(got), stable_top_k(arrays(row), 512).repeat(200, 0))


@pytest.mark.parametrize("name", reference.__all__)
def test_the_reference_takes_the_same_arguments(name):
    ours, theirs = (inspect.signature(getattr(module, name)).parameters for module in (pk, reference))
    for_ranks = ["axis_name", "replicas", "split", "expected_length"] * ("axis_name" in ours)
    expected = [x for x in ours.values() if x.name not in ("implementation", *for_ranks)]
    assert [(x.name, x.default) for x in theirs.values()] == [(x.name, x.default) for x in expected]


def test_arguments_may_come_in_any_order_and_wrong_ones_are_named():
    scores, lengths, starts = tensors((np.float32([[5, 4, 3, 9]]), ints(2), ints(1)))
    for _ in range(2):
        assert_same(bridge.top_k(scores, 3, lengths, starts=starts), ints([0, 1, -1]))
        assert_same(bridge.top_k(starts=starts, lengths=lengths, k=3, scores=scores), ints([0, 1, -1]))
        assert_same(bridge.top_k(starts=lengths, lengths=starts, k=3, scores=scores), ints([0, -1, -1]))
    for arguments, message in (
        (dict(), "missing 1 required positional argument: 'k'"),
        (dict(k=1, dim=1), "argument 'dim'"),
    ):
        with pytest.raises(TypeError, match=rf"top_k\(\) .*{message}"):
            bridge.top_k(scores, **arguments)


def test_a_call_first_made_outside_inference_mode_is_quick_inside_it(monkeypatch):
    scores = torch.randn(2, 70, device=DEVICE)
    want = bridge.top_k(scores, 3)
    with torch.inference_mode():
        bridge.top_k(scores := scores.clone(), 3)
        monkeypatch.setattr(bridge.arguments, "describe", lambda *_: pytest.fail("it was planned again"))
        assert_same(bridge.top_k(scores, 3), want)


def test_importing_starts_nothing():
    script = """
import sys, pallas_kernels
assert "torch" not in sys.modules
import pallas_kernels.bridge, torch
from pallas_kernels.gpu import unstable
print(torch.cuda.is_initialized(), unstable.backends_have_started())
"""
    assert "False False" in run_python("-c", script)


@pytest.mark.gpu
@pytest.mark.alone
def test_jax_reserves_no_memory_beside_torch():
    script = """
import torch
from pallas_kernels import bridge
from pallas_kernels.gpu import unstable
scores = torch.randn(2, 100, device="cuda")
bridge.top_k(scores, 3)
print("started:", unstable.backends_have_started())
bridge.top_k(scores, 3, implementation="xla")
import jax
print("small pool:", jax.devices()[0].memory_stats()["pool_bytes"] < 2**28)
size = torch.cuda.mem_get_info()[1] * 8 // 10
print("allocated:", len(torch.empty(size, dtype=torch.uint8, device="cuda")) == size)
"""
    output = run_python("-c", script, on_demand=False)
    assert "started: False" in output and "small pool: True" in output and "allocated: True" in output


@pytest.mark.gpu
def test_a_warning_names_the_setting_if_jax_came_first():
    script = """
import jax, torch
jax.numpy.zeros(1)
from pallas_kernels import bridge
bridge.top_k(torch.randn(2, 100, device="cuda"), 3)
"""
    output = run_python("-c", script, on_demand=False, XLA_PYTHON_CLIENT_MEM_FRACTION="0.02")
    assert "set XLA_PYTHON_CLIENT_PREALLOCATE=false" in output
