"""The types, layouts, shapes, head counts and page sizes that engines and checkpoints hold, on both paths."""

import dataclasses

import jax
import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

import pallas_kernels as pk
from pallas_kernels import bridge
from tests.blocks import support as blocks_support
from tests.calls import CALLS
from tests.indexer.support import ragged
from tests.kda import support as kda_support
from tests.kda.support import assert_close, envelope, on_device
from tests.support import (
    BF16,
    BOTH,
    DEVICE,
    E4M3,
    ON_GPU,
    REFERENCE,
    Ops,
    arrays,
    assert_same,
    candidate_lists,
    few_bit_rope,
    ints,
    map_arrays,
    problem,
    tensors,
    vectors,
)

pytestmark = pytest.mark.usefixtures("kernels")
F16, F32 = np.float16, np.float32
changed = dataclasses.replace


@settings(max_examples=6)
@given(st.integers(1, 63), st.sampled_from([1, 3]))
@example(4, 1)
@example(4, 3)
@example(13, 1)
def test_any_number_of_index_heads(torch_ops, heads, each):
    x, _ = ragged([each, each], [200, 70], 256, heads=heads)
    x.cache[x.table.pages[0, 0], [*range(16), 64 * 64]] = [0x07, *[0] * 15, 254]  # The first key has one infinity.
    x.q[..., 0], x.weights[0] = 1, 1
    want = REFERENCE.fp4_scores(*x)
    assert want[0, 0] == np.inf
    assert_same(torch_ops.fp4_scores(*x, rows_per_request=each), want)


@pytest.mark.parametrize(("page", "table_page"), [(24, 24), (528, 16), (40, None)])
def test_cache_pages_of_any_multiple_of_eight(ops, page, table_page):
    x, keys = problem([300, 41], 320, heads=8, page=page, table_page=table_page, pages=9), vectors(0, 60)
    slots = np.random.default_rng(0).permutation(9 * page)[:60].astype(np.int32)
    assert_same(*(o.store_fp4_keys(x.cache, keys, slots) for o in (ops, REFERENCE)))
    assert_same(*(o.select_dense(*x, k=40) for o in (ops, REFERENCE)))


@BOTH
@pytest.mark.parametrize("dtype", [F16, F32])
def test_queries_and_weights_of_any_float_type_are_rounded_to_bf16(implementation, dtype):
    x, ops = problem([130, 9], 192, heads=8), Ops("torch", implementation)
    nearly = x.replace(q=(x.q.astype(F32) * 1.001).astype(dtype), weights=(x.weights.astype(F32) * 1.001).astype(dtype))
    assert_same(ops.fp4_scores(*nearly), REFERENCE.fp4_scores(*x))
    q, rope = vectors(0, 2, 3, spread=3).astype(dtype), few_bit_rope(0, 2)
    call = lambda o, q: o.prepare_fp4_queries(q, q[..., 0].copy(), rope=rope, weight_scale=0.5)  # noqa: E731
    assert_same(call(ops, q), call(REFERENCE, q.astype(BF16)))
    call = lambda o, keys: o.store_fp4_keys(x.cache, keys, ints(5, 70), rope=rope)  # noqa: E731
    assert_same(call(ops, q[:, 0].copy()), call(REFERENCE, q[:, 0].astype(BF16)))


@BOTH
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rope_tables_as_complex_numbers_or_as_cosines_then_sines(implementation, dtype):
    q, rope = vectors(0, 5, 2), few_bit_rope(0, 5)
    want = REFERENCE.prepare_fp4_queries(q, q[..., 0], rope=rope, weight_scale=1)
    q, pairs, positions = tensors((q, rope.table.reshape(-1, 32, 2), rope.positions))
    for table in pairs.to(dtype).flatten(1), pairs.to(dtype), pairs.mT.contiguous().to(dtype).mT:
        options = dict(rope=pk.Rope(table, positions), weight_scale=1, implementation=implementation)
        assert_same(bridge.prepare_fp4_queries(q, q[..., 0], **options), want)


