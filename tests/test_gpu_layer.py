"""The interpreter's own checks."""

import jax
import numpy as np
import pytest
from jax.experimental import pallas as pl
from support import assert_same, ints

from pallas_kernels.gpu import lanes, memory
from pallas_kernels.gpu.devices import H100
from pallas_kernels.gpu.jax_launcher import JaxLauncher
from pallas_kernels.gpu.kernel import Buffer


def launch(body, x, *, cluster=1):
    """Runs `body(block, x, out)` in 128 threads a block, with 128 words of shared memory."""

    @jax.jit
    def run(x):
        launcher = JaxLauncher(H100, interpreted=True)
        out = launcher.empty((2, 128), "int32")
        operands = dict(x=Buffer.dense(x.shape, x.dtype, x), out=out)
        launcher.launch(body, operands, writes=[out], grid=1, threads=128, cluster=cluster, shared={"words": 128})
        return launcher.result(out)

    return np.asarray(run(x))


def exchange(block, barrier, distance):
    block.shared.words.store(block.thread, block.thread)
    barrier()
    return block.shared.words.load(block.thread ^ distance)[0]


def test_a_barrier_orders_shared_memory():
    def body(block, x, out):
        out.at(0, block.thread).store(4, [exchange(block, lanes.sync_block, 64)])

    assert_same(launch(body, ints(0))[0], np.arange(128, dtype=np.int32) ^ 64)


def test_a_copy_arrives_only_when_awaited():
    def body(block, x, out):
        block.shared.words.copy_from(block.thread, x.at(block.thread), 4)
        memory.commit_copies()
        for pending in (1, 0):
            memory.await_copies(pending)
            out.at(pending, block.thread).store(4, block.shared.words.load(block.thread))

    x = np.arange(128, dtype=np.int32)
    late, early = launch(body, x)[:2]
    assert (late == x).all() and (early != x).all()


def read_remotely_and_exit(block, x, out):
    exchange(block, lanes.sync_cluster, 0)
    block.shared.words.load(0, rank=1 - block.rank)


def write_what_several_have_read(block, x, out):
    block.shared.words.load(0)
    block.shared.words.store(0, 1, where=block.thread == 127)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda block, x, out: exchange(block, lambda: None, 1), "read with no barrier"),
        (lambda block, x, out: exchange(block, lanes.sync_warp, 32), "read with no barrier"),
        (lambda block, x, out: block.shared.words.store(0, block.thread), "written with no barrier"),
        (write_what_several_have_read, "written with no barrier"),
        (lambda block, x, out: block.shared.words.load(block.thread + 1), "out of bounds"),
        (lambda block, x, out: pl.when(block.thread < 64)(lanes.sync_block), "only some of 128 threads"),
        (lambda block, x, out: pl.when(block.thread & 1 == 0)(lanes.sync_block), "only some of 128 threads"),
        (lambda block, x, out: x.at(4).load(4), "a load outside the operands"),
        (lambda block, x, out: x.at(0).store(4, [0]), "a store outside the outputs"),
        (lambda block, x, out: x.at(1).load(8), "misaligned"),
        (read_remotely_and_exit, "may exit while another reads"),
    ],
)
def test_the_interpreter_reports_what_would_fault_or_race(body, message):
    with pytest.raises(Exception, match=message):
        launch(body, ints(0, 0, 0, 0), cluster=2)


ACCESSES = {
    "read": lambda words, index: words.load(index),
    "write": lambda words, index: words.store(index, 1),
    "update": lambda words, index: words.update("add", index, 1),
}
BARRIERS = {"none": lambda: None, "warp": lanes.sync_warp, "block": lanes.sync_block}


@pytest.mark.parametrize("second", ACCESSES)
@pytest.mark.parametrize("first", ACCESSES)
@pytest.mark.parametrize(
    ("distance", "barrier", "ordered"),
    [(0, "none", True), (1, "none", False), (1, "warp", True), (64, "warp", False), (64, "block", True)],
)
def test_two_accesses_race_unless_they_commute_or_are_ordered(first, second, distance, barrier, ordered):
    def body(block, x, out):
        ACCESSES[first](block.shared.words, block.thread)
        BARRIERS[barrier]()
        ACCESSES[second](block.shared.words, block.thread ^ distance)
        out.at(0, block.thread).store(4, [block.thread])

    if ordered or first == second != "write":
        assert launch(body, ints(0))[0].tolist() == list(range(128))
    else:
        with pytest.raises(Exception, match=r"race: shared memory is (read|written) with no barrier"):
            launch(body, ints(0))
