"""Both ops against float64. On a CPU the interpreter runs the plain kernel; Hopper's shares all but its products."""

import functools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import pallas_kernels as pk
from pallas_kernels import bridge
from pallas_kernels.attention import launch
from tests.attention.support import FORMATS, SCALE, assert_attends_alike, block_call, exactly, latent_call
from tests.support import BF16, E4M3, ON_GPU, REFERENCE, arrays, assert_same, recording_kernels, tensors

SEEDS = st.integers(0, 2**16)
HEADS = st.sampled_from([4, 16, 24, 64, 72, 128] if ON_GPU else [4, 20])
ROWS = st.sampled_from([1, 3, 40, 140] if ON_GPU else [2])


def stacked(results):
    return tuple(map(np.stack, zip(*results, strict=True)))


@pytest.mark.parametrize("kind", FORMATS)
@given(seed=SEEDS, rows=ROWS, heads=HEADS, k=st.integers(1, 1100 if ON_GPU else 128))
def test_sparse_attention_and_its_reference_are_near_float64(ops, kind, seed, rows, heads, k):
    if ops.framework == "jax":
        rows, heads, k = 2, 4, 70  # It compiles for each shape.
    call, keys = latent_call(seed, kind, rows, heads, k, **dict(extra=20, sink=True) if kind == "paged" else {})
    want = stacked(exactly(q, keys(row), keys(row)[:, :512], call["sink"]) for row, q in enumerate(call["q"]))
    assert_attends_alike(ops.sparse_attention(**call), want)
    if seed % 4 == 0:
        assert_attends_alike(REFERENCE.sparse_attention(**call), want)


@pytest.mark.parametrize(
    ("dtype", "kv_heads", "group", "options"),
    [(BF16, 2, 16, dict(count=3)), (E4M3, 1, 40, dict(count=7, block_size=24, page=16, sink=True))],
)
@given(seed=SEEDS, rows=ROWS)
def test_block_attention_and_its_reference_are_near_float64(ops, dtype, kv_heads, group, options, seed, rows):
    call, keys = block_call(seed, dtype, rows, kv_heads * group, kv_heads, **options)
    sinks = [None] * kv_heads if call["sink"] is None else call["sink"].reshape(kv_heads, group)
    by_head = call["q"].reshape(rows, kv_heads, group, 128)
    out, lse = stacked(exactly(by_head[at], *keys(*at), sinks[at[1]]) for at in np.ndindex(rows, kv_heads))
    for side in ops, REFERENCE:
        want = 0.3 * out.reshape(call["q"].shape), lse.reshape(rows, -1)
        assert_attends_alike(side.block_attention(**call, value_scale=0.3), want)


def rows_of(call, rows):
    cut = {name: call[name][rows] for name in ("q", "slots", "lengths") if name in call}
    if "blocks" in call:
        cut |= dict(
            blocks=call["blocks"][:, rows], table=pk.TokenTable(call["table"].slots, call["table"].requests[rows])
        )
    return call | cut