@BOTH
@pytest.mark.parametrize("table_page", [64, None])
def test_int64_tables_and_lists(implementation, table_page):
    x, lists = problem([300, 65], 320, heads=8, table_page=table_page, ratio=2), candidate_lists(0, 2, 30, 320)
    member, ops = "pages" if table_page else "slots", Ops("torch", implementation)
    entries = getattr(x.table, member)
    wide, wide_lists = entries.astype(np.int64), lists.astype(np.int64)
    wide[:, 0], entries[:, 0], wide_lists[:, 0], lists[:, 0] = 2**32 + 1, -1, 2**32 + 1, -1  # Not 1, its low word.
    table, scores = changed(x.table, **{member: wide}), np.ones((2, 9), F32)
    got = ops.select_from_candidates(*x.replace(table=table), wide_lists, k=200)
    assert_same(got, REFERENCE.select_from_candidates(*x, lists, k=200))
    assert_same(ops.top_k(scores, 3, table=table), REFERENCE.top_k(scores, 3, table=x.table))
    assert_same(ops.keep_tails(lists.astype(np.int64), ints(0, 2), ints(0, 1), rows=1), lists[1:])


@BOTH
@pytest.mark.parametrize("framework", ["jax", "torch"])
def test_indices_and_parameters_with_surplus_axes(framework, implementation):
    ops, (x, _) = Ops(framework, implementation), ragged([2, 2], [90, 9], 128, heads=8)
    table = changed(x.table, requests=x.table.requests[:, None])
    loose = x.replace(weights=x.weights[..., None], cache=x.cache[None], table=table, lengths=x.lengths.reshape(2, 2))
    assert_same(ops.select_dense(*loose, k=9, layer=ints(0)), REFERENCE.select_dense(*x, k=9))
    x = kda_support.problem([1, 0], 1)
    conv = x.weights.conv[:, None]
    a_log = x.weights.a_log.reshape(1, 1, 2, 1)
    dt_bias = x.weights.dt_bias.reshape(2, -1)
    assert_same(x.decode(ops, weights=pk.KdaWeights(conv, a_log, dt_bias), slots=x.slots[:, None]), x.decode(ops))


@BOTH
def test_a_batch_without_requests(implementation):
    ops, x, blocks = Ops("torch", implementation), problem([70, 9], 128, heads=8), blocks_support.problem([300, 9], 384)
    for budget in None, 1400:
        assert_same(
            ops.select_dense(*x, k=9, row_starts=ints(0), memory_budget=budget), REFERENCE.select_dense(*x, k=9)
        )
    assert_same(ops.select_blocks(*blocks, k=2, row_starts=ints(0)), REFERENCE.select_blocks(*blocks, k=2))
    assert (ops.keep_tails(x.table.pages, ints(0), ints(0), rows=2) == -1).all()


