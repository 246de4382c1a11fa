"""What needs a compiler but no GPU: machine code without spills, and programs without copies."""

import hashlib
import itertools
import re

import jax
import pytest

import pallas_kernels as pk
from pallas_kernels import dispatch, source
from pallas_kernels.gpu import unstable
from pallas_kernels.gpu.devices import EXAMPLES, H100
from tests.forks import run_forked
from tests.offline import record
from tests.real_sizes import CASES, EACH_KERNEL, IN_TILES, blocks, layer, plain
from tests.support import ON_GPU, ROOT

RUNS = {"sm90": [*EACH_KERNEL, *IN_TILES], "sm90-more": [name for name in CASES if name not in EACH_KERNEL]}
RUNS |= dict.fromkeys(["sm80", "sm100", "sm120"], EACH_KERNEL)
RUNS["sm89"] = [name for name in EACH_KERNEL if name.startswith("fp8")]  # It is sm80 with conversions to FP8.


@pytest.mark.parametrize("device", EXAMPLES.values(), ids=EXAMPLES)
def test_the_short_list_has_every_kernel_and_all_fit_the_device(device):
    bodies = {name: {step.kernel.body for step in record(device, *case)} for name, case in CASES.items()}
    assert set().union(*map(bodies.get, EACH_KERNEL)) == set().union(*bodies.values())


@pytest.mark.parametrize("device", EXAMPLES.values(), ids=EXAMPLES)
def test_any_heads_and_keys_fit_shared_memory_in_prefill(device):
    for heads, keys in itertools.product(range(8, 65, 8), ("tokens", "bfloat16")):
        steps = record(device, *plain(pk.select_dense, 999, heads, keys, ragged=True))
        assert steps and all(device.holds(dict(step.kernel.shared)) for step in steps)


@pytest.mark.parametrize("architecture", ["sm90", "sm100", "sm120"])
def test_a_multiprocessor_has_room_for_its_part_of_a_scorer_and_no_more(architecture):
    device = EXAMPLES[architecture]
    cases = [(pk.fp4_scores, *layer(rows, heads, capacity=4096)) for rows in (1, 500) for heads in range(8, 65, 8)]
    for case in *cases, CASES["verify"], CASES["blocks_of_drafts"], blocks("bfloat16", 100, 1):
        step = record(device, *case)[0]
        assert device.resident_ctas(sum(dict(step.kernel.shared).values())) * device.multiprocessors == step.grid


def compiled(cache, device, names):
    """The log of compiling some cases. pytest's cache keeps it until the source or the toolchain changes."""
    paths = "tests/offline.py", "tests/real_sizes.py", "tests/driver_stub.c", "uv.lock"
    files = [(ROOT / path).read_bytes() for path in paths]
    key, entry = f"offline/{device.architecture}-{names[0]}", (source.digest(), jax.__version__, files, names)
    digest = hashlib.sha256(repr(entry).encode()).hexdigest()
    if (log := cache.get(key, {}).get(digest)) is None:
        log = run_forked("tests.offline", device.architecture, *names, MOSAIC_GPU_DUMP_SASS="1")
        cache.set(key, {digest: log})
    return log


@pytest.mark.skipif(ON_GPU, reason="the stub driver stands in for a GPU")
@pytest.mark.parametrize("run", [pytest.param(x, marks=() if x == "sm90" else pytest.mark.every_build) for x in RUNS])
def test_kernels_compile_without_spills_and_launch(run, cache):
    names, device = RUNS[run], EXAMPLES[run.removesuffix("-more")]
    log = compiled(cache, device, names)
    assert set(re.findall(r"for '(sm_\d+)a?'", log)) == {device.architecture.replace("sm", "sm_")}
    launched, registers = re.findall(r"launched (\w+): (\d+) x (\d+)", log), re.findall(r"Used (\d+) registers", log)
    assert len(launched) >= len(names)
    assert re.findall(r"(\d+) bytes spill stores", log) == ["0"] * len(launched)
    if "page_scores" in names:
        assert "with 2 descriptors" in log and all(x in log for x in ("UTMALDG", "SYNCS", "HGMMA"))
    # See `lanes.warp_reduce`.
    assert ("REDUX" in log or run == "sm89") and not re.findall(r"@!?U?P\d +REDUX.*", log)
    for (name, grid, threads), count in zip(launched, registers, strict=True):
        if "score" in name:  # Their fixed grids must be resident all at once, or they would run in two waves.
            assert int(grid) // device.multiprocessors * int(threads) * -(-int(count) // 8) * 8 <= 2**16, name


@pytest.mark.filterwarnings("ignore:Explicitly requested dtype int64")
@pytest.mark.parametrize("name", [*EACH_KERNEL, *IN_TILES])
def test_a_jitted_op_is_nothing_but_its_kernels(name):
    function, *arguments = (CASES | IN_TILES)[name]
    with dispatch.targeting(H100, interpreted=False), unstable.lowering_for(H100.capability, H100.shared_bytes):
        program = jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()
    barriers = {"optimization_barrier"} if "output_operand_alias<" in program else set()  # Round what is updated.
    views = {"reshape", "bitcast_convert"} if "score_tiles" in program else set()  # See `test_xla_programs`.
    assert set(re.findall(r"= \"?stablehlo\.(\w+)", program)) == {"custom_call"} | barriers | views
