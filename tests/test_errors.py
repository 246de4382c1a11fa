import numpy as np
import pytest
import torch

import pallas_kernels as pk
from pallas_kernels import bridge
from tests.support import BF16, DEVICE, ON_GPU, Ops, ints, problem, tensors

X = problem([5, 9], 128)
SCORES = np.zeros((2, 10), np.float32)


def zeros(*shape, dtype=np.int32):
    return np.zeros(shape, dtype)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(q=X.q.astype(np.int32)), r"q must be bfloat16 .* \[rows, heads, 128\], got int32 .*; cast it to bf"),
        (dict(q=X.q[..., :64]), r"q must be .*, got bfloat16 \[2, 32, 64\]"),
        (dict(q=zeros(2, 72, 128, dtype=BF16)), "q must have from 1 to 64 heads, got 72"),
        (dict(q_scales=zeros(2, 32, 4, dtype=np.uint8)), r"q, with q_scales, must be uint8 \[rows, heads, 64\]"),
        (dict(q=zeros(2, 32, 64, dtype=np.uint8), q_scales=zeros(2, 32)), r"q_scales must be uint8 \[2, 32, 4\]"),
        (dict(weights=X.weights[:1]), r"weights must be .* \[2, 32\], got bfloat16 \[1, 32\]"),
        (dict(cache=X.cache[:, :-68].copy()), r"cache must have pages of 68 \* P bytes"),
        (dict(cache=X.cache.view(np.int8)), "cache must be uint8 .* view it as that"),
        (dict(cache=X.cache[:0]), "cache must hold from 1 to"),
        (dict(cache=X.cache[None]), "layer must say which"),
        (dict(cache=X.cache[None], layer=1), "layer must be from 0 to 0, got 1"),
        (dict(layer=0), r"cache must be uint8 \[layers, "),
        (dict(table=X.table.pages), "table must be a PageTable or a TokenTable"),
        (dict(table=pk.PageTable(zeros(3, 2), 64)), r"table.pages must be int32 or int64 \[2, width\]"),
        (dict(table=pk.PageTable(zeros(2, 2), 0)), "table.page_size must be from 1"),
        (dict(table=pk.PageTable(zeros(2, 32769), 64)), "table.pages must cover from 1 to 2097152 positions"),
        (dict(table=pk.TokenTable(zeros(3, 2), zeros(3))), r"table.requests must be int32 or int64 \[2\]"),
        (dict(table=pk.TokenTable(zeros(2, 2), ratio=0)), "table.ratio must be from 1"),
        (dict(lengths=zeros(2, dtype=np.float32)), "lengths must be int32 or int64"),
        (dict(lengths=[5, 9]), "lengths must .*list"),
        (dict(lengths=None), "either lengths .* or positions"),
        (dict(positions=X.lengths), "and not both"),
        (dict(candidates=None), "candidates must be an array of int32"),
        (dict(candidates=zeros(2, 0)), "candidates must cover from 1"),
        (dict(k=0), "k must be from 1 to 4096, got 0"),
        (dict(k=4097), "k must be from 1 to 4096, got 4097"),
        (dict(k=np.array(5)), "k must be a Python int"),
        (dict(is_sorted=1), "is_sorted must be True or False"),
    ],
)
def test_a_bad_layer_argument_is_named(ops, changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ops.select_from_candidates(**vars(X) | {"candidates": zeros(2, 4)} | changes)


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("top_k", dict(scores=np.array(1, np.float32), k=1), r"scores must be .* \[width\]"),
        ("top_k", dict(scores=zeros(2, 10, dtype=np.uint8), k=1), "scores must be float32 or bfloat16 or float16"),
        ("top_k", dict(scores=zeros(1, 0, dtype=BF16), k=1), "scores must cover from 1 to"),
        ("top_k", dict(scores=SCORES, k=1, order="value"), "order must be 'index' or 'score'"),
        ("top_k", dict(scores=SCORES, k=2.0), "k must be a Python int"),
        ("top_k", dict(scores=SCORES, k=1, starts=ints(1)), r"starts must be int32 or int64 \[2\]"),
        ("best_candidates", dict(scores=SCORES, lengths=X.lengths, num_candidates=0), "num_candidates must be from 1"),
        ("select_and_publish", vars(X) | dict(num_candidates=4097), "num_candidates must be from 1 to 4096"),
        ("quantize_fp4", dict(x=SCORES), r"x must be .* \[2, 128\]"),
        ("quantize_fp4", dict(x=X.q, ties="up"), "ties must be 'even' or 'zero'"),
        (
            "dequantize_fp4",
            dict(payload=zeros(2, 64, dtype=np.uint8), scales=ints(1, 2)),
            r"scales must be uint8 \[2, 4",
        ),
        ("store_fp4_keys", dict(cache=X.cache, keys=X.q[0], slots=ints(1)), r"slots must be int32 or int64 \[32\]"),
    ],
)
def test_other_bad_arguments_are_named(ops, name, arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        getattr(Ops(ops.framework, None), name)(**arguments)


@pytest.mark.parametrize("framework", ["jax", "torch"])
def test_an_implementation_asked_for_by_name_runs_or_raises(framework):
    with pytest.raises(ValueError, match="implementation must be None, 'pallas' or 'xla'"):
        Ops(framework, "triton").top_k(SCORES, 1)
    with pytest.raises(ValueError, match="dequantize_fp4 has no kernel"):
        Ops(framework).dequantize_fp4(zeros(64, dtype=np.uint8), zeros(4, dtype=np.uint8))
    if not ON_GPU:
        with pytest.raises(ValueError, match="implementation='pallas' cannot run: the kernels need"):
            Ops(framework).top_k(SCORES, 1)


def test_arrays_of_the_other_framework_are_refused():
    with pytest.raises(TypeError, match=r"scores holds a torch tensor; use pallas_kernels\.bridge\.top_k"):
        pk.top_k(torch.zeros(2, 10), 1)
    with pytest.raises(TypeError, match="lengths must be a torch tensor"):
        bridge.top_k(torch.zeros(2, 10), 1, X.lengths)


@pytest.mark.usefixtures("kernels")
def test_bad_strides_alignment_devices_and_outputs_are_refused_before_any_write():
    x = tensors(vars(X))
    out = torch.full((2, 8), 77, dtype=torch.int32, device=DEVICE)
    pool = torch.zeros(2 * X.cache.size, dtype=torch.uint8, device=DEVICE)
    for changes, message in [
        (
            dict(cache=pool[4 : 4 + X.cache.size].view(X.cache.shape)),
            "cache must .* multiples of 16 bytes.* of 4 modulo",
        ),
        (dict(cache=pool.as_strided(X.cache.shape, (4356, 1))), r"cache must .* strides \(4356, 1\)"),
        (dict(cache=pool.view(40, -1)[:, ::2]), "cache must have a contiguous last axis"),
        (dict(lengths=x["lengths"].to("cpu" if ON_GPU else "meta")), "lengths must be on the same device as q"),
        (dict(k=9), r"out.slots must be at least \[2, 9\]"),
        (dict(out=out), "out must be a Selection"),
        (dict(out=pk.Selection(out.long(), out)), "out.positions must be int32"),
        (dict(out=pk.Selection(out[:, ::2], None)), "out.positions must have stride 1"),
        (dict(out=pk.Selection(out[:1].expand(2, 8), None)), "out.positions must have rows that do not overlap"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            bridge.select_dense(**x | dict(k=4, out=pk.Selection(None, out)) | changes)
    with pytest.raises(ValueError, match="scores must have stride 1 in its last axis"):
        bridge.top_k(tensors(SCORES).T, 1)
    assert (out == 77).all()
