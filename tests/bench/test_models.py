"""The model benchmark's checks can fail."""

import contextlib
from types import SimpleNamespace

import pytest
import torch

from bench.models import audit, compare, meter, report, soak


def answer(tokens, shift=0.0):
    best = [{token: -1 + shift, 99: -2 + shift} for token in tokens]
    return dict(tokens=tokens, best=best, steps=len(tokens), cached=64)


def kimi(on=None, broken=None, **plugin):
    calls = {f"kda.{phase}": dict(served=3, handed_back={}) for phase in ("prefill", "decode")}
    calls |= plugin.pop("calls", {})
    plugin = dict(calls=calls, kernels=1, compiled_in_traffic=0) | plugin
    answers = dict(off=answer([1, 2]), on=on or answer([1, 2], 0.01), broken=broken or answer([1, 3]))
    kernels = {mode: {"step-1": {"shared": 5, mode: us}} for mode, us in dict(off=4, on=1, broken=1).items()}
    results = {
        mode: dict(answers=[x], kernels=kernels[mode], plugin=plugin, stand_ins=[]) for mode, x in answers.items()
    }
    return compare.record("kimi-linear", "decode", results)


def test_a_good_run_has_no_fault():
    assert not report.faults([kimi()])
    assert "| kimi-linear | decode | 1 x 1,024 | 9 | 6 | 1.50x | 4 (44%) | 1 |" in report.as_markdown("", {}, [kimi()])


@pytest.mark.parametrize(
    ("record", "fault"),
    [
        (kimi(on=answer([1, 2], 0.2)), "the outputs differ"),
        (kimi(on=answer([1, 3])), "the outputs differ"),
        (kimi(on=answer([1, 2], float("nan"))), "the outputs differ"),
        (kimi(broken=answer([1, 2])), "a planted fault went unnoticed"),
        (kimi(calls={"kda.decode": dict(served=0, handed_back={})}), "kda.decode served nothing"),
        (kimi() | dict(cached_tokens=0), "no prompt went on from the prefix cache"),
        (kimi(calls={"kda.decode": dict(served=1, handed_back={"why": 1})}), "kda.decode handed back: why"),
        (kimi(compiled_in_traffic=2), "2 kernels were compiled in traffic"),
        (kimi() | dict(audit={"topk.paged picks": [990, 1000]}), "only 990 of 1000 topk.paged picks agree"),
        (compare.record("glm-5", "decode", dict(on=dict(error="E"))), "the server failed with the plugin on: E"),
    ],
)
def test_a_fault_is_named(record, fault):
    assert list(compare.faults(record)) == [fault]


def soaked(leak):
    memory = [dict(allocated=900 + leak * i + 30 * (i % 2), reserved=min(500 * i, 1500), host=99) for i in range(12)]
    result = dict(stand_ins=[], plugin=kimi()["plugin"], requests=768, tokens=9000, cached_tokens=64, memory=memory)
    return [soak.record("kimi-linear", "decode", dict(soak=result))]


def test_a_soak_tells_a_leak_from_caches_that_fill():
    assert "| 930 (+0) | 1,500 (+0) | 99 (+0) |" in report.as_markdown("", {}, soaked(0), soaked=True)
    assert not report.faults(soaked(0), soaked=True)
    assert report.faults(soaked(5), soaked=True) == ["kimi-linear, decode: allocated memory grew by 20 MiB"]


def test_a_soak_mixes_lengths_and_shares_prefixes():
    (first, _), (second, answers) = soak.rounds(2, 5000)
    assert 0 < min(map(len, second)) < 5 and 2500 < max(map(len, second)) <= 5000 and min(answers) == 1
    assert any(len(a) > 2 and a[:2] == b[:2] for a in first for b in second)


def test_picks_are_compared_as_sets_and_padding_is_none():
    ours, theirs = torch.tensor([[[4, 2, -1], [7, -1, -1]], [[2, 4, -1], [8, 7, 9]]])
    assert [int(x) for x in audit.shared_picks(ours, theirs)] == [3, 5]


def test_the_meter_profiles_only_the_settled_steps_of_marked_requests(monkeypatch):
    @contextlib.contextmanager
    def profiling(steps):
        before, times = len(ran), {}
        yield times
        times["kernel"] = (len(ran) - before) / steps

    monkeypatch.setattr(meter, "profiling", profiling)
    ran, written = [], {}
    hook = meter.Meter(lambda name, times: written.update({name: dict(times)})).around_batch
    for rid in ["other", f"{meter.MARK}/step/1/0"] * (meter.SETTLING_STEPS + meter.TIMED_STEPS + 2):
        batch = SimpleNamespace(reqs=[SimpleNamespace(rid=rid)], forward_mode=SimpleNamespace(is_decode=lambda: True))
        hook(lambda _, batch: batch.reqs[0].rid != "other" and ran.append(1), None, batch)
    assert written == {"step-1": {"kernel": 1}}


def test_a_kernel_is_not_charged_for_waiting_on_its_predecessor():
    assert meter.busy_time([(0, 10, "a"), (2, 13, "b"), (3, 4, "c"), (20, 21, "a")]) == dict(a=11, b=3, c=0)
