"""The package as users get it. `make compat` runs this; it needs a network."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT

UV = os.environ.get("PALLAS_KERNELS_UV")


@pytest.mark.skipif(not UV, reason="installs packages; see `make compat`")
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_package_runs_the_demo_and_the_check_outside_the_checkout(tmp_path, source):
    def run(*command, status=0):
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert result.returncode == status, result.stderr
        return result.stdout + result.stderr

    uv, requirement = os.path.abspath(shutil.which(UV)), f"git+file://{ROOT}"
    if source == "wheel":
        run("git", "clone", "-q", ROOT, "clone")
        run(uv, "build", "--quiet", "--wheel", "--python", sys.executable, "--out-dir", ".", "clone")
        (requirement,) = tmp_path.glob("*.whl")
    run(uv, "venv", "--quiet", "--python", sys.executable, "env")
    run(uv, "pip", "install", "--quiet", "--python", "env/bin/python", requirement)
    assert "found 24 of 24 planted" in run("env/bin/python", "-m", "pallas_kernels", "demo", "--requests", "1")
    assert "Nothing was checked: " in run("env/bin/python", "-m", "pallas_kernels", "check", status=1)  # It has no GPU.
    (entry_points,) = tmp_path.glob("env/lib/*/site-packages/pallas_kernels-*/entry_points.txt")
    for engine in "sglang", "vllm":
        assert list(tmp_path.glob(f"env/lib/*/site-packages/pallas_kernels/bridge/{engine}/plugin.py"))
        assert f"pallas_kernels.plugins:{engine}" in entry_points.read_text()
