"""The SGLang adapters: against the references anywhere, and against SGLang's kernels where it can be imported."""

import contextlib
import importlib
import logging
import pkgutil
from types import SimpleNamespace

import jax
import numpy as np
import pytest
import torch
from prefill_support import layers
from sglang_support import BLOCKS, SCENARIOS, K, Replayed, Server, decode_layers, prefill_layers
from support import REFERENCE, arrays, assert_same

import pallas_kernels as pk
from pallas_kernels.blocks import split
from pallas_kernels.bridge import sglang as adapters
from pallas_kernels.bridge.sglang import plugin

pytestmark = pytest.mark.usefixtures("kernels")
OURS = SimpleNamespace(**vars(adapters), plan_topk_v2=lambda lengths: None)
PATHS = {adapter.__name__: path for family in plugin.TARGETS.values() for path, adapter in family.items()}
V41 = "sglang.srt.layers.attention.dsv4.v41_indexer"
TAILS = [2, 1, 9]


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


def test_the_indexers_match_the_reference():
    server = Server([2, 2, 2], [4000, 2, 1500], 2)
    dense, source, _, consumer = layers(REFERENCE, server.x, K, BLOCKS)
    assert_same(
        decode_layers(server, server.indexers(OURS), SimpleNamespace), [x.slots for x in (dense, source, consumer)]
    )
    server = Server([5, 1, 12], [2000, 1, 700], 1)
    dense, source, _, consumer = layers(REFERENCE, server.x, K, BLOCKS)
    consumer = jax.tree.map(lambda x: x[[3, 4, 5, *range(9, 18)]], consumer)
    assert_same(prefill_layers(server, server.indexers(OURS), SimpleNamespace, TAILS), [dense, source, consumer])


def test_a_prefill_shared_by_rows_gives_every_rank_the_whole_selection():
    server, sent = Server([5, 1, 12], [900, 1, 700], 1), {}
    indexer = server.indexers(OURS)[0]
    for _ in range(2):  # The first turn fills in what the second gathers.
        shards = [SimpleNamespace(group=Replayed(rank, sent), rank=rank, world=4) for rank in range(4)]
        inputs = [SimpleNamespace(**server.prefill() | {"row_shard": shard}) for shard in shards]
        list(map(indexer.topk_prefill, inputs))
    got = [pk.Selection(x.out_raw_indices, x.out_page_indices) for x in inputs]
    assert_same(got, [REFERENCE.select_dense(*server.x, k=K)] * 4)
    assert [x.shape for x in sent[0]] == [(5, K)] * 4


def test_what_is_not_supported_goes_back_to_sglang(caplog, monkeypatch):
    monkeypatch.setattr(plugin, "_handed_back", set())
    hook, arguments = plugin._around(adapters.fp4_index_logits_paged), (*[None] * 9, "a mask")
    assert [hook(lambda *given: given, *arguments) for _ in range(2)] == [arguments] * 2
    assert caplog.text.count("fp4_index_logits_paged hands some calls back to SGLang") == 1

    theirs = SimpleNamespace(consume_decode=lambda *given: given, private=7)
    make = plugin._around_factory(adapters.make_candidate_indexer)
    options = dict(token_to_kv_pool=None, req_to_token=None, page_size=256, candidate_topk_blocks=8, selector=None)
    assert make(lambda **_: (theirs, theirs), candidate_block_size=16, **options) == (theirs, theirs)
    ours, _ = make(lambda **_: (theirs, theirs), candidate_block_size=8, **options)
    assert ours.private == 7 and ours.consume_decode("inputs", "their list") == ("inputs", "their list")


def test_the_plugin_does_nothing_unless_asked(monkeypatch):
    monkeypatch.setattr(importlib, "import_module", lambda name: pytest.fail(f"it imported {name}"))
    monkeypatch.delenv(plugin.SETTING, raising=False)
    plugin.register()
    monkeypatch.setenv(plugin.SETTING, "kda,attention")
    with pytest.raises(ValueError, match="PALLAS_KERNELS_SGLANG must be 0, 1 or some of indexer,"):
        plugin.register()
    monkeypatch.setenv(plugin.SETTING, "1")
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "1.1.0")
    plugin.register()


