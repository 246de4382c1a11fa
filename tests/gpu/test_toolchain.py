"""Old and foreign assemblers, unknown chips, other versions of JAX, ROCm, and launches that fail."""

import dataclasses
import inspect
import os
import re
import struct

import jax
import pytest
import torch
from jax.experimental.mosaic.gpu import core as mosaic_core

from pallas_kernels import bridge, dispatch
from pallas_kernels.bridge import dlpack, memory, runtime
from pallas_kernels.gpu import compiler, driver, plugin, unstable
from pallas_kernels.gpu.devices import H100
from tests import offline
from tests.calls import CALLS
from tests.forks import run_forked
from tests.kda.support import assert_close
from tests.real_sizes import CASES
from tests.support import ON_GPU, REFERENCE, Ops, assert_same, random_scores, stable_top_k

STUBBED = pytest.mark.skipif(ON_GPU, reason="the stub driver stands in for a GPU")


def stubbed(scenario, **environment):
    return run_forked("tests.gpu.stubbed", scenario, **environment)


@STUBBED
def test_what_cannot_be_loaded_held_or_launched_raises_and_a_late_thread_may_compile():
    output = stubbed("failures")
    assert "load raised JAX could not assemble or load top_k" in output
    assert "guessed raised this GPU has no room for top_k: 16 x" in output and "asked launched 2" in output
    assert re.search(r"has status raised a kernel could not be launched: .*error 719|no status", output)
    assert "late launched 1" in output


@STUBBED
def test_an_unmeasured_chip_is_mentioned_once_and_one_too_new_for_the_assembler_gets_xla():
    output = stubbed("toolchain")
    assert "sm90 None" in output and output.count("sm100 None") == 2
    assert output.count("Run `python -m pallas_kernels check`") == 1
    assert ("sm107 needs the ptxas of CUDA 13.4 or later" in output) == (unstable.assembler_version() < 94)


@STUBBED
def test_an_old_assembler_first_on_the_path_is_named(tmp_path):
    """It is the real one, but for what it says of its version."""
    real = os.path.join(jax._src.lib.cuda_path, "bin", "ptxas")
    (old := tmp_path / "ptxas").write_text(
        f"""#!/bin/bash
{real} "$@" 2> >(sed -E "s/current version is '[0-9.]+'/current version is '8.5'/" >&2)
"""
    )
    old.chmod(0o755)
    path = f"{tmp_path}:{os.environ['PATH']}"
    assert re.search(
        "sm90 needs the ptxas of CUDA 12.8 .* 12.7 or older.* use plain XLA", stubbed("toolchain", PATH=path)
    )
    assert "sm90 None" in stubbed("toolchain", PATH=f"{os.path.dirname(real)}:{path}")


@pytest.mark.parametrize(
    ("changes", "obstacle"),
    [
        (dict(assembler=87, driver=12080), None),
        (dict(assembler=94, driver=13000, capability=(10, 7)), None),
        (dict(assembler=0), "JAX finds none that works"),
        (dict(assembler=87, capability=(10, 3)), "sm103 needs the ptxas of CUDA 12.9"),
        (dict(assembler=90, driver=12080), "whose code this driver cannot load"),
        (dict(assembler=95, capability=(12, 2)), "the kernels need one of sm80, .* is sm122"),
        (dict(capability=(7, 5)), "is sm75"),
    ],
)
def test_an_obstacle_gives_xla_or_one_error(changes, obstacle):
    device, scores = dataclasses.replace(H100, **changes), random_scores(0, 2, 30, "f4")
    if obstacle is None:
        assert device.obstacle is None
        return
    with dispatch.targeting(device, interpreted=False):
        for framework in "jax", "torch":
            assert_same(Ops(framework, None).top_k(scores, 3), stable_top_k(scores, 3))
            with pytest.raises(ValueError, match=obstacle):
                Ops(framework).top_k(scores, 3)


@pytest.mark.parametrize("limit", [1, 3, 7])
def test_a_slice_of_a_gpu_gets_clusters_that_it_can_hold(limit):
    device = dataclasses.replace(H100, multiprocessors=132 if ON_GPU else 32, cluster_limit=limit)
    assert max(x.kernel.cluster for case in CASES.values() for x in offline.record(device, *case)) <= limit
    with dispatch.targeting(device, interpreted=not ON_GPU):
        assert_close(*(ops.kda_decode(**CALLS["kda_decode"]) for ops in (Ops("torch"), REFERENCE)))
        assert_same(Ops("torch").top_k(scores := random_scores(0, 1, 70000, "f4"), 99), stable_top_k(scores, 99))


