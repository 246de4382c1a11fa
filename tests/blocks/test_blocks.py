"""The block indexer on one device."""

import dataclasses

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import pallas_kernels as pk
from pallas_kernels import bridge
from tests.blocks.support import awkward_problem, by_sorting, problem
from tests.support import (
    BF16,
    BOTH,
    DEVICE,
    E4M3,
    E5M2,
    INT_MAX,
    REFERENCE,
    Ops,
    assert_same,
    golden,
    ints,
    padded,
    tensors,
)

pytestmark = pytest.mark.usefixtures("kernels")
DTYPES = [(BF16, BF16), (np.float16, np.float16), (BF16, E4M3), (np.float16, E4M3), (BF16, E5M2), (E4M3, E4M3)]
LOWEST = np.finfo(np.float32).min


@BOTH
@pytest.mark.parametrize("score", ["max", "lse"])
@pytest.mark.parametrize("name", ["minimax_bf16", "minimax_fp8"])
def test_golden(name, score, implementation):
    g, ops = golden(name), Ops("jax", implementation)
    options = dict(score=score, scale=float(g["sm_scale"] * g["k_scale"]))
    options |= dict(init_blocks=int(g["init_blocks"]), local_blocks=int(g["local_blocks"]))
    for table in (pk.TokenTable(g["req_table"], g["req"]), pk.PageTable(g["page_table"], 128, g["req"])):
        assert_same(ops.select_blocks(g["q"], g["keys"], table, g["lens"], **options), g[f"selected_{score}"])
    got, want = ops.block_scores(g["q"], g["keys"], table, g["lens"], **options), g[f"block_scores_{score}"]
    np.testing.assert_allclose(got[~np.isnan(want)], want[~np.isnan(want)], rtol=1e-6)


@pytest.mark.parametrize(
    ("dtypes", "heads", "page", "drafts", "block_size"),
    [
        (DTYPES[0], 1, 128, 1, 128),
        (DTYPES[1], 3, None, 3, 64),
        (DTYPES[2], 4, 16, 4, 128),
        (DTYPES[3], 2, 48, 1, 40),
        (DTYPES[4], 4, 1, 17, 16),
        (DTYPES[5], 1, 256, 2, 128),
        (DTYPES[0], 3, 64, 2, 250),
    ],
)
@given(st.data())
def test_against_the_reference(dtypes, heads, page, drafts, block_size, data):
    length = st.one_of(st.integers(-2, 1600), st.sampled_from([128, 129, 512, 513, INT_MAX]))
    lengths = data.draw(st.lists(length, min_size=2 * drafts, max_size=2 * drafts))
    seed, damage = data.draw(st.integers(0, 99)), data.draw(st.sampled_from([0, 0.3]))
    x = problem(lengths, 1536, seed=seed, heads=heads, dtypes=dtypes, page=page, drafts=drafts, damage=damage)
    init_blocks, local_blocks = data.draw(st.sampled_from([(0, 1), (2, 3)]))
    options = dict(block_size=block_size, init_blocks=init_blocks, local_blocks=local_blocks, rows_per_request=drafts)
    assert_same(Ops("torch").block_scores(*x, **options), REFERENCE.block_scores(*x, **options))
    assert_same(Ops("torch").select_blocks(*x, k=4, **options), REFERENCE.select_blocks(*x, k=4, **options))


@pytest.mark.parametrize("forced", [{}, dict(init_blocks=3, local_blocks=0), dict(init_blocks=12, local_blocks=12)])
def test_against_a_stable_sort(ops, forced):
    x = awkward_problem()
    assert_same(REFERENCE.select_blocks(*x, **forced), by_sorting(x, **forced))
    assert_same(ops.select_blocks(*x, **forced, rows_per_request=4), by_sorting(x, **forced))


