"""Kernels in stock Pallas, through the tutorial's op and a few small bodies. `test_compile` compiles the former."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import dispatch, tables, tutorial
from pallas_kernels.bridge import dispatch as torch_dispatch
from pallas_kernels.bridge.tutorial import page_scores
from pallas_kernels.gpu import cache, compiler, tiles
from pallas_kernels.gpu.buffer import Buffer
from pallas_kernels.gpu.devices import A100, H100
from pallas_kernels.gpu.launcher import bind
from pallas_kernels.op import Op, no_results
from pallas_kernels.records import PageTable, SlotList, TokenTable
from tests import offline
from tests.real_sizes import IN_TILES
from tests.support import BF16, DEVICE, ON_GPU, assert_same, ints, recording_kernels, run_python, tensors

ON_HOPPER = pytest.mark.parametrize("kernels", ["sm90"], indirect=True)


def problem(rows, heads, count, held=5, seed=0):
    """Of small integers, so that every order of summation gives the same bits."""
    rng = np.random.default_rng(seed)
    q, keys = (rng.integers(-2, 3, (*shape, 128)).astype(BF16) for shape in ((rows, heads), (held, 64)))
    return q, keys, rng.integers(-1, held + 1, (rows, count), np.int32)


def answer(q, keys, pages):
    return tutorial.page_scores(q, keys, pages, implementation="xla")


@ON_HOPPER
@settings(max_examples=12 if ON_GPU else 4)
@given(st.integers(1, 300 if ON_GPU else 3), st.sampled_from([8, 24, 128]), st.integers(1, 5), st.booleans())
def test_the_tutorials_kernel_equals_its_reference(kernels, rows, heads, count, from_torch):
    x = problem(rows, heads, count, seed=rows)
    function, arguments = (page_scores, tensors(x)) if from_torch else (jax.jit(tutorial.page_scores), x)
    assert_same(function(*arguments, **dict(implementation="pallas") if from_torch else {}), answer(*x))


@ON_HOPPER
def test_one_kernel_serves_any_rows_and_pool_and_none_is_needed_for_nothing(kernels):
    with recording_kernels() as used:
        for rows, held in (1, 1), (3, 7), (0, 2):
            assert_same(page_scores(*tensors(x := problem(rows, 8, 3, held))), answer(*x))
    assert len(used) == 1


@ON_HOPPER
def test_slices_are_used_where_they_lie_and_nothing_else_is_written(kernels):
    q, keys, pages = x = problem(3, 16, 3)

    def within(x, shape, *corner):
        room = torch.full((8 + int(np.prod(shape)),), 7, dtype=x.dtype, device=DEVICE)
        return room, room[16 // x.itemsize :][: np.prod(shape)].view(shape)[corner].copy_(x)

    _, q = within(tensors(q), (3, 24, 192), slice(None), slice(2, 18), slice(64, None))
    _, keys = within(tensors(keys), (5, 72, 128), slice(None), slice(64))
    room, out = within(torch.zeros(3, 3, 64, device=DEVICE), (3, 4, 68), slice(None), slice(3), slice(4, None))
    wide = tensors(np.where(pages < 0, 2**32, pages.astype(np.int64)).T.copy()).T
    with recording_kernels() as used:
        assert page_scores(q, keys, wide, out=out) is out
    assert compiler.lower(used.pop(), H100)  # Mosaic refuses some layouts that the interpreter takes.
    assert_same(out, answer(*x))
    out.fill_(7)
    assert (room == 7).all()


@ON_HOPPER
def test_what_no_descriptor_can_describe_is_refused_by_name(kernels):
    q, keys, pages = tensors(problem(2, 8, 1))
    with pytest.raises(ValueError, match="q must be a slice of a contiguous array"):
        page_scores(q.transpose(0, 1).contiguous().transpose(0, 1), keys, pages)
    with pytest.raises(ValueError, match="keys must have a contiguous last axis"):
        page_scores(q, keys.flatten()[1 : 1 + 64 * 128].view(1, 64, 128), pages)
    for shape in (2, 66, 128), (2, 64, 136):
        with pytest.raises(ValueError, match=r"keys must be a slice of an array of whole \[8, 64\] tiles"):
            page_scores(q, keys.new_zeros(shape)[:, :64, :128], pages)


@pytest.mark.parametrize(
    ("shape", "strides", "enclosing"),
    [
        ((5, 64, 128), (8192, 128, 1), (5, 64, 128)),
        ((5, 64, 128), (66 * 192, 192, 1), (5, 66, 192)),
        ((1, 1, 128), (3, 5, 1), (1, 1, 128)),
        ((5, 64, 128), (8200, 128, 1), None),
        ((5, 64, 128), (0, 128, 1), None),
        ((5, 64, 128), (8192, 0, 1), None),
    ],
)
def test_the_dense_array_of_which_a_buffer_is_a_corner(shape, strides, enclosing):
    assert tiles.enclosing_shape(Buffer(shape, np.dtype(BF16), strides)) == enclosing


def test_another_architecture_gets_xla_or_one_error():
    x = problem(1, 8, 1)
    with dispatch.targeting(A100, interpreted=False):
        for function, arguments in (tutorial.page_scores, x), (page_scores, tensors(x)):
            assert_same(function(*arguments), answer(*x))
            with pytest.raises(ValueError, match="page_scores needs sm90, and NVIDIA A100 is sm80"):
                function(*arguments, implementation="pallas")


def test_the_lowered_kernel_is_cached(tmp_path, monkeypatch):
    monkeypatch.setenv(cache.SETTING, str(tmp_path))
    (step,), (again,) = (offline.record(H100, *IN_TILES["page_scores"]) for _ in range(2))
    module = compiler.module_of(step.kernel, H100)
    monkeypatch.setattr(compiler, "lower", pytest.fail)
    assert compiler.module_of(again.kernel, H100) == module and " at 0x" not in step.kernel.description


@pytest.mark.gpu
def test_a_graph_replays_it_on_other_pages_and_after_a_kernel_that_starts_it_early():
    from pallas_kernels import bridge

    q, keys, _ = tensors(x := problem(200, 32, 4, held=900))
    scores = torch.randn(200, 900, device=DEVICE)

    def step():
        return (pages := bridge.top_k(scores, 4)), page_scores(q, keys, pages, implementation="pallas")

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        pages, got = step()
    for _ in range(5):
        scores.normal_()
        graph.replay()
        assert_same(got, answer(*x[:2], pages.cpu().numpy()))


def update(body, x, *, warpgroups=1, from_torch=True, **operands):
    """Runs `body(warpgroup, x, ...)` in one CTA, with a row of `x` and a barrier in shared memory."""

    def launch(launcher, x, out, **operands):
        shared = dict(row=plgpu.SMEM((128,), jnp.int32), arrived=plgpu.Barrier())
        kernel = bind(body, x=tiles.ref(x), **{name: tables.operand(table) for name, table in operands.items()})
        launcher.in_tiles(kernel, shared, grid=1, warpgroups=warpgroups, updates=[x])

    op = Op("update_in_tiles", lambda **_: None, no_results, launch, print, updates="x")
    if from_torch:
        return torch_dispatch.Frontend("pallas", False).call(op, out=None, **tensors(dict(x=x, **operands)))
    return dispatch.call(op, "pallas", x=x, **operands)


ROWS = np.arange(3 * 128, dtype=np.int32).reshape(3, 128)


@ON_HOPPER
@pytest.mark.parametrize(
    ("table", "slot"),
    [
        (PageTable(ints([7, 2], [5, 3]), 8, ints(1)), 25),
        (TokenTable(ints([0] * 9 + [4])), 4),
        (SlotList(ROWS[1], ints(2)), 139),
    ],
)
def test_a_table_is_read_as_in_any_other_kernel_and_an_update_keeps_the_rest(kernels, table, slot):
    def body(warpgroup, x, table):
        warpgroup.await_previous_kernel()
        (found,) = tables.Line.of(table, 0).slots([9], [True])
        x[1] = plgpu.load(x.at[1], layout=plgpu.Layout.WG_STRIDED((128,), 1)) + found

    assert_same(update(body, ROWS, table=table, from_torch=slot != 4), ROWS + ints([0], [slot], [0]))


def hand_over(warpgroup, x):
    """One warpgroup asks for a row, and the other uses it."""
    shared = warpgroup.shared
    warpgroup.await_previous_kernel()
    pl.when(warpgroup.index == 0)(lambda: plgpu.copy_gmem_to_smem(x.at[0], shared.row, shared.arrived))

    @pl.when(warpgroup.index == 1)
    def _():
        plgpu.barrier_wait(shared.arrived)
        x[2] = shared.row[...]


def test_warpgroups_have_roles():
    script = f"""
