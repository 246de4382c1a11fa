"""The drop-ins for flash-linear-attention, against the recurrence in float64, and against the originals."""

import importlib.util
import itertools
import pkgutil

import numpy as np
import pytest
import torch

from pallas_kernels.bridge import drop_in
from tests.delta.support import error, recur, unit
from tests.kda.support import sigmoid
from tests.support import BF16, arrays, tensors

IN_KERNEL = dict(use_qk_l2norm_in_kernel=True, use_gate_in_kernel=True, use_beta_sigmoid_in_kernel=True)
ORIGINALS = dict(chunk_kda="fla.ops.kda", chunk_gated_delta_rule="fla.ops.gated_delta_rule")


def inputs(name, shape, lengths, options, heads=(1, 2), sizes=(128, 128), dtype=BF16, alike=0.0):
    rng, (depth, width) = np.random.default_rng(0), sizes
    each, normal = [depth] * (name == "chunk_kda"), lambda *shape: rng.standard_normal(shape, np.float32)
    both = normal(2, *shape, heads[0], depth) + alike * normal(depth)
    q, k = (both if options.get("use_qk_l2norm_in_kernel") else unit(both)).astype(dtype)
    g, beta = normal(*shape, heads[1], *each) - 3, normal(*shape, heads[1])
    x = dict(q=q, k=k, v=normal(*shape, heads[1], width).astype(dtype), output_final_state=True) | options
    if options.get("use_gate_in_kernel"):
        x |= dict(
            g=g.astype(dtype), beta=beta.astype(dtype), A_log=normal(heads[1]), dt_bias=normal(heads[1], *each).ravel()
        )
    else:
        x |= dict(g=-np.logaddexp(0, g), beta=sigmoid(beta).astype(dtype))
    state = normal(len(lengths or range(shape[0])), heads[1], *sizes[:: -1 if options.get("state_v_first") else 1]) / 10
    return dict(initial_state=state, cu_seqlens=lengths and np.cumsum([0, *lengths])) | x


def in_float64(x):
    q, k, v, g, beta = (
        x[name].astype(np.float64).reshape(-1, *x[name].shape[2:]) for name in ("q", "k", "v", "g", "beta")
    )
    g = g.reshape(*beta.shape, -1)
    if x.get("use_gate_in_kernel"):
        z, rate, bound = g + x["dt_bias"].reshape(g.shape[1:]), np.exp(x["A_log"])[:, None], x.get("lower_bound")
        g, beta = bound * sigmoid(rate * z) if bound else -rate * np.logaddexp(0, z), sigmoid(beta)
        q, k, beta = unit(q), unit(k), beta * (1 + x.get("allow_neg_eigval", 0))
    bounds = np.arange(len(x["q"]) + 1) * x["q"].shape[1] if x["cu_seqlens"] is None else x["cu_seqlens"]
    turned = (lambda state: state) if x.get("state_v_first") else (lambda state: state.mT)
    results = []
    for i, rows in enumerate(itertools.starmap(slice, itertools.pairwise(bounds))):
        state = (
            np.zeros((v.shape[1], v.shape[2], k.shape[2]))
            if x["initial_state"] is None
            else turned(x["initial_state"][i])
        )
        results.append(
            recur(q[rows] * x.get("scale", q.shape[-1] ** -0.5), k[rows], v[rows], g[rows], beta[rows], state)
        )
    outs, states = zip(*results, strict=True)
    return np.concatenate(outs).reshape(x["v"].shape), turned(np.stack(states))


def errors(function, x):
    return list(map(error, arrays(function(**tensors(x))), in_float64(x)))


@pytest.mark.usefixtures("tiles")
@pytest.mark.parametrize(
    ("name", "shape", "lengths", "options"),
    [
        ("chunk_gated_delta_rule", (2, 70), None, dict(scale=0.3)),
        (
            "chunk_kda",
            (1, 80),
            [70, 0, 10],
            IN_KERNEL | dict(lower_bound=-5.0, state_v_first=True, allow_neg_eigval=True),
        ),
        pytest.param("chunk_kda", (3, 200), None, dict(initial_state=None), marks=pytest.mark.gpu),
        pytest.param("chunk_gated_delta_rule", (1, 700), [1, 699], IN_KERNEL, marks=pytest.mark.gpu),
    ],
)
def test_the_kernels_follow_the_originals_contract(name, shape, lengths, options):
    assert 2**-9 < max(errors(getattr(drop_in, name), inputs(name, shape, lengths, options))) < 2**-7


@pytest.mark.parametrize(("name", "options"), [("chunk_kda", IN_KERNEL), ("chunk_gated_delta_rule", {})])
def test_other_sizes_and_types_go_to_xla(name, options):
    x = inputs(name, (2, 9), None, options, sizes=(16, 24), dtype=np.float32)
    assert max(errors(getattr(drop_in, name), x)) < 2**-18
    assert getattr(drop_in, name)(**tensors(x) | dict(output_final_state=False))[1] is None


@pytest.mark.gpu
@pytest.mark.skipif(not importlib.util.find_spec("fla"), reason="needs flash-linear-attention")
@pytest.mark.parametrize("name", ORIGINALS)
def test_they_are_no_further_from_float64_than_the_originals(name, tiles):
    original, options = pkgutil.resolve_name(f"{ORIGINALS[name]}:{name}"), IN_KERNEL | dict(state_v_first=True)
    for alike, lasting in itertools.product((0, 3), (0, 6)):
        x = inputs(name, (1, 1000), [300, 700], options, heads=(16, 16), alike=alike)
        x["dt_bias"] -= lasting
        ours, theirs = errors(getattr(drop_in, name), x), errors(original, x)
        print(name, alike, lasting, ours, theirs)
        assert all(np.less_equal(ours, theirs)), (alike, lasting)


def test_a_backward_pass_and_what_is_not_offered_raise():
    x = tensors(inputs("chunk_kda", (1, 3), None, {}, sizes=(8, 8), dtype=np.float32))
    with pytest.raises(RuntimeError, match="gradient"):
        drop_in.chunk_kda(**x | dict(v=x["v"].clone().requires_grad_()))[0].sum().backward()
    for changes, message in (
        (dict(cp_context=1), "cp_context must be None"),
        (dict(return_intermediate_states=True), "return_intermediate_states must be False"),
        (dict(use_gate_in_kernel=True), "needs A_log"),
        (dict(g=x["beta"]), "g must have 4 axes"),
        (dict(cu_seqlens=torch.tensor([0, 1, 3], device=x["q"].device)), "initial_state"),
    ):
        with pytest.raises(ValueError, match=message):
            drop_in.chunk_kda(**x | changes)
