"""What needs a compiler but no GPU: machine code without spills, and programs without copies."""

import re

import jax
import pytest
from offline import CASES
from support import ROOT, run_python

from pallas_kernels import dispatch
from pallas_kernels.gpu import unstable
from pallas_kernels.gpu.devices import H100


@pytest.mark.parametrize("names", [list(CASES)[i::2] for i in range(2)], ids=["even", "odd"])
def test_kernels_compile_without_spills_and_launch(names):
    if obstacle := unstable.direct_launch_obstacle():
        pytest.skip(obstacle)
    log = run_python(ROOT / "tests" / "offline.py", *names, JAX_PLATFORMS="cpu", MOSAIC_GPU_DUMP_SASS="1")
    launched, registers = re.findall(r"launched (\w+): (\d+) x (\d+)", log), re.findall(r"Used (\d+) registers", log)
    assert len(launched) >= len(names)
    assert re.findall(r"(\d+) bytes spill stores", log) == ["0"] * len(launched)
    # See `lanes.warp_reduce`.
    assert "REDUX" in log and not re.findall(r"@!?U?P\d +REDUX.*", log)
    for (name, grid, threads), count in zip(launched, registers, strict=True):
        if "score" in name:  # Their fixed grids must be resident all at once, or they would run in two waves.
            assert int(grid) // H100.multiprocessors * int(threads) * -(-int(count) // 8) * 8 <= 2**16, name


@pytest.mark.parametrize("name", CASES)
def test_a_jitted_op_is_nothing_but_its_kernels(name):
    function, *arguments = CASES[name]
    with dispatch.targeting(H100, interpreted=False), unstable.lowering_for(H100.capability, H100.shared_bytes):
        program = jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()
    assert set(re.findall(r"= \"?stablehlo\.(\w+)", program)) == {"custom_call"}
