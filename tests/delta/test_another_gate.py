"""The kernels know no gate: they run one that this file makes up, whose results KDA's reference can also give."""

import dataclasses

import numpy as np

import pallas_kernels as pk
from pallas_kernels import dispatch
from pallas_kernels.delta.arguments import Verify
from pallas_kernels.delta.op import define
from pallas_kernels.gpu import floats
from pallas_kernels.op import fill
from tests.kda.support import assert_close, problem
from tests.support import REFERENCE, arrays


@dataclasses.dataclass(frozen=True)
class Mirrored:
    """KDA's bounded gate with the sign of `a_log` turned, and SiLU for the output's."""

    per_channel, rounds_output = True, False

    def rate(self, a_log):
        return floats.exp(a_log, negated=True)

    def log_decay(self, logits, rate):
        return floats.sigmoid(logits * rate) * -2.0

    def output(self, logits):
        return logits * floats.sigmoid(logits)


VERIFY = define("mirrored_verify", Verify, lambda _: Mirrored(), print)


def test_verify_follows_the_gate_that_it_is_given(kernels):
    x = problem([1, 0], 3, heads=1, norm=True, bound=-2.0)
    x.options["norm_gate"] = np.sign(x.options["norm_gate"]) * 2  # A factor that changes no rounding.
    defaults = dict(norm_eps=1e-5, round_conv=True, layer=None, scratch_rows=None, ring_rows=None, chunked=False)
    defaults |= dict(parents=None, row_starts=None)
    got = arrays(dispatch.run(VERIFY, fill(Verify, defaults | x.arguments()), "pallas"))
    weights = pk.KdaWeights(**vars(x.weights) | dict(a_log=-x.weights.a_log))
    out, scratch = x.replace(weights=weights).verify(REFERENCE)
    assert_close(got, (out * x.options["norm_gate"], scratch))
