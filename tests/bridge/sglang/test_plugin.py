"""The plugin beside the real SGLang, on a CPU. `make compat` runs this."""

import importlib.metadata
import importlib.util
import pkgutil

import pytest

from bench.models import stand_ins
from pallas_kernels import dispatch
from pallas_kernels.bridge import sglang as adapters
from pallas_kernels.bridge.plugin import parameters
from pallas_kernels.bridge.sglang import families, plugin
from pallas_kernels.gpu import plugin as jax_plugin
from pallas_kernels.gpu.devices import B200, H100
from tests.support import ON_GPU, run_python

pytestmark = [
    pytest.mark.skipif(not importlib.util.find_spec("sglang"), reason="needs SGLang; see `make compat`"),
    pytest.mark.skipif(ON_GPU, reason="on a GPU, `make bench-models` runs the whole server"),
]
WRITER = "sglang.kernels.ops.attention.dsv4.fp4_indexer_rope.index_k_norm_rope_pack_store"


@pytest.mark.parametrize(
    "check",
    [
        *("kimi_trees", "kimi_ring", "qwen_chains", "qwen_trees", "minimax", "deepseek_v41", "deepseek_v4"),
        *("deepseek_v32", "deepseek_v32_in_fp8"),
    ],
)
def test_under_the_real_scheduler(check):
    printed = run_python("-m", "tests.bridge.sglang.models", check, TRITON_INTERPRET="1")
    assert "pallas-kernels is ready" in printed and "could not warm up" not in printed and "not apply" not in printed


@pytest.fixture
def registered(monkeypatch):
    """By target, what the plugin gives SGLang's registry. Nothing is applied."""
    stand_ins.install()
    registry = pkgutil.resolve_name("sglang.srt.plugins.hook_registry.HookRegistry")
    monkeypatch.setenv("PALLAS_KERNELS_SGLANG", "1")
    yield registry._hooks
    registry.reset()


def call_the_writer(registered):
    """With arguments that the adapter refuses, so that the reason tells whether it was asked."""
    ((_, around, _),) = registered[WRITER]
    assert around(lambda *_, **__: "SGLang's", *[None] * 7, ratio=1) == "SGLang's"


def test_every_family_is_hooked(registered, monkeypatch):
    monkeypatch.setenv("PALLAS_KERNELS_SGLANG", "1")
    assert not plugin.register().left_out
    assert all(dict(x.targets).keys() <= registered.keys() for x in families.make().values())


@pytest.mark.parametrize("name", ["make_full_topk_indexer", "make_candidate_indexer"])
def test_the_factories_have_sglangs_signatures(registered, name):
    theirs = pkgutil.resolve_name(f"sglang.srt.layers.attention.dsv4.v41_indexer.{name}")
    assert parameters(getattr(adapters, name)) == parameters(theirs)


def test_an_unknown_family_is_named(registered, monkeypatch):
    monkeypatch.setenv("PALLAS_KERNELS_SGLANG", "kda,sampler")
    with pytest.raises(ValueError, match="PALLAS_KERNELS_SGLANG must be 0, 1 or some of indexer,"):
        plugin.register()


def test_an_unknown_version_is_hooked_only_if_asked_and_where_signatures_hold(registered, monkeypatch, caplog):
    version = importlib.metadata.version
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "1.1.0" if name == "sglang" else version(name))
    assert plugin.register() is None and not registered and "replaces nothing: it knows SGLang 1.0.1" in caplog.text
    monkeypatch.setenv("PALLAS_KERNELS_SGLANG_ANY_VERSION", "1")
    monkeypatch.setattr(WRITER, lambda input, more: None)
    assert plugin.register().left_out == {"writer": f"{WRITER} has another signature"}
    assert registered and WRITER not in registered and "has not been tested with SGLang 1.1.0" in caplog.text


def test_nothing_is_hooked_without_direct_launch(registered, monkeypatch, caplog):
    monkeypatch.setattr(jax_plugin, "obstacle", lambda: "this JAX is unknown")
    assert plugin.register() is None and not registered and "replaces nothing: this JAX is unknown" in caplog.text


@pytest.mark.parametrize(("chip", "asked", "serves"), [(H100, "1", True), (B200, "1", False), (B200, "writer", True)])
def test_a_chip_that_was_never_timed_is_served_only_by_name(registered, monkeypatch, chip, asked, serves):
    monkeypatch.setenv("PALLAS_KERNELS_SGLANG", asked)
    with dispatch.targeting(chip, interpreted=True):
        hooked = plugin.register()
        call_the_writer(registered)
    (reason,) = hooked.report()["calls"]["writer.store"]["handed_back"]
    assert ("never been timed on NVIDIA B200" not in reason) == serves


def test_a_hook_that_sglang_did_not_apply_is_reported(registered, caplog):
    plugin.register().get_ready(None)
    assert "SGLang did not apply these hooks" in caplog.text and WRITER in caplog.text
