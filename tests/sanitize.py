"""Runs every kernel under compute-sanitizer's memcheck, racecheck and synccheck: `python -m tests.sanitize`.

Each tool must first catch a fault planted for it. Every buffer is an allocation of its own, rounded up to 16 bytes.
"""

import contextlib
import itertools
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from jax.experimental import pallas as pl

from pallas_kernels.bridge import dispatch, loading
from pallas_kernels.gpu import lanes
from pallas_kernels.gpu.devices import H100
from pallas_kernels.op import Op, no_results
from tests import offline
from tests.attention import support as attention
from tests.blocks import support as blocks_support
from tests.delta.support import Layer
from tests.fp8 import support as fp8_support
from tests.guarded import Guards
from tests.kda import support as kda_support
from tests.random_calls import NAMES, random_call
from tests.real_sizes import CASES
from tests.support import BF16, CHILD_PATH, E4M3, ints, problem, random_scores

SHAPES, PARTS, ATTEMPTS, PATIENCE_SECONDS = 4, 6, 3, 300
RANDOM = SHAPES * len(NAMES)
"""Of the calls."""
stopping = threading.Event()


def read_past_the_end(cta, x):
    x.at(0).store(4, x.at(cta.thread + 1).load(4))


def exchange_without_a_barrier(cta, x):
    cta.shared.words.store(cta.thread, cta.thread)
    x.at(cta.thread).store(4, cta.shared.words.load(cta.thread ^ 64))


def split_a_warp_at_a_barrier(cta, x):
    pl.when(cta.thread & 1 == 0)(lanes.sync_cta)
    x.at(cta.thread).store(4, [cta.thread])


FAULTS = {
    "memcheck": read_past_the_end,
    "racecheck": exchange_without_a_barrier,
    "synccheck": split_a_warp_at_a_barrier,
}


def plant(tool):
    def launch(launcher, x, out):
        launcher.launch(FAULTS[tool], dict(x=x), updates=[x], grid=1, threads=128, shared={"words": 128})

    op = Op("fault", lambda **_: None, no_results, launch, print, updates="x")
    dispatch.Frontend("pallas", False).call(op, x=torch.zeros(128, dtype=torch.int32, device="cuda"), out=None)


def calls():
    """Random ones, kept small as racecheck is slow, and the forms that only long rows or large batches take."""
    for seed, name in itertools.product(range(SHAPES), NAMES):
        yield name, random_call(name, seed, 0, 1 / 8)
    for width in (10**6, 2**21):
        yield "top_k", dict(scores=random_scores(0, 2, width, np.float32), k=512)
    for width, k in (250, 8), (3000, 70):
        yield "top_k", dict(scores=random_scores(0, 5, width, np.float32), k=k, order="score")
    yield "select_and_publish", vars(problem([40000] + [70] * 7, 2**18, heads=8, damage=0.1))
    for heads, each in (64, 1), (32, 3), (64, 20):
        x = fp8_support.problem([4000] * each + [70] * each, 4096, heads=heads, each=each, damage=0.1)
        yield "index_scores", vars(x) | {"rows_per_request": each}
    yield "best_candidates", dict(scores=random_scores(0, 1, 2**18, np.float32), lengths=ints(2**18))
    yield "local_best_blocks", dict(scores=random_scores(0, 1, 16384, np.float32)[None])
    yield "select_blocks", vars(blocks_support.problem([5000], 16384, heads=1)) | {"block_size": 1}
    prefill = vars(blocks_support.problem([600] * 70, 640, heads=2, damage=0.1))
    yield "select_blocks", prefill | {"k": 2, "row_starts": ints(0, 67, 70)}
    x = kda_support.problem([1], 20, heads=1, ring=True, pool=2)
    yield "kda_commit", dict(state=x.state, scratch=x.scratch, slots=x.slots, accepted=ints(19))
    for family, row_starts in ("gdn", ints(0, 300, 301)), ("kda", ints(0, 290, 7, 200, *[-9] * 40)):
        slots = [3, 1, 0, *[-1] * 40][: len(row_starts) - 1]  # The second's requests overlap, which must not fault.
        yield f"{family}_prefill", Layer(family).arguments(slots, 301) | dict(row_starts=row_starts)
    for kind, rows, heads in ("bf16", 133, 16), ("scaled", 170, 32), ("paged", 67, 128):  # Whole rows, and split ones.
        yield "sparse_attention", attention.latent_call(0, kind, rows, heads, 200)[0]
    for dtype, rows in (BF16, 220), (E4M3, 134):
        yield "block_attention", attention.block_call(0, dtype, rows, 16, 1, 4)[0]
    yield "gdn_decode", Layer("gdn", heads=(1, 9)).arguments([1, 0], 2)
    for chunked in (False, True):
        x = kda_support.problem([2, 0] + [-1] * 31, 9, heads=3, ring=True, norm=True, pool=33)
        yield "kda_verify", x.arguments() | {"chunked": chunked}


