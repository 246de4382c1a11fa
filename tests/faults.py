"""Kernels that are wrong on purpose, to show that compute-sanitizer and the interpreter notice."""

import uuid

import torch
from jax.experimental import pallas as pl

from pallas_kernels.bridge import dispatch
from pallas_kernels.gpu import lanes
from pallas_kernels.op import Op, no_results


def read_past_the_end(block, x):
    x.at(0).store(4, x.at(block.thread + 1).load(4))


def exchange_without_a_barrier(block, x):
    block.shared.words.store(block.thread, block.thread)
    x.at(block.thread).store(4, block.shared.words.load(block.thread ^ 64))


def split_a_warp_at_a_barrier(block, x):
    pl.when(block.thread & 1 == 0)(lanes.sync_block)
    x.at(block.thread).store(4, [block.thread])


FAULTS = {
    "memcheck": read_past_the_end,
    "racecheck": exchange_without_a_barrier,
    "synccheck": split_a_warp_at_a_barrier,
}


def run_kernel(body, device):
    """Runs one block of 128 threads, with a word each in `x` and in shared memory, and returns `x`."""

    def launch(launcher, x, out):
        launcher.launch(body, dict(x=x), updates=[x], grid=1, threads=128, shared={"words": 128})

    op = Op(f"fault {uuid.uuid4()}", lambda **_: None, no_results, launch, print, updates="x")  # Plans go by name.
    dispatch.Frontend("pallas", False).call(op, x=(x := torch.zeros(128, dtype=torch.int32, device=device)), out=None)
    return x
