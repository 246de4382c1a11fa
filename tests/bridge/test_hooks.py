"""Serving a call or handing it back, whatever the engine."""

import pytest
import torch

from pallas_kernels.bridge.hooks import Hook, require
from tests.support import run_python


def test_a_refusal_is_decided_and_logged_once_for_each_kind_of_call(caplog):
    asked = []

    def adapter(x):
        asked.append(len(x))
        require(x.dtype == torch.float32, "float32")
        return "ours"

    hook = Hook("test", adapter)
    calls = [torch.zeros(5), *(torch.zeros(n, dtype=torch.float64) for n in (5, 5, 6, 50)), torch.zeros(6)]
    assert [hook(lambda x: "theirs", x) for x in calls] == ["ours", *["theirs"] * 4, "ours"]
    assert asked == [5, 5, 50, 6]
    assert hook.tally == dict(served=2, handed_back={"pallas-kernels needs float32": 4})
    assert caplog.text.count("test hands calls back: pallas-kernels needs float32") == 1


def test_a_failure_is_not_taken_for_a_refusal():
    with pytest.raises(ZeroDivisionError):
        Hook("test", lambda x: 1 / x)(lambda x: "theirs", 0)


@pytest.mark.parametrize("engine", ["sglang", "vllm"])
@pytest.mark.parametrize("setting", ["", "0"])
def test_an_entry_point_imports_nothing_while_its_plugin_is_off(engine, setting):
    heavy = {"jax", "torch", "numpy", engine}
    code = f"import sys, pallas_kernels.plugins as p; p.{engine}(); print({heavy} & sys.modules.keys())"
    assert run_python("-c", code, **{f"PALLAS_KERNELS_{engine.upper()}": setting}) == "set()\n"
