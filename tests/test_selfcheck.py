"""`python -m pallas_kernels check`."""

import re
import subprocess
import sys

import pytest

from pallas_kernels import bridge
from pallas_kernels.selfcheck import cases, frameworks, run
from tests.random_calls import NAMES
from tests.support import DEVICE, ON_GPU, ROOT, assert_bar_ends_full, run_python

SMALL = cases.make(1024, 1)


def test_every_op_with_a_kernel_passes(kernels, capsys):
    assert run.run(frameworks.with_torch(DEVICE), SMALL, repeats=1)
    printed = capsys.readouterr()
    assert sorted(re.findall(r"^(\w+) +pass +[\d,]+ us$", printed.out, re.MULTILINE)) == sorted(NAMES)
    assert_bar_ends_full(printed.err, len(NAMES))


@pytest.mark.parametrize("kernels", ["sm80"], indirect=True)
def test_an_op_without_kernels_for_the_gpu_is_named_and_left_out(kernels, capsys):
    assert set(SMALL) - set(run.with_kernels(SMALL)) == {"kda_prefill", "gdn_prefill"}
    assert "Not checked: gdn_prefill needs sm90" in capsys.readouterr().out


def test_a_wrong_result_and_an_error_are_reported_and_the_rest_still_run(kernels, capsys, monkeypatch):
    decode = bridge.kda_decode
    monkeypatch.setattr(bridge, "kda_decode", lambda lower_bound, **rest: decode(lower_bound=-4.0, **rest))
    monkeypatch.setattr(bridge, "quantize_fp4", lambda **_: 1 / 0)
    some = {name: SMALL[name] for name in ("quantize_fp4", "kda_decode", "keep_tails")}
    assert not run.run(frameworks.with_torch(DEVICE), some, repeats=1)
    lines = "quantize_fp4 +FAIL +ZeroDivisionError.*\nkda_decode +FAIL .* values differ.*\nkeep_tails +pass.*\n1 of 3"
    assert re.search(lines, capsys.readouterr().out)
    assert run.run(frameworks.with_jax(), {"keep_tails": SMALL["keep_tails"]}, repeats=1)


@pytest.mark.skipif(ON_GPU, reason="needs a host without a GPU")
def test_without_a_gpu_it_does_not_pass():
    result = subprocess.run([sys.executable, "-m", "pallas_kernels", "check"], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 1 and "Nothing was checked: the kernels need an NVIDIA GPU" in result.stderr


@pytest.mark.gpu
@pytest.mark.parametrize("framework", ["jax", "torch"])
def test_the_command(framework):
    output = run_python("-m", "pallas_kernels", "check", "--framework", framework)
    assert re.search(r"Device: .* sm\d+.*\nCUDA: +driver for CUDA \d+\.\d, ptxas of CUDA \d+\.\d\nVersions: ", output)
    assert f"{len(NAMES)} of {len(NAMES)} ops passed" in output
