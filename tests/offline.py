"""Compiles kernels to machine code through a stub driver, launches each into it, and prints the assembler's report."""

import argparse
import ctypes
import hashlib
import os
import pathlib
import re
import struct
import subprocess
import sys
import tempfile

import jax

from pallas_kernels import dispatch
from pallas_kernels.bridge.direct import Recorder
from pallas_kernels.gpu import compiler, plugin
from pallas_kernels.gpu.devices import EXAMPLES, H100
from tests.real_sizes import CASES, IN_TILES


class Launch(ctypes.Structure):
    _fields_ = [("grid", ctypes.c_uint * 3), ("block", ctypes.c_uint * 3), ("shared", ctypes.c_uint)]
    _fields_ += [("stream", ctypes.c_void_p)]


def record(device, function, *arguments):
    """The launches that the bridge would make for a JAX call."""
    recorder = Recorder(device, 0)

    def note(op, implementation, **given):
        as_buffer = lambda x: recorder.empty(x.shape, x.dtype) if hasattr(x, "shape") else x  # noqa: E731
        op.check(**(buffers := jax.tree.map(as_buffer, given)), out=None)
        op.launch_into(recorder, **buffers, out=None)

    original, dispatch.call = dispatch.call, note
    try:
        function(*arguments)
    finally:
        dispatch.call = original
    return recorder.steps


def load_stub(device=H100):
    with tempfile.TemporaryDirectory() as folder:
        source, library = pathlib.Path(__file__).with_name("driver_stub.c"), f"{folder}/libcuda.so.1"
        subprocess.run(["gcc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", library, source], check=True)
        driver = ctypes.CDLL(library, ctypes.RTLD_GLOBAL)
    ctypes.c_int.in_dll(driver, "architecture").value = int(device.architecture[2:])
    return driver


def compile_and_launch(device, step, driver):
    kernel, launch = step.kernel, Launch.in_dll(driver, "last_launch")
    entry = plugin.load(kernel, compiler.lower(kernel, device), 0)
    arguments = [0xA5 << 32] * len(step.sizes + step.inputs + step.outputs)
    (descriptors := ctypes.c_long.in_dll(driver, "descriptors")).value = 0
    assert not entry(0x5150, struct.pack(f"{len(arguments) + 1}Q", *arguments, step.grid))
    assert launch.stream == 0x5150
    assert descriptors.value or ctypes.c_long.in_dll(driver, "first_argument").value == arguments[0]  # They may lead.
    assert (launch.grid[0] * launch.grid[1], launch.block[0]) == (step.grid * kernel.cluster, kernel.threads)
    assert launch.shared <= device.shared_bytes
    print(f"launched {kernel.body.__name__}: {step.grid} x {kernel.threads} threads, {launch.shared} bytes", flush=True)
    print(f"with {descriptors.value} descriptors", flush=True)


def machine_code_digests(log):
    """Each launch in a log that has the machine code, with a digest of its instructions. Names do not enter into it."""
    for dump, launch in re.findall(r"(.*?)^launched ([^\n]*)", log, re.DOTALL | re.MULTILINE):
        instructions = re.findall(r"^\s+/\*[0-9a-f]{4,}\*/\s+([^`;]*)", dump, re.MULTILINE)
        assert instructions, launch
        yield launch, hashlib.sha256("\n".join(instructions).encode()).hexdigest()[:16]


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.offline", description=__doc__)
    parser.add_argument("architecture", choices=EXAMPLES)
    parser.add_argument("names", nargs="*", metavar="NAME", default=list(CASES), help="of cases; by default, all")
    parser.add_argument("--digests", action="store_true", help="print only a digest of each kernel's machine code")
    asked = parser.parse_args()
    if asked.digests:  # The plugin prints machine code from C++, so it takes a child process to collect it.
        command = sys.executable, "-m", "tests.offline", asked.architecture, *asked.names
        log = subprocess.check_output(command, env=os.environ | {"MOSAIC_GPU_DUMP_SASS": "1"}, text=True)
        for launch, digest in machine_code_digests(log):
            print(digest, launch)
        return
    os.environ["MOSAIC_GPU_DUMP_PTXAS"] = "1"
    stub = load_stub(device := EXAMPLES[asked.architecture])
    steps = [step for name in asked.names for step in record(device, *(CASES | IN_TILES)[name])]
    for step in {step.kernel: step for step in steps}.values():
        compile_and_launch(device, step, stub)


if __name__ == "__main__":
    main()
