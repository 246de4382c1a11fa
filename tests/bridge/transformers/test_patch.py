"""`patch(model)` on Transformers' own models, against the same models unpatched."""

import copy
import functools
import importlib.metadata

import pytest
import torch

from pallas_kernels.bridge import api
from pallas_kernels.bridge import transformers as adapters
from pallas_kernels.bridge.transformers import indexer
from tests.bridge.transformers.support import MODELS, Steering, make, prompts
from tests.support import ON_GPU, ROOT, run_python

pytestmark = pytest.mark.usefixtures("kernels")
patch = functools.partial(adapters.patch, sparse_attention=False)
"""With attention's rounding, later indexers could pick otherwise. It has tests of its own."""
SERVED_BY = (
    dict.fromkeys(MODELS, ("indexer",))
    | dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen3_next"), ("gdn",))
    | dict(deepseek_v4=("indexer.scores", "top_k"))
    | dict(kimi_linear=("kda",), glm5_next=("kda", "top_k"), minimax_m3_vl=("minimax.indexer",))
)
ALIKE = "qwen3_5_moe", "qwen3_next", "glm5_next"
"""They share their adapters with others, and prefill is slow to interpret."""


@pytest.fixture(autouse=True)
def short_steps_too(monkeypatch):
    monkeypatch.setattr(indexer, "LEAST_DECODE_KEYS", 0)


def tolerance(kind):
    """The delta rule rounds in other places. A selection is the same, and so is all that follows from it.

    Unpatched, the Qwen models' scores are already up to 0.17 from those in float32, and ours about as far.
    """
    return max(dict(kda=0.1, gdn=0.4).get(name, 0) for name in SERVED_BY[kind])


def twice(model, inputs, steering, **options):
    """The second call goes on from the first one's cache, with two more tokens."""
    first = steering.generate(model, inputs, **options)
    ids = torch.cat([first.sequences, inputs["input_ids"][:, -2:]], 1)
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 5), value=1)
    return steering.generate(model, dict(input_ids=ids, attention_mask=mask), past_key_values=first.past_key_values)


WAYS = dict(
    greedy=lambda model, steering: steering.generate(model, prompts()),
    sampling=lambda model, steering: steering.generate(model, prompts(), do_sample=True),
    beams=lambda model, steering: steering.generate(model, prompts(), 4, num_beams=2),
    padding=lambda model, steering: steering.generate(model, prompts(padding=8)),  # Whole blocks, as pads tie.
    reused_cache=lambda model, steering: twice(model, prompts(), steering),
)


@pytest.mark.parametrize("kind", MODELS)
def test_generate_gives_the_models_own_scores(kind):
    model = make(kind)
    for way, generate in list(WAYS.items())[: None if ON_GPU or kind not in ALIKE else 1]:
        want = generate(model, leader := Steering())
        patched = patch(model)
        got = generate(model, follower := Steering(leader))
        patched.undo()
        assert follower.change <= tolerance(kind) and torch.equal(got.sequences, want.sequences), way
        assert tuple(sorted(name for name, x in patched.calls.items() if x["served"])) == SERVED_BY[kind]
        reasons = {reason for x in patched.calls.values() for reason in x["handed_back"]}
        assert all("needs several tokens" in x for x in reasons)


@pytest.mark.parametrize("kind", [x for x in MODELS if {"kda", "gdn"} & {*SERVED_BY[x]} and (ON_GPU or x not in ALIKE)])
def test_linear_attention_is_about_as_near_to_float32_as_the_models_own(kind):
    model, exact = make(kind), Steering()
    exact.generate(copy.deepcopy(model).float(), prompts())

    def distance():
        """The median, since a token that is routed to other experts is far off either way."""
        (follower := Steering(exact)).generate(model, prompts())
        return (torch.cat(follower.scores) - torch.cat(exact.scores)).abs().median()

    own = distance()
    patch(model)
    assert 0 < distance() < 1.5 * own