@BOTH
@pytest.mark.parametrize(("page", "drafts"), [(128, 1), (48, 40), (128, 19)])
def test_block_keys_in_padded_pages(implementation, page, drafts):
    x = blocks_support.problem([700 - i for i in range(drafts)], 768, dtypes=(BF16, E4M3), page=page, drafts=drafts)
    q, keys, table, lengths = tensors(list(x))
    room = torch.full((len(keys) // page, page * 128 + 48), 0x7F, dtype=torch.uint8, device=DEVICE)
    pages = room.view(keys.dtype)[:, :-48].unflatten(1, (page, 128)).copy_(keys.view(-1, page, 128))
    got = bridge.block_scores(q, pages, table, lengths, rows_per_request=drafts, implementation=implementation)
    assert_same(got, REFERENCE.block_scores(*x))


def with_conv(x, change):
    return x.replace(**{name: changed(vars(x)[name], conv=change(vars(x)[name].conv)) for name in ("state", "scratch")})


def verify_commit_decode(x, ops):
    out, scratch = x.verify(ops)
    state = ops.kda_commit(x.state, scratch, x.slots, ints(2, 1, 3))
    return out, scratch, state, x.replace(state=state).decode(ops)


@BOTH
@pytest.mark.parametrize(("framework", "ring", "dtype"), [("jax", False, BF16), ("torch", True, F32)])
def test_conv_states_with_channels_first(framework, implementation, ring, dtype):
    x, ops = kda_support.problem([2, -1, 0], 3, heads=1, ring=ring), Ops(framework, implementation)
    got = verify_commit_decode(with_conv(x, lambda a: np.ascontiguousarray(a.mT, dtype)), ops)
    by_tap = lambda a: a.mT.astype(BF16) if a.shape[-2:] == (384, 3) else a  # noqa: E731
    assert_same(map_arrays(by_tap, got), verify_commit_decode(x, ops))


@BOTH
def test_conv_states_inside_wider_rows_and_windows_that_slide(implementation):
    x = kda_support.problem([1, 0], 3, heads=1)
    dense, views = on_device(x), on_device(x)
    last_four, columns = (dense.qkv.new_zeros(4, 384, n) for n in (4, 6))
    state = changed(views.state, conv=last_four[..., 1:].copy_(dense.state.conv.mT))
    scratch = changed(views.scratch, conv=columns.unfold(2, 3, 1).transpose(1, 2))
    for y in dense, views.replace(state=state, scratch=scratch):
        y.verify(bridge, implementation=implementation)
        bridge.kda_commit(y.state, y.scratch, y.slots, tensors(ints(3, 2)), implementation=implementation)
    assert_same(state, changed(dense.state, conv=dense.state.conv.mT))
    assert not last_four[..., 0].any()


@pytest.mark.parametrize(("ring", "chunked"), [(False, False), (True, False), (True, True)])
def test_a_float16_model_with_a_float16_state(torch_ops, ring, chunked):
    x = kda_support.problem([2, -1, 0], 3, heads=1, dtype=F16, ring=ring, norm=True, bias=True)
    x = x.replace(**map_arrays(lambda a: a.astype(F16) if a.dtype == BF16 else a, vars(x)))
    x = x.replace(weights=map_arrays(lambda a: a.astype(F16), x.weights), options=x.options | {"chunked": chunked})
    (out, scratch), want = x.verify(torch_ops), x.verify(REFERENCE)
    assert_close((out, scratch), want)
    assert out.dtype == F16 and np.linalg.norm(out - want[0].astype(F32)) < 2**-10 * np.linalg.norm(out.astype(F32))
    del x.options["chunked"]
    assert_same(torch_ops.kda_commit(x.state, scratch, x.slots, ints(1, 1, 1)), x.decode(torch_ops)[1])


def test_the_xla_path_takes_views_at_any_address():
    logits = torch.randn(3, 5, 101, device=DEVICE)
    for scores in logits[:, -1], logits.flatten()[1:304].view(3, 101), logits[..., 0]:
        assert_same(bridge.top_k(scores, 4, implementation="xla"), REFERENCE.top_k(arrays(scores), 4))


@pytest.mark.parametrize("how", ["xla", "compiled"])
def test_pools_of_two_types_in_one_allocation(how):
    dense = on_device(kda_support.problem([1, 0], 1, heads=1, layers=(1,)))
    state = envelope(dense.state, 2**17)[1]
    given = tensors(kda_support.problem([1, 0], 1, heads=1, layers=(1,)).decode_arguments()) | {"layer": 0}
    call = lambda state: bridge.kda_decode(**given | dict(state=state), implementation="xla" if how == "xla" else None)  # noqa: E731
    want = call(dense.state)
    if how == "compiled":
        call = torch.compile(call, fullgraph=True, backend="inductor" if ON_GPU else "aot_eager")
        with pytest.raises(Exception, match=r"state holds views of one allocation.*torch.from_dlpack\(view\)"):
            call(state)
    out = call(jax.tree.map(torch.from_dlpack, state) if how == "compiled" else state)[0]
    assert_same((out, state), want)


@pytest.mark.parametrize(("name", "argument"), [("top_k", "scores"), ("select_blocks", "q"), ("fp4_scores", "cache")])
def test_both_ways_out_of_a_refused_layout_work(name, argument):
    given, function = tensors(CALLS[name]), getattr(bridge, name)
    want, odd = function(**given), given[argument].repeat_interleave(2, -1)[..., ::2]
    with pytest.raises(
        ValueError, match=rf"^{argument} must .*clone\(memory_format=torch.contig.*implementation='xla'"
    ):
        function(**given | {argument: odd})
    assert_same(function(**given | {argument: odd.clone(memory_format=torch.contiguous_format)}), want)
    assert_same(function(**given | {argument: odd}, implementation="xla"), want)


@pytest.mark.gpu
def test_a_wrapped_kernel_on_rows_from_the_second_on():
    scores, select = torch.randn(4, 1028, device="cuda")[1:], jax.jit(lambda x: pk.top_k(x, 5))
    with pytest.raises(ValueError, match=r"args\[0\] does not start on a multiple of 256 bytes.*copy=True"):
        bridge.wrap(select)(scores)
    assert_same(bridge.wrap(select, copy=True)(scores), bridge.top_k(scores, 5))
    assert_same(bridge.wrap(lambda x: 2 * x)(scores), 2 * scores)