@pytest.mark.parametrize(
    ("name", "kind", "heads"),
    [("sparse_attention", "bf16", 16), ("block_attention", BF16, 16)]
    + [("sparse_attention", kind, heads) for kind in ("bf16", "scaled") for heads in (8, 32, 128) if ON_GPU]
    + [("block_attention", E4M3, 16)] * ON_GPU,
)
def test_a_row_has_the_same_bits_whole_or_split_in_any_batch(torch_ops, name, kind, heads):
    rows, k = (412, 2048) if ON_GPU else (34, 256)
    if name == "sparse_attention":
        call, _ = latent_call(0, kind, rows, heads, k)
    else:
        call, _ = block_call(0, kind, rows, heads, 1, k // 128)
    with recording_kernels() as used:
        whole = getattr(torch_ops, name)(**call)
    with recording_kernels() as split:
        getattr(torch_ops, name)(**rows_of(call, slice(0, 1)))
    assert len(used) in (1, 3) and len(split) == 2  # Split rows take two kernels.
    for part in slice(0, 1), slice(3, 6), *[slice(10, 50), slice(50, None)] * ON_GPU:
        assert_same(getattr(torch_ops, name)(**rows_of(call, part)), tuple(x[part] for x in whole))


@pytest.mark.skipif(ON_GPU, reason="there the sizes of the batches above choose each team")
def test_every_team_gives_the_same_bits(torch_ops, monkeypatch):
    call, results = block_call(0, BF16, 2, 40, 1, 3, sink=True)[0], []
    for heads, worth_a_wave in (16, 10), (32, 0), (64, 0), (64, 10):
        monkeypatch.setattr(launch, "_heads", lambda *_, heads=heads: (heads,))
        monkeypatch.setattr(launch, "_WORTH_A_WAVE", worth_a_wave)
        with recording_kernels() as used:
            results.append(torch_ops.block_attention(**call))
        assert len(used) == 1 + bool(worth_a_wave)
        assert_same(results[-1], results[0])
    bridge.plans.sites.clear()


def test_an_empty_row_gives_zeros_whatever_its_query(torch_ops):
    call, _ = latent_call(0, "bf16", 3, 4, 100)
    call["slots"][:2], call["q"][0] = -1, np.nan
    call["slots"][1, 99] = 6
    out, lse = torch_ops.sparse_attention(**call)
    assert not out[0].view(np.int16).any() and (lse[0] == -np.inf).all()
    assert_same(out[1], np.tile(call["cache"][6, :512], (4, 1)))


def test_logits_far_apart_neither_overflow_nor_vanish(torch_ops):
    call, _ = latent_call(0, "bf16", 2, 4, 128)
    call["q"] = (call["q"].astype(np.float32) * 2**12).astype(BF16)
    assert_attends_alike(torch_ops.sparse_attention(**call), REFERENCE.sparse_attention(**call))


@pytest.mark.usefixtures("kernels")
def test_engines_layouts_are_read_where_they_lie():
    """Padded pages and heads, and axes of 1."""
    call = tensors(latent_call(0, "paged", 2, 4, 100)[0])
    attend = functools.partial(bridge.sparse_attention, scale=SCALE, implementation="pallas")
    pages = torch.nn.functional.pad(call["cache"].flatten(1), (0, 512))[:, : 8 * 584].unflatten(1, (8, 584))
    q = torch.nn.functional.pad(call["q"], (0, 64, 0, 4))[:, :4, :512]
    room = torch.zeros_like(q).repeat(1, 2, 1)
    attend(q, pages.view(torch.float8_e4m3fn), call["slots"][:, None], out=room[:, 4:])
    assert_same(room[:, 4:], attend(call["q"], call["cache"], call["slots"]))
    assert not arrays(room[:, :4]).any()


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda x: dict(q=x["q"][..., :128]), "q must have 576 channels"),
        (lambda x: dict(cache=x["cache"][:, :512]), r"cache must be bfloat16 \[slots, 576\]"),
        (lambda x: dict(cache=np.zeros((4, 8, 584), np.uint8)), r"cache must be uint8 or .*656\]"),
        (lambda x: dict(slots=x["slots"][:1]), "slots must be int32 or int64"),
        (lambda x: dict(extra_slots=x["slots"]), "extra_cache and extra_slots must be given together"),
        (lambda x: dict(extra_slots=x["slots"], extra_cache=np.zeros((4, 656), np.uint8)), "the format of cache"),
        (lambda x: dict(sink=np.zeros(3, np.float32)), r"sink must be float32 \[4\]"),
        (lambda x: dict(scale=-1.0), "scale must be finite and positive"),
    ],
)
def test_a_bad_argument_is_named(change, complaint):
    call, _ = latent_call(0, "bf16", 2, 4, 8)
    with pytest.raises(ValueError, match=complaint):
        pk.sparse_attention(**call | change(call))
