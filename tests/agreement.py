"""How near any op must come to its reference."""

import jax
import numpy as np

from pallas_kernels.op import OPS
from tests.attention.support import assert_attends_alike
from tests.delta.support import assert_as_chunks_allow
from tests.kda.support import assert_close
from tests.support import REFERENCE, assert_same


def reference(name, arguments):
    with jax.default_device(jax.devices("cpu")[0]):
        return getattr(REFERENCE, name)(**arguments)


def assert_agree(name, arguments, got, want):
    """Exactly, but for the ops that take exponentials."""
    if arguments.get("score") == "lse":
        np.testing.assert_allclose(got, want, rtol=2e-6, atol=2e-6)
    elif name.endswith("attention"):
        assert_attends_alike(got, want)
    elif name == "kda_commit":
        assert_close(got, want, arguments["state"])
    elif name.endswith("prefill"):
        assert_as_chunks_allow(got, want, arguments["state"])
    elif name.startswith(("kda", "gdn")):
        assert_close(got[0], want[0])
        assert_close(got[1], want[1], arguments[OPS[name].updates])
    else:
        assert_same(got, want)
