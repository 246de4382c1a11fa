"""The compile cache, warming up, and loading onto the right device."""

import dataclasses
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from pallas_kernels import bridge
from pallas_kernels.bridge import loading
from pallas_kernels.gpu import cache, compiler
from pallas_kernels.gpu.devices import EXAMPLES, H100
from tests import offline
from tests.calls import CALLS
from tests.forks import run_forked
from tests.real_sizes import CASES
from tests.support import ON_GPU, ROOT, Ops, assert_bar_ends_full, assert_same, run_python, stable_top_k, tensors


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv(cache.SETTING, str(tmp_path))
    return tmp_path


def entries(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


@pytest.mark.skipif(ON_GPU, reason="the stub driver stands in for a GPU")
def test_calls_follow_the_tensors_device_and_a_second_process_lowers_nothing(folder):
    # For each call: its tensor's device, then that of the kernel, the launch, the stream and the output.
    launches = "1 1 1 1 1\n0 0 0 0 0\n1 1 1 1 1\n"
    for lowered in (1, 0):
        output = run_forked("tests.bridge.two_devices")
        assert f"{launches}lowered {lowered}, loaded 2" in output


def test_a_description_tells_kernels_apart_and_holds_no_address():
    kernels = {
        step.kernel for gpu in EXAMPLES.values() for case in CASES.values() for step in offline.record(gpu, *case)
    }
    descriptions = {kernel.description for kernel in kernels}
    assert len(descriptions) == len(kernels) and not any(" at 0x" in text for text in descriptions)


@pytest.mark.parametrize("damage", [lambda x: b"", lambda x: x[:-1], lambda x: x[:40] + b"?" + x[41:]])
def test_a_damaged_entry_is_rebuilt(folder, damage):
    cache.fetch("a", lambda: b"module" * 9)
    (path,) = entries(folder)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.warns(UserWarning, match="is damaged, and is being rebuilt"):
        assert cache.fetch("a", lambda: b"again") == b"again"
    assert cache.fetch("a", pytest.fail) == b"again"


def test_another_description_misses(folder):
    assert [cache.fetch(text, text.encode) for text in "aba"] == [b"a", b"b", b"a"] and len(entries(folder)) == 2


def test_no_kernel_of_another_source_is_served(folder, tmp_path_factory):
    """Each process fetches under one description, and would build its own name."""
    package = tmp_path_factory.mktemp("copy") / "pallas_kernels"
    shutil.copytree(ROOT / "pallas_kernels", package, ignore=shutil.ignore_patterns("__pycache__"))
    edit = f"open({str(package / 'bridge' / 'sglang' / 'kda.py')!r}, 'a').write('#')"

    def fetch(name, before="", during="0"):
        script = f"""
import sys; sys.path.insert(0, {str(package.parent)!r})
from pallas_kernels.gpu import cache
{before}
print("got", cache.fetch("a", lambda: ({during}, b"{name}")[1]).decode())
"""
        return run_python("-c", script).split("got ")[1].split()[0]

    assert [fetch("first"), fetch("second")] == ["first", "first"]
    assert fetch("stale", before=edit) == "stale" and fetch("overtaken", during=edit) == "overtaken"
    assert len(entries(folder)) == 1 and fetch("edited") == "edited" and len(entries(folder)) == 2


def test_a_kernel_from_outside_the_package_is_not_kept(folder, monkeypatch):
    monkeypatch.setattr(compiler, "lower", lambda kernel, device: b"module")
    kernel = offline.record(H100, *CASES["tails"])[0].kernel
    compiler.module_of(dataclasses.replace(kernel, body=lambda block: None), H100)
    assert not entries(folder)
    for assembler in (87, 90, 90):
        compiler.module_of(kernel, dataclasses.replace(H100, assembler=assembler))
    assert len(entries(folder)) == 2


def test_an_unwritable_cache_is_bypassed_and_an_empty_setting_turns_it_off(folder, monkeypatch):
    (folder / "file").touch()
    monkeypatch.setenv(cache.SETTING, str(folder / "file" / "cache"))
    with pytest.warns(UserWarning, match="is bypassed .* see PALLAS_KERNELS_CACHE_DIR"):
        assert cache.fetch("a", lambda: b"module") == b"module"
    monkeypatch.setenv(cache.SETTING, "")
    assert [cache.fetch("a", text.encode) for text in "xy"] == [b"x", b"y"]


def test_eight_processes_start_at_once(folder):
    script = """
import os, warnings
from pallas_kernels.gpu import cache
warnings.simplefilter("error", UserWarning)
for _ in range(3):
    os.fork()
assert all(cache.fetch(str(i), lambda: bytes([i]) * 300_000) == bytes([i]) * 300_000 for i in range(60))
os.write(1, b"whole ")
"""
    assert run_python("-c", script).count("whole") == 8 and len(entries(folder)) == 60


@pytest.mark.usefixtures("kernels")
def test_warming_up_writes_nothing():
    given, results = tensors(CALLS["kda_verify"]), []
    bridge.warm_up(lambda _: results.append(bridge.kda_verify(**given)), [0], progress=False)
    assert not results[0][0].any()
    assert_same(results[0][1], CALLS["kda_verify"]["scratch"])


@pytest.mark.gpu
def test_after_warming_up_the_first_call_can_be_captured(capsys):
    scores = torch.randn(9, 3000, device="cuda")
    step = lambda rows: bridge.top_k(scores[:rows], 77)  # noqa: E731
    loading.entries.clear(), bridge.plans.sites.clear()
    assert bridge.warm_up(step, [1, 3, 4, 9]) == 1
    assert_bar_ends_full(capsys.readouterr().err, 1)
    assert bridge.warm_up(step, [9]) == 0
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = step(9)
    graph.replay()
    assert_same(got, stable_top_k(scores.cpu().numpy(), 77))


@pytest.mark.gpu
def test_a_second_process_loads_every_kernel_from_the_cache(folder):
    script = """
from tests.calls import CALLS
from tests.support import REFERENCE, Ops, assert_same
from pallas_kernels.gpu import compiler
lowered, lower = [], compiler.lower
compiler.lower = lambda *arguments: lowered.append(arguments) or lower(*arguments)
assert_same(*(ops.select_and_publish(**CALLS["select_and_publish"]) for ops in (Ops("torch"), REFERENCE)))
print("lowered", len(lowered))
"""
    for lowered in (2, 0):
        assert f"lowered {lowered}" in run_python("-c", script)


@pytest.mark.gpu
def test_threads_that_compile_and_launch_at_once():
    def work(name):
        with torch.cuda.stream(torch.cuda.Stream()):
            return [getattr(Ops("torch"), name)(**CALLS[name]) for _ in range(10)]

    names = ["select_blocks", "top_k", "select_dense", "kda_verify"] * 2
    with ThreadPoolExecutor(8) as threads:
        for name, results in zip(names, list(threads.map(work, names)), strict=True):
            assert_same(results, [getattr(Ops("torch"), name)(**CALLS[name])] * 10)
