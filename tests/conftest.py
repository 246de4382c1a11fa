"""One suite for every host: kernels run on the GPU if there is one, and in the interpreter if not."""

import collections
import contextlib
import dataclasses
import os
import tempfile

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("OMP_NUM_THREADS", "1")  # The workers fill the cores; BLAS threads would spin against them.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "2")  # For a mesh.
if "PALLAS_KERNELS_CACHE_DIR" not in os.environ:  # Workers inherit it, and so share what they compile.
    os.environ["PALLAS_KERNELS_CACHE_DIR"] = (_cache := tempfile.TemporaryDirectory()).name

import hypothesis
import jax
import pytest
import torch

from pallas_kernels import bridge, dispatch
from pallas_kernels.gpu.devices import EXAMPLES
from pallas_kernels.indexer import scratch
from tests.gpu import ptx_digests
from tests.support import ON_GPU, SMALL_GPU, SMALL_SLAB, TINY_GPU, Ops

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25 if ON_GPU else 5,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--arch", choices=EXAMPLES, help="use this architecture's instructions and launch shapes")
    parser.addoption("--record-ptx", action="store_true", help="if all passes on a GPU, accept the PTX as it now is")


def pytest_configure(config):
    if not ON_GPU:  # The workers share the compiled references, and the next run finds them.
        jax.config.update("jax_compilation_cache_dir", str(config.cache.mkdir("xla")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)


def pytest_terminal_summary(terminalreporter, exitstatus, config):
    passed = " ".join(report.nodeid for report in terminalreporter.stats.get("passed", ()))
    if config.getoption("--record-ptx") and exitstatus == 0 and "test_each_instruction_matches_its_twin" in passed:
        ptx_digests.record()
        terminalreporter.write_line(f"rewrote {ptx_digests.RECORD}")


def pytest_report_header():
    return f"kernels run {'on the GPU' if ON_GPU else 'in the interpreter; tests that need a GPU are skipped'}"


def _with_grids_through_torch(items):
    """Only a test's first case runs from JAX too, which traces its kernels anew for every shape."""
    from_jax = [x for x in items if "ops" in x.fixturenames and x.callspec.params["ops"] == "jax"]
    first = {x.function: x for x in reversed(from_jax)}
    repeats = set(from_jax) - set(first.values())
    return [x for x in items if x not in repeats]


def pytest_collection_modifyitems(config, items):
    if not ON_GPU:
        items[:] = _with_grids_through_torch(items)
    if config.getoption("--arch"):  # The others do not depend on it, or name an architecture themselves.
        items[:] = [x for x in items if "kernels" in x.fixturenames and x.path.name != "test_architectures.py"]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not ON_GPU:
        pytest.skip("needs a GPU")
    if item.get_closest_marker("alone") and "PYTEST_XDIST_WORKER" in os.environ:
        pytest.skip("needs the GPU to itself; run pytest -m alone")


def pytest_runtest_teardown():
    torch.cuda.empty_cache()  # Some tests take gibibytes, and a dozen workers share the GPU.


@pytest.fixture
def kernels(request, monkeypatch):
    """Makes `implementation="pallas"` work on this host. A test may name an architecture as its parameter."""
    device = EXAMPLES.get(getattr(request, "param", request.config.getoption("--arch")))
    if not ON_GPU:
        device = dataclasses.replace(device or SMALL_GPU, multiprocessors=SMALL_GPU.multiprocessors)
        monkeypatch.setattr(scratch, "MOST_ROWS", SMALL_SLAB)
    with dispatch.targeting(device, interpreted=not ON_GPU) if device else contextlib.nullcontext():
        yield


@pytest.fixture
def tiles():
    """As `kernels`, for a test of those in tiles. Only a Hopper has them."""
    if ON_GPU and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper")
    with contextlib.nullcontext() if ON_GPU else dispatch.targeting(TINY_GPU, interpreted=True):
        yield


@pytest.fixture
def unknown_jax(monkeypatch):
    """A context in which the bridge cannot launch directly, and must say so."""

    @contextlib.contextmanager
    def context():
        with monkeypatch.context() as patch, pytest.warns(UserWarning, match="calls go through DLPack"):
            patch.setattr(bridge.dispatch, "direct_obstacle", lambda _: "the JAX is unknown")
            patch.setattr(bridge.plans, "sites", collections.OrderedDict())
            yield

    return context


@pytest.fixture(params=["jax", "torch"])
def ops(request, kernels):
    return Ops(request.param)


@pytest.fixture
def torch_ops(kernels):
    """For tests of many shapes, which the bridge serves with few kernels."""
    return Ops("torch")
