"""The indexer layers for verify and prefill: rows that share keys, slot lists, budgets, tails and ranks."""

import dataclasses
import itertools
import types

import jax
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import pallas_kernels as pk
from pallas_kernels import bridge, dispatch
from pallas_kernels.bridge import direct
from pallas_kernels.gpu.devices import H100
from pallas_kernels.indexer import scratch
from tests.blocks import support as blocks_support
from tests.indexer.support import as_slot_list, layers, ragged, with_normal_queries
from tests.support import (
    DEVICE,
    INT_MAX,
    REFERENCE,
    Ops,
    assert_same,
    candidate_lists,
    ints,
    padded,
    problem,
    recording_kernels,
    tensors,
)

pytestmark = pytest.mark.usefixtures("kernels")


@pytest.mark.parametrize(("heads", "table_page", "ratio"), [(32, 64, 1), (64, None, 2), (24, 12, 1)])
@given(st.permutations([0, 1, 7, 13]), st.lists(st.integers(13, 800), min_size=4, max_size=4), st.integers(0, 99))
def test_ragged_scores_match_the_reference(heads, table_page, ratio, counts, contexts, seed):
    options = dict(heads=heads, table_page=table_page, ratio=ratio, seed=seed, damage=0.1 * (seed % 2))
    x, row_starts = ragged(counts, contexts, 384, **options)
    assert_same(Ops("torch").fp4_scores(*x, row_starts=row_starts), REFERENCE.fp4_scores(*x))


@pytest.mark.parametrize(("heads", "rows"), [(32, 2), (32, 5), (32, 6), (32, 11), (32, 19), (8, 8), (40, 7), (64, 3)])
def test_a_score_has_the_same_bits_in_a_group_as_alone(torch_ops, heads, rows):
    x = with_normal_queries(ragged([rows] * 2, [200, 131], 256, heads=heads)[0])
    assert_same(torch_ops.fp4_scores(*x, rows_per_request=rows), torch_ops.fp4_scores(*x))


def test_decode_verify_and_prefill_select_alike_under_any_budget(ops):
    x, row_starts = ragged([18, 18], [700, 65], damage=0.05)
    x = with_normal_queries(x)
    want = layers(ops, x)
    assert_same(layers(ops, x, rows_per_request=6), want)
    assert_same(layers(ops, x, rows_per_request=18, memory_budget=13_000), want)
    assert_same(layers(ops, as_slot_list(x), row_starts=row_starts, memory_budget=30_000), want)


@given(st.permutations([0, 2, 9, 40]), st.integers(2500, 80_000), st.integers(0, 99))
def test_tiled_layers_match_the_reference(counts, memory_budget, seed):
    x, row_starts = ragged(counts, [40, 300, 41, 160], 320, seed=seed)
    options = dict(k=32, num_candidates=12)
    got = Ops("torch").select_and_publish(*x, row_starts=row_starts, memory_budget=max(memory_budget, 9000), **options)
    assert_same(got, REFERENCE.select_and_publish(*x, **options))


def test_long_prefill_rows_go_by_their_maxima(torch_ops):
    x, _ = ragged([17], [9000], 9024, heads=8)
    options = dict(k=100, num_candidates=1100)
    assert_same(layers(torch_ops, x, rows_per_request=17, **options), layers(REFERENCE, x, **options))


def test_a_key_that_only_later_rows_see_does_not_win_its_block_a_place(torch_ops):
    x, _ = ragged([17], [4216], 4224, heads=8, pages=66)
    keys = np.zeros((4224, 128), np.float32)
    keys[100], keys[4202] = 1, 2
    x.table.pages[0], x.q[:], x.weights[:] = range(66), 1, 1
    x.cache = REFERENCE.store_fp4_keys(x.cache, keys, np.arange(4224))
    assert_same(torch_ops.select_dense(*x, k=1, rows_per_request=17).positions, ints(*[[100]] * 3, *[[4202]] * 14))


def test_rows_past_the_last_request_and_surplus_outputs(torch_ops):
    x, row_starts = ragged([20, 1, 1, 1], [300, 1, 64, 200])
    out = torch.full((40, 40), 85, dtype=torch.int32, device=DEVICE)
    options = dict(row_starts=tensors(row_starts[:2]), memory_budget=16_000, out=pk.Selection(out, None))
    bridge.select_dense(*tensors(list(x)), k=32, **options)
    assert_same(out, np.pad(REFERENCE.select_dense(*x, k=32).positions, ((0, 17), (0, 8)), constant_values=-1))


@pytest.mark.parametrize("row_starts", [[9, 3, 1], [-5, INT_MAX, -(2**31)], [0, 50, 2]])
def test_bad_row_starts_select_only_visible_keys(torch_ops, row_starts):
    x, _ = ragged([10], [100])
    positions = torch_ops.select_dense(*x, k=32, row_starts=ints(*row_starts)).positions
    assert ((positions >= -1) & (positions < x.lengths[:, None])).all()


