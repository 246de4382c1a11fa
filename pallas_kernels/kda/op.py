"""The KDA ops: the delta rule's, with KDA's gates."""

from pallas_kernels import checks, reference
from pallas_kernels.delta import op as delta
from pallas_kernels.gpu.buffer import Buffer
from pallas_kernels.gpu.launcher import Launcher
from pallas_kernels.kda.gate import KdaGate
from pallas_kernels.op import Op, arguments, no_results


@arguments
class KdaDecode[A](delta.Step[A]):
    lower_bound: float | None


@arguments
class KdaVerify[A](delta.Verify[A]):
    lower_bound: float | None


def _check(call: KdaDecode[Buffer] | KdaVerify[Buffer], out: Buffer | None) -> None:
    if isinstance(call, KdaVerify):
        delta.check_verify(call, out)
    else:
        delta.check_decode(call, out)
    if call.lower_bound is not None:
        checks.number("lower_bound", call.lower_bound, -1)


def _launch(launcher: Launcher, call: KdaDecode[Buffer] | KdaVerify[Buffer], out: Buffer) -> None:
    delta.launch_step(launcher, call, KdaGate(call.lower_bound), out)


KDA_VERIFY: Op[KdaVerify] = Op.of(
    "kda_verify",
    KdaVerify,
    _check,
    delta.step_output,
    _launch,
    reference.kda_verify,
    updates="scratch",
    axes=delta.AXES,
)
KDA_DECODE: Op[KdaDecode] = Op.of(
    "kda_decode", KdaDecode, _check, delta.step_output, _launch, reference.kda_decode, updates="state", axes=delta.AXES
)
KDA_COMMIT: Op[delta.Commit] = Op.of(
    "kda_commit", delta.Commit, delta.check_commit, no_results, delta.launch_commit, reference.kda_commit,
    updates="state", axes=delta.AXES,
)  # fmt: skip
