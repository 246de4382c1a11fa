"""SGLang's functions of tensors: ours against the references anywhere, and against SGLang's own on a GPU."""

import importlib.util
import pkgutil
from types import SimpleNamespace

import hypothesis
import jax
import numpy as np
import pytest
import torch
from hypothesis import strategies as st

from bench.models import stand_ins
from pallas_kernels.blocks import split
from pallas_kernels.bridge import sglang as adapters
from pallas_kernels.bridge.sglang import delta_batches, families
from tests.bridge.sglang.support import SCENARIOS, kda_cute
from tests.support import arrays, assert_same

pytestmark = pytest.mark.usefixtures("kernels")
OURS = SimpleNamespace(**vars(adapters), plan_topk_v2=lambda lengths: None)
_ATTENTION, _POOLED = "sglang.kernels.ops.attention", "sglang.srt.layers.attention.dsa.kpool_fp8_index"
PATHS = {hook.adapter.__name__: path for x in families.make().values() for path, hook in x.targets} | {
    "plan_topk_v2": f"{_ATTENTION}.dsv4.topk.plan_topk_v2",
    "topk_from_pooled_history_logits": f"{_POOLED}.topk_from_pooled_history_logits",
    "fused_kda_decode_mtp_dspark": f"{_ATTENTION}.kda_decode_mtp.fused_kda_decode_mtp_dspark",
    "fused_kda_conv_gating_verify": f"{_ATTENTION}.linear.fused_kda_conv_recurrent_verify.fused_kda_conv_gating_verify",
}


@pytest.fixture(autouse=True)
def always_split(monkeypatch):
    monkeypatch.setattr(split, "_pays", lambda *_: True)


def assert_agree(scenario, got, want):
    """KDA's float32 results agree to 1e-3 of their norm, and its BF16 ones to 1e-2; all else exactly."""
    if not scenario.__name__.startswith("kda"):
        return assert_same(got, want)
    for a, b in zip(*map(jax.tree.leaves, arrays((got, want))), strict=True):
        difference, size = (np.linalg.norm(x.ravel()) for x in (a.astype("f8") - b.astype("f8"), b.astype("f8")))
        assert a.shape == b.shape and difference <= (1e-3 if a.itemsize == 4 else 1e-2) * size


@pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda x: x.__name__)
def test_an_adapter_matches_the_reference(scenario):
    call, want = scenario(OURS)
    assert_agree(scenario, call(), want)


@hypothesis.given(st.lists(st.integers(0, 63), max_size=63), st.booleans())
def test_parents_follow_from_sglangs_links(draws, is_flat):
    tree = [-1, *(0 if is_flat else x % (i + 1) for i, x in enumerate(draws))]

    def first_after(node, parent):
        return next((i for i in range(node + 1, len(tree)) if tree[i] == parent), -1)

    children, siblings = [first_after(i, i) for i in range(len(tree))], list(map(first_after, range(len(tree)), tree))
    got = delta_batches.parents_from_links(torch.tensor([children]).int(), torch.tensor([siblings]).int())
    assert got[0, 1:].tolist() == tree[1:]


class Sglang:
    def __getattr__(self, name):
        return pkgutil.resolve_name(PATHS[name])


def eagerly_and_in_a_graph(call):
    yield arrays(call())
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="relaxed"):
        results = call()
    for x in jax.tree.leaves(results):
        if not x.is_floating_point():
            x.zero_()
    graph.replay()
    yield arrays(results)


@pytest.mark.gpu
@pytest.mark.skipif(not importlib.util.find_spec("sglang"), reason="needs SGLang")
@pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda x: x.__name__)
def test_an_adapter_agrees_with_the_original(scenario):
    if "cutlass" in stand_ins.install() and scenario is kda_cute:
        pytest.skip("needs NVIDIA's CuTe DSL")
    want = arrays(scenario(Sglang())[0]())
    for got in eagerly_and_in_a_graph(scenario(OURS)[0]):
        assert_agree(scenario, got, want)
