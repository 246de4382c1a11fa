"""Every op with the instructions and launch shapes of each other architecture. `--arch` does so for the whole suite."""

import jax
import numpy as np
import pytest

import pallas_kernels as pk
from pallas_kernels import reference, report
from pallas_kernels.op import OPS
from tests.attention.support import assert_attends_alike
from tests.calls import CALLS
from tests.support import BF16, E4M3, REFERENCE, Ops, assert_same, ints, stable_top_k

OTHERS = pytest.mark.parametrize("kernels", ["sm80", "sm100", "sm120"], indirect=True)
"""`tests/fp8` has sm89, which differs from sm80 only in FP8."""


def test_the_calls_cover_every_op():
    assert sorted(CALLS) == reference.__all__


@OTHERS
@pytest.mark.parametrize("name", [name for name in CALLS if OPS[name].launch and not OPS[name].architectures])
def test_an_op_matches_its_reference(kernels, name):
    got, want = (getattr(ops, name)(**CALLS[name]) for ops in (Ops("torch"), REFERENCE))
    if name.endswith("attention"):
        return assert_attends_alike(got, want)
    if not name.startswith(("kda", "gdn")):
        return assert_same(got, want)
    for a, b in zip(*map(jax.tree.leaves, (got, want)), strict=True):
        assert np.linalg.norm(a.astype("f8") - b.astype("f8")) <= 1e-3 * np.linalg.norm(b.astype("f8"))


@OTHERS
def test_prefill_is_left_to_xla(kernels):
    assert_same(Ops("torch", None).gdn_prefill(**CALLS["gdn_prefill"]), REFERENCE.gdn_prefill(**CALLS["gdn_prefill"]))
    with pytest.raises(ValueError, match="gdn_prefill needs sm90"):
        Ops("torch").gdn_prefill(**CALLS["gdn_prefill"])
    chosen = dict(line.split()[:2] for line in report.lines() if line)
    assert (chosen["gdn_prefill"], chosen["gdn_decode"]) == ("xla", "pallas")


@OTHERS
def test_long_rows_and_every_fp8_value(kernels):
    scores = np.random.default_rng(0).normal(size=(1, 70_001)).astype(np.float32)
    assert_same(Ops("torch").top_k(scores, 300), stable_top_k(scores, 300))
    keys = np.diag(np.ones(256))[:, :128].astype(E4M3)
    keys[:, 0] = np.arange(256, dtype=np.uint8).view(E4M3)
    x = np.ones((1, 1, 128), BF16), keys, pk.PageTable(ints([0]), 256), ints(256)
    assert_same(Ops("torch").block_scores(*x, block_size=1), REFERENCE.block_scores(*x, block_size=1))