@pytest.mark.parametrize("score", ["max", "lse"])
def test_a_score_is_close_to_float64_and_has_the_same_bits_however_it_is_batched(torch_ops, score):
    x, rng = problem([700, 701, 702, 703], 768, drafts=4), np.random.default_rng(0)
    x = x.replace(q=rng.normal(size=x.q.shape).astype(BF16), keys=rng.normal(size=x.keys.shape).astype(BF16))
    options = dict(score=score, local_blocks=0, scale=0.3)
    whole = torch_ops.block_scores(*x, **options)
    keys = x.keys.reshape(-1, 128, 128)[x.table.pages[x.table.requests[0], :5]].astype(np.float64)
    z = np.einsum("rhd,bpd->hrbp", x.q.astype(np.float64), keys) * 0.3 * np.log2(np.e)
    np.testing.assert_allclose(whole[..., :5], z.max(-1) if score == "max" else np.log2(np.exp2(z).sum(-1)), rtol=2e-6)
    assert_same(torch_ops.block_scores(*x, **options, rows_per_request=4), whole)
    assert_same(torch_ops.block_scores(*x.replace(q=x.q[:, 2:3]), **options), whole[2:3])
    assert_same(torch_ops.block_scores(*x, **options, rank=1, world=2), whole[..., 1::2])


@pytest.mark.parametrize("dtypes", DTYPES[2:5])
def test_every_fp8_value_is_widened_exactly(torch_ops, dtypes):
    values, keys = np.arange(256, dtype=np.uint8).view(dtypes[1]), np.zeros((256, 128), dtypes[1])
    keys[np.arange(256), np.arange(256) % 128] = values
    x = np.ones((1, 1, 128), dtypes[0]), keys, pk.PageTable(ints([0]), 256), ints(256)
    got = torch_ops.block_scores(*x, block_size=1, local_blocks=0, scale=float(np.log(2)))
    assert_same(got[0, 0], np.fmax(values.astype(np.float32), LOWEST))


@pytest.mark.parametrize("score", ["max", "lse"])
@BOTH
def test_nan_ranks_lowest_and_an_invisible_block_displaces_none(score, implementation):
    ops, keys = Ops("torch", implementation), np.ones((4, 128, 128), BF16)
    keys[0], keys[2, 5, 0], keys[3, 9, 0] = np.nan, np.inf, np.nan
    x = np.ones((1, 1, 128), BF16), keys.reshape(-1, 128), pk.PageTable(ints([4, 0, 3, 2, 0, -1]), 128), ints(768)
    scores = ops.block_scores(*x, score=score)[0, 0]
    assert list(scores[[0, 1, 3, 4, 5]]) == [-np.inf, LOWEST, np.inf, LOWEST, -np.inf] and 16 < scores[2] < 24
    for k, want in ((1, [3]), (3, [1, 2, 3]), (5, [1, 2, 3, 4]), (8, [1, 2, 3, 4])):
        assert_same(ops.select_blocks(*x, k=k, score=score)[0], padded([want], k))


@pytest.mark.parametrize("score", ["max", "lse"])
def test_what_lies_past_the_length_changes_nothing(torch_ops, score):
    x = problem([130, 65], 512, page=64).replace(table=pk.PageTable(ints([0, 1, 2, 3, 0, 0], [4, 5, 0, 0, 0, 0]), 64))
    want = torch_ops.block_scores(*x, score=score, local_blocks=0)
    x.keys[130:200], x.keys[200:256], x.keys[321:384] = np.nan, 3e38, np.inf
    x.table.pages[0, 3:], x.table.pages[1, 2:] = (INT_MAX, -1, 3), (-1, 2, INT_MAX, 9)
    assert_same(torch_ops.block_scores(*x, score=score, local_blocks=0), want)


def test_drafts_read_through_the_line_of_the_longest(torch_ops):
    x = problem([100, 600, 130], 640, drafts=3)
    lines = x.table.pages[x.table.requests]
    lines[0, 1:], lines[2, 2:] = -1, 0
    got = torch_ops.block_scores(*x.replace(table=pk.PageTable(lines, 128)), rows_per_request=3)
    assert_same(got, REFERENCE.block_scores(*x))


def test_the_widest_context(torch_ops):
    x = problem([16384 * 8, 9000 * 8 + 1, 5], 16384 * 8, heads=1, page=8)
    assert_same(torch_ops.select_blocks(*x, block_size=8), REFERENCE.select_blocks(*x, block_size=8))