from tests.gpu.test_tiles import *
with dispatch.targeting(H100, interpreted={not ON_GPU}):
    assert_same(update(hand_over, ROWS, warpgroups=2), ROWS[[0, 1, 0]])
"""
    run_python("-c", script, PJRT_NPROC="32")


def read_before_it_arrives(warpgroup, x):
    plgpu.copy_gmem_to_smem(x.at[0], warpgroup.shared.row, warpgroup.shared.arrived)
    x[1] = warpgroup.shared.row[...]
    plgpu.barrier_wait(warpgroup.shared.arrived)


def read_past_the_end(warpgroup, x):
    plgpu.copy_gmem_to_smem(x.at[warpgroup.cta + 3], warpgroup.shared.row, warpgroup.shared.arrived)
    plgpu.barrier_wait(warpgroup.shared.arrived)


@pytest.mark.skipif(ON_GPU, reason="the interpreter is checked where it is used")
@pytest.mark.parametrize(
    ("body", "message"), [(read_before_it_arrives, "race"), (read_past_the_end, "(?i)out.of.bounds")]
)
def test_the_interpreter_reports_what_would_race_or_fault_and_then_still_works(body, message):
    with dispatch.targeting(H100, interpreted=True):
        with pytest.raises(Exception, match=message):
            update(body, ROWS)
        assert_same(page_scores(*tensors(x := problem(1, 8, 3))), answer(*x))
