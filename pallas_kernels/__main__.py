"""Reports the device, the versions and the implementation that each op will use; or runs a check, or the demo."""

import argparse
import os

import jax

import pallas_kernels as pk
from pallas_kernels import demo, report
from pallas_kernels.selfcheck import cases, frameworks, run


def _demo(arguments: argparse.Namespace, options: argparse.ArgumentParser) -> None:
    implementation, reason = pk.default_implementation()
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}")
    print(f"Implementation: {implementation} ({reason})")
    requests, context = (8, 131072) if implementation == "pallas" else (2, 20000)
    if implementation == "xla" and arguments.context is None:
        print("No kernel runs here, so the demo uses plain XLA on a shorter context.")
    requests = requests if arguments.requests is None else arguments.requests
    context = context if arguments.context is None else arguments.context
    if requests < 1 or not demo.SHORTEST <= context <= demo.LONGEST:
        options.error(f"--requests must be at least 1, and --context from {demo.SHORTEST} to {demo.LONGEST}")
    if not demo.run(requests, context, implementation):
        raise SystemExit("The demo FAILED its checks.")


def _check(framework: str | None) -> None:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    print("\n".join(report.machine()), end="\n\n", flush=True)
    implementation, reason = pk.default_implementation()
    if implementation == "xla":
        raise SystemExit(f"Nothing was checked: {reason}.")
    if framework == "torch" and not frameworks.torch_has_a_gpu():
        raise SystemExit("Nothing was checked: torch is missing, or finds no GPU.")
    from_torch = framework != "jax" and frameworks.torch_has_a_gpu()
    chosen = frameworks.with_torch("cuda") if from_torch else frameworks.with_jax()
    if not run.run(chosen, run.with_kernels(cases.make(run.CONTEXT, run.KDA_HEADS))):
        raise SystemExit("The check FAILED. Please report it, with everything above.")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m pallas_kernels", description=__doc__)
    commands = parser.add_subparsers(dest="command")
    check = commands.add_parser("check", help="test every op's kernels on this GPU, in about a minute")
    check.add_argument("--framework", choices=("jax", "torch"), help="default: torch if it finds a GPU")
    options = commands.add_parser("demo", help="run DeepSeek-V4.1's eight indexer layers, check them and time them")
    options.add_argument("--requests", type=int, help="default: 8 with the kernels, 2 without")
    options.add_argument(
        "--context", type=int, help="tokens a request; default: 131072 with the kernels, 20000 without"
    )
    arguments = parser.parse_args()
    if arguments.command == "demo":
        _demo(arguments, options)
    elif arguments.command == "check":
        _check(arguments.framework)
    else:
        print("\n".join(report.lines()))


if __name__ == "__main__":
    main()
