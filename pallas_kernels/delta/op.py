"""Makes the ops of one gate."""

from collections.abc import Callable
from typing import Any

from pallas_kernels.delta import arguments, launch
from pallas_kernels.delta.arguments import Decode, Layer, Prefill, Verify
from pallas_kernels.delta.gate import Gate
from pallas_kernels.delta.prefill import launch as prefill
from pallas_kernels.gpu.buffer import Buffer
from pallas_kernels.gpu.launcher import Launcher
from pallas_kernels.op import Op

_PHASES: dict[type, tuple[Callable[..., None], Callable[..., None]]] = {
    Decode: (arguments.check_decode, launch.launch_step),
    Verify: (arguments.check_verify, launch.launch_step),
    Prefill: (arguments.check_prefill, prefill.launch_layer),
}


def define[Call: Layer[Any]](
    name: str, record: type[Call], gate_of: Callable[[Call], Gate], reference: Callable[..., object]
) -> Op[Call]:
    """`record` is that of a phase, or extends it. `gate_of` checks whatever it adds."""
    check_phase, launch_phase = next(x for phase, x in _PHASES.items() if issubclass(record, phase))

    def check(call: Call, out: Buffer | None) -> None:
        check_phase(call, out, gate_of(call).per_channel)

    def run(launcher: Launcher, call: Call, out: Buffer | None) -> None:
        launch_phase(launcher, call, gate_of(call), out)

    return Op.of(
        name,
        record,
        check,
        arguments.output,
        run,
        reference,
        updates="scratch" if issubclass(record, Verify) else "state",
        axes=arguments.AXES,
        architectures=prefill.ARCHITECTURES if issubclass(record, Prefill) else (),
    )
