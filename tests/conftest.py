"""One suite for every host: kernels run on the GPU if there is a Hopper one, and in the interpreter if not."""

import os

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import hypothesis
import pytest
import torch
from support import ON_GPU, SMALL_GPU, Ops

from pallas_kernels import dispatch

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25 if ON_GPU else 8,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_report_header():
    return f"kernels run {'on the GPU' if ON_GPU else 'in the interpreter; tests that need a GPU are skipped'}"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not ON_GPU:
        pytest.skip("needs a Hopper GPU")


def pytest_runtest_teardown():
    torch.cuda.empty_cache()  # Some tests take gibibytes, and a dozen workers share the GPU.


@pytest.fixture
def kernels():
    """Makes `implementation="pallas"` work on this host."""
    if ON_GPU:
        yield
    else:
        with dispatch.targeting(SMALL_GPU, interpreted=True):
            yield


@pytest.fixture(params=["jax", "torch"])
def ops(request, kernels):
    return Ops(request.param)


@pytest.fixture
def torch_ops(kernels):
    """For tests of many shapes, which the bridge serves with few kernels."""
    return Ops("torch")
