"""The plugin beside the real vLLM. `make compat` runs this on a CPU."""

import importlib.util

import pytest

from tests.support import ON_GPU, run_python

needs_vllm = pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM; see `make compat`")
CHECKS = [
    *(f"linear:{name}" for name in ("qwen", "qwen_with_drafts", "kimi_linear", "kimi_k3_with_drafts")),
    *(f"indexer:{name}" for name in ("with_one_draft", "with_two_drafts", "compressed")),
]


@needs_vllm
@pytest.mark.parametrize("check", CHECKS)
def test_in_a_worker(check):
    printed = run_python("-m", "tests.bridge.vllm", check, **{} if ON_GPU else dict(TRITON_INTERPRET="1"))
    assert "pallas-kernels is ready" in printed and "could not warm up" not in printed and "leaves out" not in printed
