"""The KDA ops: the delta rule's, with KDA's gates."""

from pallas_kernels import checks, reference
from pallas_kernels.delta import arguments as delta
from pallas_kernels.delta.launch import launch_commit
from pallas_kernels.delta.op import define
from pallas_kernels.gpu.buffer import Buffer
from pallas_kernels.kda.gate import KdaGate
from pallas_kernels.op import Op, arguments, no_results


@arguments
class KdaDecode[A](delta.Decode[A]):
    lower_bound: float | None


@arguments
class KdaVerify[A](delta.Verify[A]):
    lower_bound: float | None


@arguments
class KdaPrefill[A](delta.Prefill[A]):
    lower_bound: float | None


def _gate(call: KdaDecode[Buffer] | KdaVerify[Buffer] | KdaPrefill[Buffer]) -> KdaGate:
    if call.lower_bound is not None:
        checks.number("lower_bound", call.lower_bound, -1)
    return KdaGate(call.lower_bound)


KDA_DECODE: Op[KdaDecode] = define("kda_decode", KdaDecode, _gate, reference.kda_decode)
KDA_VERIFY: Op[KdaVerify] = define("kda_verify", KdaVerify, _gate, reference.kda_verify)
KDA_PREFILL: Op[KdaPrefill] = define("kda_prefill", KdaPrefill, _gate, reference.kda_prefill)
KDA_COMMIT: Op[delta.Commit] = Op.of(
    "kda_commit", delta.Commit, delta.check_commit, no_results, launch_commit, reference.kda_commit,
    updates="state", axes=delta.AXES,
)  # fmt: skip