@pytest.mark.parametrize(
    ("kind", "op"),
    [
        ("kimi_linear", "kda_decode"),
        ("qwen3_5", "gdn_prefill"),
        ("minimax_m3_vl", "select_blocks"),
        ("deepseek_v32", "top_k"),
        ("deepseek_v4", "index_scores"),
    ],
)
def test_a_wrong_kernel_would_be_noticed(kind, op, monkeypatch):
    model, right = make(kind), getattr(api, op)
    WAYS["greedy"](model, leader := Steering())
    patch(model)
    monkeypatch.setattr(api, op, lambda first, *rest, **options: right(-first, *rest, **options))
    WAYS["greedy"](model, follower := Steering(leader))
    assert follower.change > max(0.3, 2 * tolerance(kind))


@pytest.mark.parametrize("kind", ["deepseek_v32", "deepseek_v4"])
def test_a_decode_step_over_few_keys_is_handed_back(kind, monkeypatch):
    monkeypatch.setattr(indexer, "LEAST_DECODE_KEYS", 2**16)
    patched = patch(model := make(kind))
    WAYS["greedy"](model, Steering())
    ((reason, steps),) = (tally := patched.calls[SERVED_BY[kind][0]])["handed_back"].items()
    assert "keys in a decode step" in reason and steps == 2 * tally["served"] > 0


def test_the_models_own_code_goes_on_from_our_cache():
    model, leader = make("kimi_linear"), Steering()
    follower = Steering(leader)
    leader.generate(model, prompts(), 6)
    patched = patch(model)
    first = follower.generate(model, prompts())
    patched.undo()
    inputs = dict(input_ids=first.sequences, attention_mask=torch.ones_like(first.sequences))
    follower.generate(model, inputs, past_key_values=first.past_key_values)
    assert patched.calls["kda"]["served"] == 3 and follower.change <= tolerance("kimi_linear")


@pytest.mark.parametrize("kind", ["kimi_linear", "minimax_m3_vl", "deepseek_v32"])
def test_training_keeps_the_models_own_code(kind):
    model, inputs = make(kind).train(), prompts()
    want = model(**inputs, labels=inputs["input_ids"]).loss
    patched = patch(model)
    (loss := model(**inputs, labels=inputs["input_ids"]).loss).backward()
    assert loss == want and model.get_input_embeddings().weight.grad.any()
    assert list(patched.calls.values()) == [
        dict(served=0, handed_back={"pallas-kernels needs a model in evaluation mode": len(patched.replaced)})
    ]


@pytest.mark.parametrize("kind", ["kimi_linear", "minimax_m3_vl", "glm_moe_dsa"])
def test_float32_keeps_the_models_own_code(kind):
    model = make(kind, torch.float32)
    WAYS["greedy"](model, leader := Steering())
    patched = patch(model)
    WAYS["greedy"](model, follower := Steering(leader))
    (tally,) = patched.calls.values()
    assert follower.change == 0 and not tally["served"] and "bfloat16" in str(tally["handed_back"])


def test_the_result_names_what_was_replaced_and_a_subclass_is_left_alone():
    model = make("deepseek_v32")
    indexer = model.model.layers[0].self_attn.indexer
    indexer.__class__ = type("DeepseekV32Indexer", (type(indexer),), {"__module__": __name__})
    first, second = patch(model), patch(model)
    model(**prompts())
    assert second.replaced == {"model.layers.1.self_attn.indexer": "indexer"}
    assert (first.calls["indexer"]["served"], second.calls["indexer"]["served"]) == (0, 1)
    assert not patch(torch.nn.Linear(2, 2)).replaced


def test_bad_arguments_and_an_unknown_version_are_named(monkeypatch):
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, got str"):
        patch("kimi")
    with pytest.raises(ValueError, match="implementation must be"):
        patch(torch.nn.Linear(2, 2), implementation="triton")
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "5.20.0")
    with pytest.raises(RuntimeError, match=r"this is 5\.20\.0"):
        patch(torch.nn.Linear(2, 2))


def test_the_example():
    printed = run_python(ROOT / "examples" / "transformers_generate.py")
    assert f"{'Our kernels' if ON_GPU else 'Our XLA references'} served 24 calls" in printed