def test_an_unfinished_group_is_never_chosen_whatever_the_chunks(torch_ops):
    x, _ = ragged([4], [4], ratio=2)
    for chunk in (1, 2, 4):
        got = torch_ops.select_dense(*x.replace(lengths=None), positions=ints(0, 1, 2, 3), k=2, rows_per_request=chunk)
        assert_same(got.positions, padded([[], [0], [0], [0, 1]], 2))


def test_a_slot_list_hides_what_lies_outside_it(ops):
    x = problem([9, 9, 9, 9], 64).replace(table=pk.SlotList(ints(5, -1, 7, INT_MAX, 3, 2), ints(0, 4, -1, INT_MAX)))
    want = pk.Selection(padded([[0, 2, 4, 5], [0, 1], [], []], 6), padded([[5, 7, 3, 2], [3, 2], [], []], 6))
    assert_same(ops.select_dense(*x, k=6), want)
    assert_same(REFERENCE.select_dense(*x, k=6), want)
    empty = x.replace(table=pk.SlotList(ints(), ints(0, 0, 0, 0)))
    assert (ops.select_dense(*empty, k=6).slots == -1).all() and (REFERENCE.select_dense(*empty, k=6).slots == -1).all()


def test_the_other_ops_take_a_slot_list_too(torch_ops):
    x = blocks_support.problem([700, 129], 768)
    listed, scores = as_slot_list(x).table, np.random.default_rng(0).normal(size=(2, 700)).astype(np.float32)
    assert_same(torch_ops.select_blocks(*x.replace(table=listed), k=3), blocks_support.by_sorting(x, 3))
    assert_same(torch_ops.top_k(scores, 9, table=listed), REFERENCE.top_k(scores, 9, table=x.table))


