"""Sparse attention under `patch(model)`, against the same models unpatched."""

import pytest
import torch
import transformers

from pallas_kernels.bridge import api
from pallas_kernels.bridge.transformers import attention, patch
from tests.bridge.transformers.support import Steering, make, prompts
from tests.support import ON_GPU

pytestmark = pytest.mark.usefixtures("kernels")
TOLERANCE = 0.1
_ONE_LAYER = dict(num_hidden_layers=1, mlp_layer_types=["dense"])
MODELS = dict(
    deepseek_v32=("attention", dict(kv_lora_rank=512) | _ONE_LAYER),
    glm_moe_dsa=("attention", dict(kv_lora_rank=512, indexer_types=["full", "shared"])),
    minimax_m3_vl=("minimax.attention", dict(num_attention_heads=4)),
)
"""No indexer follows our attention, whose rounding could change what it picks."""
WAYS = dict(
    padding=lambda model, steering: steering.generate(model, prompts(padding=8), 2),
    chunks=lambda model, steering: steering.generate(model, prompts(), 2, prefill_chunk_size=12),
    beams=lambda model, steering: steering.generate(model, prompts(), 3, num_beams=2),
)


@pytest.mark.parametrize(
    ("kind", "way"),
    [(kind, way) for kind in MODELS for way in WAYS]
    if ON_GPU
    else [
        ("deepseek_v32", "chunks"),
        ("glm_moe_dsa", "padding"),
        *(("minimax_m3_vl", x) for x in ("padding", "chunks")),
    ],
)
def test_generate_gives_the_models_own_scores(kind, way, monkeypatch):
    monkeypatch.setattr(attention, "_SLAB", 30)
    name, changes = MODELS[kind]
    WAYS[way](model := make(kind, **changes), leader := Steering())
    patched = patch(model)
    WAYS[way](model, follower := Steering(leader))
    assert follower.change or ON_GPU  # There torch's kernel can round just as ours does.
    assert follower.change <= TOLERANCE and patched.calls[name]["served"] and not patched.calls[name]["handed_back"]


@pytest.mark.parametrize(("kind", "op"), [("deepseek_v32", "sparse_attention"), ("minimax_m3_vl", "block_attention")])
def test_a_wrong_kernel_would_be_noticed(kind, op, monkeypatch):
    WAYS["padding"](model := make(kind, **MODELS[kind][1]), leader := Steering())
    patch(model, implementation="xla")
    right = getattr(api, op)
    monkeypatch.setattr(api, op, lambda q, *rest, **options: right(-q, *rest, **options))
    WAYS["padding"](model, follower := Steering(leader))
    assert follower.change > 3 * TOLERANCE


def test_the_cache_holds_latents_and_the_models_own_code_goes_on_from_it():
    model, ids = make("deepseek_v32", **MODELS["deepseek_v32"][1]), prompts()["input_ids"]
    with torch.no_grad():
        want = model(ids).logits[:, -2:]
        patched = patch(model, implementation="xla")
        cache = transformers.DynamicCache(config=model.config)
        model(ids[:, :-2], past_key_values=cache)
    assert (cache.layers[0].keys.shape, cache.layers[0].values.shape) == ((2, 1, 19, 512), (2, 1, 19, 64))
    with_gradients = model(ids[:, -2:-1], past_key_values=cache).logits
    with torch.no_grad():
        got = torch.cat([with_gradients, model(ids[:, -1:], past_key_values=cache).logits], 1)
    assert (got - want).abs().max() <= TOLERANCE
    assert patched.calls["attention"]["handed_back"]["pallas-kernels needs gradients to be off"] == 1