def run_part(part):
    for layout_seed, (name, arguments) in list(enumerate(calls()))[part::PARTS]:
        guards = Guards(margin=0, device="cuda")
        guards.call(name, guards.place(arguments, layout_seed, gaps=[0, 48 if layout_seed < RANDOM else 1024]))
        torch.cuda.synchronize()
    for kernel, _ in loading.entries:
        print("ran", kernel.body.__name__)


def attempt(tool, job):
    options = "--tool", tool, "--error-exitcode", "86", "--kernel-name", "kns=mosaic_gpu_kernel", "--print-limit", "9"
    # By default the tool gives up on a process whose imports take ten seconds, and has ports for only ten at once.
    options += "--target-processes", "application-only", "--launch-timeout", "0", "--max-connections", "64"
    environment = os.environ | CHILD_PATH | {"JAX_PLATFORMS": "cpu", "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    command = "compute-sanitizer", *options, sys.executable, "-m", "tests.sanitize", str(job)
    with tempfile.TemporaryFile("w+") as log:  # If the tool crashed, its orphan would hold a pipe open for ever.
        process = subprocess.Popen(command, env=environment, stdout=log, stderr=log, start_new_session=True)
        try:
            deadline = time.monotonic() + PATIENCE_SECONDS
            while process.poll() is None and time.monotonic() < deadline and not stopping.is_set():
                time.sleep(0.1)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        log.seek(0)
        ending = f"\nThe tool crashed or hung, in part {job}." if process.wait() < 0 else ""
        return subprocess.CompletedProcess(command, process.returncode, log.read() + ending)


def under(tool, job):
    """The tool sometimes dies on calls that it otherwise passes. It gets another attempt if it had found nothing."""
    for _ in range(ATTEMPTS):
        run = attempt(tool, job)
        found = re.search(r"^=+ (?!COMPUTE-SANITIZER$)", run.stdout, re.MULTILINE)
        if run.returncode >= 0 or run.returncode == -signal.SIGKILL or found:
            break
        print(f"{tool} itself died of {signal.Signals(-run.returncode).name} in part {job}", flush=True)
    return run


def judge(tool, planted, *parts):
    wanted = {step.kernel.body.__name__ for case in CASES.values() for step in offline.record(H100, *case)}
    ran = [name for part in parts for name in re.findall(r"^ran (\w+)", part.stdout, re.MULTILINE)]
    complaints = [part.stdout[-4000:] for part in parts if part.returncode]
    complaints += [f"{name} did not run" for name in wanted - set(ran)]
    if not re.search(rf"^=+ .*{FAULTS[tool].__name__}", planted.stdout, re.MULTILINE):
        complaints.append(f"the planted fault was missed:\n{planted.stdout[-2000:]}")
    verdict = "FAILED" if complaints else "clean"
    print(f"{tool}: {verdict}; {len(ran)} builds of {len(set(ran))} kernels", *complaints, sep="\n", flush=True)
    return not complaints


def main():
    if not (shutil.which("compute-sanitizer") and torch.cuda.is_available()):
        raise SystemExit("This needs a GPU, and the CUDA toolkit's compute-sanitizer on the PATH.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with ThreadPoolExecutor(min(os.cpu_count() + 5, 21)) as threads:
        try:
            runs = {tool: [threads.submit(under, tool, job) for job in (tool, *range(PARTS))] for tool in FAULTS}
            verdicts = [judge(tool, *(future.result() for future in futures)) for tool, futures in runs.items()]
        finally:
            stopping.set()  # The tools have process groups of their own, which an interrupt does not reach.
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    if len(sys.argv) == 1:
        main()
    elif sys.argv[1] in FAULTS:
        plant(sys.argv[1])
        torch.cuda.synchronize()
    else:
        run_part(int(sys.argv[1]))
