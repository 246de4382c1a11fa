"""The time from the end of the imports to the end of a first indexer step, in two processes that share a cache."""

import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import torch

from bench import inputs
from bench.indexer import cases as indexer
from pallas_kernels import bridge
from pallas_kernels.gpu import cache


def _first_step() -> float:
    began = time.perf_counter()
    indexer.run_step(bridge, inputs.step(32, 131072))
    torch.cuda.synchronize()
    return time.perf_counter() - began


def run() -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.environ[cache.SETTING] = folder
        for name in ("First", "Second"):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                print(f"{name} process: {process.submit(_first_step).result():.1f} s")