def test_context_parallel_ranks_own_interleaved_rows(torch_ops):
    x, row_starts = ragged([1, 0, 19, 6], [90, 5, 600, 6])
    want, world = layers(REFERENCE, x), 4
    q, weights, cache, table, lengths = tensors(list(x))
    for rank in range(world):
        mine = slice(rank, None, world)
        own = q[mine], weights[mine], cache, dataclasses.replace(table, requests=table.requests[mine]), lengths[mine]
        got = layers(bridge, own, row_starts=tensors((row_starts + world - 1 - rank) // world))
        assert_same(got, jax.tree.map(lambda y, mine=mine: y[mine], want))


def test_every_ranks_share_of_the_rows_in_turn():
    x, row_starts = ragged([5, 0, 8], [300, 10, 700])
    parts = []

    def keep(part):
        parts.append(part.clone())
        return part.repeat(3, 1)

    for rank in range(3):
        options = dict(row_starts=tensors(row_starts), group=keep, rank=rank, world=3, memory_budget=8000)
        bridge.select_dense(*tensors(list(x)), k=32, **options)
    assert_same(torch.cat(parts[1::2])[:13], REFERENCE.select_dense(*x, k=32).slots)


@given(st.lists(st.tuples(st.integers(0, 6), st.integers(0, 6)), min_size=4, max_size=4))
def test_keep_tails(counts):
    candidates = np.arange(24 * 300, dtype=np.int32).reshape(24, 300)
    row_starts, tail_starts = np.cumsum([(0, 0), *counts], 0, dtype=np.int32).T.copy()
    rows = [
        end - tail + i if tail - i <= n else -1
        for (n, tail), end in zip(counts, row_starts[1:], strict=True)
        for i in range(tail)
    ]
    want = padded([candidates[row] if row >= 0 else [] for row in [*rows, *[-1] * 20][:20]], 300)
    for ops in (Ops("torch"), REFERENCE):
        assert_same(ops.keep_tails(candidates, row_starts, tail_starts, rows=20), want)


@pytest.fixture
def plans(kernels, monkeypatch):
    """The plans of calls that are recorded for an H100 and not run."""
    made = []
    monkeypatch.undo()  # The small tiles of `kernels`.

    def note(plan, sizes, _):
        made.append(types.SimpleNamespace(steps=plan.steps, scratch_bytes=sizes.scratch_bytes))

    monkeypatch.setattr(direct.Plan, "_interpret", note)
    with dispatch.targeting(H100, interpreted=True):
        yield made


def prompt_chunks(listed, device):
    """A prompt of 200,000 tokens, with the table cut to its live width."""
    sizes = [4096, 1000, 4096, 3333, 517, 4095, 2049, 77] * 10 + [4096, 3271, 3]
    cache = torch.zeros(3125, 68 * 64, dtype=torch.uint8, device=device)
    q, slots = torch.ones(4096, 32, 128, dtype=torch.bfloat16, device=device), torch.arange(200_000, device=device)
    pages, zeros = slots[None, :3125].int(), torch.zeros(4096, dtype=torch.int32, device=device)
    for rows, end in zip(sizes, np.cumsum(sizes).tolist(), strict=True):
        table = pk.PageTable(pages[:, : -(-end // 64)], 64, zeros[:rows])
        x = q[:rows], q[:rows, :, 0], cache, pk.SlotList(slots[:end], zeros[:rows]) if listed else table
        yield (*x, slots[end - rows : end]), dict(rows_per_request=rows, memory_budget=2**28)
    assert end == 200_000


@pytest.mark.parametrize("listed", [False, True])
def test_a_long_prompt_needs_few_kernels_and_one_size_of_scratch(plans, listed):
    for x, options in prompt_chunks(listed, "cpu"):
        blocks = bridge.select_and_publish(*x, **options)[1]
        bridge.select_dense(*x, **options)
        bridge.select_from_candidates(*x, blocks, **options)
    for role in range(3):
        assert len({step.kernel for plan in plans[role::3] for step in plan.steps}) <= (8, 8, 10)[role]
        assert max(plan.scratch_bytes for plan in plans[role::3]) == plans[role].scratch_bytes <= 2**28


def test_without_a_budget_a_long_prompt_soon_stops_asking_for_more_scratch(plans):
    for x, options in prompt_chunks(False, "cpu"):
        bridge.select_dense(*x, rows_per_request=options["rows_per_request"])
    assert sum({plan.scratch_bytes for plan in plans}) < 2 * scratch.PREFILL_BUDGET


@pytest.mark.parametrize(
    ("rows", "memory_budget"),
    [*itertools.product([1, 30, 4096], [None, 2**28]), *itertools.product([1, 30, 300], [700_000])],
)
def test_the_scratch_is_as_announced(plans, rows, memory_budget):
    x = tensors(list(problem([0] * rows, 262144, heads=8)), "cpu")
    blocks = bridge.select_and_publish(*x, memory_budget=memory_budget)[1]
    bridge.select_from_candidates(*x, blocks, memory_budget=memory_budget)
    for plan, candidates in zip(plans, (None, 2048), strict=True):
        announced = pk.scratch_bytes(rows, 262144, candidates=candidates, memory_budget=memory_budget)
        slack = 2 if candidates is None else 6  # The bound allows for rows that share their reads, which these do not.
        assert min(announced / slack, scratch.PREFILL_BUDGET) <= plan.scratch_bytes <= announced
        assert announced <= (memory_budget or 2**31)


@pytest.mark.gpu
def test_a_long_prompt_does_not_grow_reserved_memory():
    reserved = []
    for x, options in prompt_chunks(True, "cuda"):
        bridge.select_from_candidates(*x, bridge.select_and_publish(*x, **options)[1], is_sorted=True, **options)
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] <= reserved[0] + 2**21  # Torch keeps small tensors in a pool of their own.


@pytest.mark.gpu
def test_4096_rows_over_262144_positions_stay_within_the_budget():
    x, row_starts = ragged([1000, 2500, 596], [262144, 200_000, 596], 262144, pages=4096)
    x, options = with_normal_queries(x), dict(row_starts=row_starts, memory_budget=2**28)
    on_device, torch_options = tensors((list(x), options))
    torch.cuda.reset_peak_memory_stats()
    got = bridge.select_dense(*on_device, **torch_options)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() <= 2**28
    compiled = jax.jit(lambda *x: pk.select_dense(*x, **options)).lower(*x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes <= 2**28
    assert_same(compiled(*x), got)
    q, weights, cache, table, lengths = on_device
    for rows in (slice(first, first + 128) for first in range(0, 4096, 128)):
        own = dataclasses.replace(table, requests=table.requests[rows])
        assert torch.equal(
            bridge.select_dense(q[rows], weights[rows], cache, own, lengths[rows]).slots, got.slots[rows]
        )


@pytest.mark.gpu
def test_a_captured_prefill_follows_new_requests():
    def fields(x, row_starts):
        return [*x[:3], x[3].pages, x[3].requests, x[4], row_starts]

    x, row_starts = ragged([60, 0, 0], [60, 0, 0], 20480)
    x, row_starts = tensors((list(x), row_starts))
    step = lambda: layers(bridge, x, row_starts=row_starts, memory_budget=800_000)  # noqa: E731
    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = step()
    for seed, (counts, contexts) in enumerate([([7, 50, 3], [20480, 9000, 3]), ([0, 1, 59], [0, 700, 15000])]):
        new, new_starts = ragged(counts, contexts, 20480, seed=seed)
        for tensor, value in zip(fields(x, row_starts), fields(*tensors((list(new), new_starts))), strict=True):
            tensor.copy_(value)
        graph.replay()
        assert_same(got, layers(REFERENCE, new))


X = problem([5, 9], 128)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(rows_per_request=3), "rows_per_request must divide the 2 rows"),
        (dict(rows_per_request=2, row_starts=ints(0, 2)), "either rows_per_request or row_starts"),
        (dict(row_starts=ints()), "row_starts must have an entry for each request and one more"),
        (dict(memory_budget=1000), "memory_budget must be from 1056 to"),
        (dict(memory_budget=1e9), "memory_budget must be a Python int"),
        (dict(table=pk.SlotList(ints(1, 2), ints(0))), r"table.starts must be int32 or int64 \[2\]"),
        (dict(table=pk.SlotList(ints(1, 2), ints(0, 0), 2**22)), "table.capacity .* must be from 1 to 2097152"),
    ],
)
def test_a_bad_argument_is_named(ops, changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ops.select_dense(**vars(X) | changes)


@pytest.mark.parametrize(
    "options", [{}, dict(rows_per_request=3), dict(rows_per_request=6, memory_budget=5000)], ids=str
)
@given(st.integers(0, 99))
def test_packed_queries_select_as_their_values_do(torch_ops, options, seed):
    x = with_normal_queries(ragged([6], [300], 320, heads=21, seed=seed)[0], seed)
    payload, scales = REFERENCE.quantize_fp4(x.q)
    packed, plain = x.replace(q=payload), x.replace(q=REFERENCE.dequantize_fp4(payload, scales))
    blocks = candidate_lists(seed, 6, 12, 320)
    got = torch_ops.select_from_candidates(*packed, blocks, k=32, q_scales=scales, **options)
    assert_same(got, torch_ops.select_from_candidates(*plain, blocks, k=32))
    got = torch_ops.select_and_publish(*packed, k=32, num_candidates=12, q_scales=scales, **options)
    assert_same(got, torch_ops.select_and_publish(*plain, k=32, num_candidates=12))


def test_every_front_end_takes_packed_queries(ops):
    x = problem([300, 65], 320)
    payload, scales = REFERENCE.quantize_fp4(x.q)
    packed, plain = x.replace(q=payload), x.replace(q=REFERENCE.dequantize_fp4(payload, scales))
    for each in (ops, REFERENCE):
        assert_same(each.fp4_scores(*packed, q_scales=scales), REFERENCE.fp4_scores(*plain))
        assert_same(each.select_dense(*packed, k=9, q_scales=scales), REFERENCE.select_dense(*plain, k=9))


@pytest.mark.parametrize("is_prefill", [False, True])
@given(st.integers(0, 99))
def test_consumers_mix_rows_that_are_scored_whole_with_others(torch_ops, is_prefill, seed):
    """The lists have room for 12 blocks. The second request outgrows them, and the third what is scored whole."""
    x, row_starts = ragged([11] * 3, [70, 102, 390], 448, heads=8, seed=seed, damage=0.05)
    blocks, rng = np.tile(np.arange(12, dtype=np.int32), (33, 1)), np.random.default_rng(seed)
    blocks += (blocks >= rng.integers(0, 24, (33, 1))) * rng.integers(1, 40, (33, 1), np.int32)  # Some skip a few.
    options = dict(row_starts=row_starts) if is_prefill else dict(rows_per_request=11, is_sorted=True)
    with bridge.dispatch.coarsely(is_prefill), recording_kernels() as seen:
        got = torch_ops.select_from_candidates(*x, blocks, k=32, **options)
    assert_same(got, REFERENCE.select_from_candidates(*x, blocks, k=32))
    assert {"score_groups", "score_rows"} <= {kernel.name for kernel in seen}


@pytest.mark.parametrize("memory_budget", [None, 100000])
def test_consumers_that_are_scored_whole_go_by_the_maxima_of_their_blocks(torch_ops, memory_budget):
    """Only the usual `k` leaves lists this short to their maxima. The budget has no room for scores beyond them."""
    x, row_starts = ragged([3, 3, 3], [4000, 9000, 16000], 16384, heads=8, damage=0.05)
    blocks = np.stack([np.random.default_rng(row).permutation(n // 8 + 200)[:600] for row, n in enumerate(x.lengths)])
    with bridge.dispatch.coarsely():
        got = torch_ops.select_from_candidates(*x, blocks, row_starts=row_starts, memory_budget=memory_budget)
    assert_same(got, REFERENCE.select_from_candidates(*x, blocks))


def test_more_groups_than_a_ctas_lanes_are_shared_out(torch_ops):
    """Most are empty, as in a graph's padding."""
    counts = np.random.default_rng(0).choice([0, 1, 3], 600, p=[0.95, 0.03, 0.02])
    x, row_starts = ragged(counts, [3] * 599 + [200], 256, heads=8)
    assert_same(torch_ops.fp4_scores(*x, row_starts=row_starts), REFERENCE.fp4_scores(*x))