def test_the_launcher_is_known_by_what_it_does():
    source = inspect.getsource(mosaic_core._compile_as_torch_gpu_kernel)

    def watched(old, new):
        exec(source.replace(old, new), names := dict(vars(mosaic_core)))
        return plugin.watch(names["_compile_as_torch_gpu_kernel"])

    known = plugin._WITH_STATUS, plugin._WITHOUT_STATUS
    assert watched("launch_c", "renamed") in known
    for change in ("compiled[0], compiled[1]", "compiled[1], compiled[0]"), ("arg_ptrs,\n", "arg_ptrs, 0,\n"):
        assert watched(*change) not in known
    assert watched("MosaicGpuCompile", "Other") is None and plugin.watch(None) is None


@pytest.mark.parametrize(
    ("version", "plugin_version", "launcher", "obstacle"),
    [
        ("0.12.9", "0.12.9", plugin._WITHOUT_STATUS, ""),
        ("0.11.2", "0.12.1", plugin._WITH_STATUS, "JAX's CUDA plugin is version 0.12.1, and JAX is 0.11.2"),
        ("0.12.9", "0.12.9", None, "JAX 0.12.9 launches kernels in a way that this release does not know"),
    ],
)
def test_direct_launch_needs_a_known_launcher_and_jaxs_own_plugin(
    tmp_path, monkeypatch, version, plugin_version, launcher, obstacle
):
    assert plugin.obstacle() is None
    (record := tmp_path / f"jax_cuda13_pjrt-{plugin_version}.dist-info").mkdir()
    (record / "METADATA").write_text(f"Name: jax-cuda13-pjrt\nVersion: {plugin_version}\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(plugin, "_path", lambda: tmp_path / "jax_plugins" / "xla_cuda13" / "xla_cuda_plugin.so")
    monkeypatch.setattr(plugin, "_launcher_arguments", lambda: launcher)
    monkeypatch.setattr(jax, "__version__", version)
    assert (plugin.obstacle() or "").partition(" (")[0] == obstacle


def test_rocm_is_never_taken_for_cuda(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(runtime, "describe_device", pytest.fail)
    assert bridge.dispatch.obstacle_on(torch.device("cuda", 0)).endswith("these are on an AMD GPU")
    if not ON_GPU:
        with pytest.raises(RuntimeError, match="scores is on cuda:0, and JAX has no GPU; install JAX's ROCm plugin"):
            dlpack._require_backend("scores", torch.device("cuda", 0))


@pytest.mark.parametrize(("setting", "warns"), [("FALSE", True), ("False", False), ("true", True)])
def test_preallocation_is_judged_as_jax_does(monkeypatch, recwarn, setting, warns):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", setting)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    memory.warn_if_reserved.__wrapped__()
    assert len(recwarn) == warns
    monkeypatch.setattr(unstable, "backends_have_started", lambda: False)
    memory.before_starting_jax(torch.device("cpu"))
    assert os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] == setting.lower()


@pytest.mark.parametrize(("ranks", "visible"), [(8, "5"), (2, "all")])
def test_with_a_rank_for_each_gpu_jax_sees_only_its_own(monkeypatch, ranks, visible):
    monkeypatch.setattr(unstable, "backends_have_started", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: ranks)
    try:
        memory.before_starting_jax(torch.device("cuda", 5))
        assert jax.config.values[memory.VISIBLE_DEVICES] == visible
    finally:
        jax.config.update(memory.VISIBLE_DEVICES, "all")


@pytest.mark.gpu
def test_the_real_driver_tells_its_limit_and_refuses_what_exceeds_it():
    device = runtime.describe_device(0)
    runtime.bind_context(0)
    assert 8 <= driver._cluster_limit(device, 0) < 32

    def nothing(cta, out):
        out.base.store(4, [0], where=cta.thread < 0)

    out = (recorder := bridge.direct.Recorder(device, 0)).empty((), "int32")
    recorder.launch(nothing, dict(out=out), writes=[out], grid=1, threads=128, cluster=2)
    kernel = recorder.steps[0].kernel
    entry = plugin.load(kernel, compiler.lower(kernel, device), 0)
    assert not entry(0, struct.pack("2Q", 0, 1))
    if plugin._launcher_arguments() == plugin._WITH_STATUS:
        assert "invalid" in driver.explain(entry(0, struct.pack("2Q", 0, 0)))
    with pytest.raises(RuntimeError, match=r"no room for|cuOccupancyMaxActiveClusters failed"):
        plugin.load(dataclasses.replace(kernel, cluster=32), compiler.lower(kernel, device), 0)