class Sglang:
    """Whatever SGLang's modules hold at the moment."""

    def __getattr__(self, name):
        return pkgutil.resolve_name(PATHS.get(name, f"sglang.kernels.ops.attention.dsv4.topk.{name}"))


@pytest.fixture
def installed(monkeypatch, caplog):
    """A context in which the plugin's hooks are applied by SGLang's registry, and hand nothing back."""
    registry = pytest.importorskip("sglang.srt.plugins.hook_registry")
    monkeypatch.setenv(plugin.SETTING, "1")
    monkeypatch.setattr(plugin, "_handed_back", set())

    @contextlib.contextmanager
    def hooks():
        originals = {path: pkgutil.resolve_name(path) for path in PATHS.values()}
        plugin.register()
        registry.HookRegistry.apply_hooks()
        try:
            assert all(
                pkgutil.resolve_name(path).__wrapped__ is x and path in caplog.text for path, x in originals.items()
            )
            yield
            assert not plugin._handed_back and not [x for x in caplog.records if x.levelno > logging.WARNING]
        finally:
            registry.HookRegistry.reset()
            for path, original in originals.items():
                owner, _, name = path.rpartition(".")
                registry._propagate_patch(pkgutil.resolve_name(path), original, None)
                setattr(pkgutil.resolve_name(owner), name, original)

    return hooks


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
@pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda x: x.__name__)
def test_a_hooked_function_agrees_with_the_original(installed, scenario):
    want = arrays(scenario(Sglang())[0]())
    with installed():
        for got in eagerly_and_in_a_graph(scenario(Sglang())[0]):
            assert_agree(scenario, got, want)


def selector():
    backends = importlib.import_module("sglang.srt.layers.attention.dsa.dsa_topk_backend").DSATopKBackend
    return importlib.import_module(V41).TopKSelector(backends.SGL_KERNEL)


def chosen_scores(server, slots, sign):
    """In order, for each row's chosen slots; a padding entry scores -inf."""
    (slots,), x = arrays([slots]), server.x
    table, lengths = pk.TokenTable(slots), np.full(len(slots), K, np.int32)
    rows = slice(None) if len(slots) == len(x.q) else [3, 4, 5, *range(9, 18)]
    return np.sort(REFERENCE.fp4_scores((sign * x.q[rows]).astype(x.q.dtype), x.weights[rows], x.cache, table, lengths))


@pytest.mark.gpu
def test_hooked_decode_layers_choose_the_same_scores(installed):
    """SGLang breaks ties between blocks as it likes, so the source keeps every block that has a key."""
    server, record = Server([2, 2, 2], [16 * BLOCKS, 2, 1500], 2), importlib.import_module(V41).DecodeInputs
    want = decode_layers(server, server.indexers(Sglang(), selector()), record)
    with installed():
        indexers = server.indexers(Sglang(), selector())
        for got in eagerly_and_in_a_graph(lambda: decode_layers(server, indexers, record)):
            for a, b, sign in zip(got, want, (1, 1, -1), strict=True):
                assert_same(chosen_scores(server, a, sign), chosen_scores(server, b, sign))


@pytest.mark.gpu
def test_hooked_prefill_layers_differ_only_at_the_cut(installed):
    server, record = Server([5, 1, 12], [8 * BLOCKS, 1, 700], 1), importlib.import_module(V41).PrefillInputs
    want = prefill_layers(server, server.indexers(Sglang(), selector()), record, TAILS)
    with installed():
        got = prefill_layers(server, server.indexers(Sglang(), selector()), record, TAILS)
    for a, b, sign in zip(got, want, (1, 1, -1), strict=True):
        ours, theirs = chosen_scores(server, a.slots, sign), chosen_scores(server, b.slots, sign)
        assert_same(ours[:, 4:], theirs[:, 4:])
        assert_same((a.positions >= 0).sum(1), (b.positions >= 0).sum(1))