def test_layers_and_no_rows(ops):
    x = problem([700, 300], 768)
    pool = np.stack([x.keys[::-1], x.keys])[:, :, None]
    for layer, want in (
        (1, by_sorting(x, 3)),
        (np.array(1), by_sorting(x, 3)),
        (np.array(2), -np.ones((4, 2, 3), "i4")),
    ):
        assert_same(ops.select_blocks(*x.replace(keys=pool), k=3, layer=layer), want)
    assert ops.select_blocks(*problem([], 768)).shape == (4, 0, 16)


@BOTH
def test_an_engines_views_and_a_larger_output(implementation):
    x = problem([2500, 0, 129], 2560)
    q, keys, table, lengths = tensors(list(x))
    fused = torch.zeros(3, 2560, dtype=q.dtype, device=DEVICE)
    q = fused[:, 1024:1536].view(3, 4, 128).copy_(q)
    room = torch.full((6, 5, 24), 85, dtype=torch.int32, device=DEVICE)
    options = dict(out=room[1:5, :4, :20], implementation=implementation, copy=implementation == "xla")
    bridge.select_blocks(q, keys[:, None], table, lengths.long(), **options)
    want = np.full(room.shape, 85, np.int32)
    want[1:5, :4, :20], want[1:5, :3, :16] = -1, by_sorting(x)
    assert_same(room, want)


@pytest.mark.gpu
def test_offsets_past_32_bits():
    x = problem([512], 512, slots=512).replace(table=pk.PageTable(ints([0, 1, 2, 3]), 128))
    pool, pages = torch.empty(4100 * 128, 4096, dtype=torch.bfloat16, device=DEVICE)[:, :128], [2047, 2048, 4095, 4096]
    pool.unflatten(0, (4100, 128))[pages] = tensors(x.keys).view(4, 128, 128)
    got = bridge.block_scores(
        *tensors(list(x.replace(keys=pool, table=pk.PageTable(ints(pages), 128)))), local_blocks=0
    )
    assert_same(got, REFERENCE.block_scores(*x, local_blocks=0))


@pytest.mark.gpu
def test_a_graph_follows_new_contents():
    x = tensors(list(problem([64, 64], 40960)))
    bridge.select_blocks(*x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = bridge.select_blocks(*x)
    for seed, lengths in enumerate([[40000, 3], [0, 9000], [2049, 40960]]):
        new = problem(lengths, 40960, seed=seed)
        fields = lambda x: [*x[:2], x[2].pages, x[2].requests, x[3]]  # noqa: E731
        torch._foreach_copy_(fields(x), fields(tensors(list(new))))
        graph.replay()
        assert_same(out, by_sorting(new))


X = problem([5, 9], 256)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(q=X.q.astype(np.float32)), r"q must be bfloat16 or .* \[rows, heads, 128\], got float32"),
        (dict(q=X.q[None]), r"q must be .* \[rows, heads, 128\]"),
        (dict(q=X.q[:, :0]), "q must have from 1 to 64 distinct heads"),
        (dict(keys=X.keys.astype(np.float16)), "keys must have the dtype of q"),
        (dict(keys=X.keys[:0]), "keys must hold from 1"),
        (dict(keys=np.stack([X.keys] * 2)), "layer must say which"),
        (dict(lengths=X.lengths[:1]), r"lengths must be int32 or int64 \[2\]"),
        (dict(table=dataclasses.replace(X.table, page_size=8193), block_size=1), "table must cover at most 16384"),
        (dict(block_size=0), "block_size must be from 1"),
        (dict(local_blocks=-1), "local_blocks must be from 0"),
        (dict(score="sum"), "score must be 'max' or 'lse'"),
        (dict(scale=-1.0), "scale must be finite and positive"),
        (dict(k=0), "k must be from 1"),
        (dict(rows_per_request=3), "rows_per_request must divide the 2 rows"),
        (dict(split=True), "split needs ranks"),
    ],
)
def test_a_bad_argument_is_named(ops, changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ops.select_blocks(**vars(X) | changes)
