"""The interpreter's own checks."""

import jax
import numpy as np
import pytest
from jax.experimental import pallas as pl

from pallas_kernels.gpu import lanes, memory
from pallas_kernels.gpu.buffer import Buffer
from pallas_kernels.gpu.devices import H100
from pallas_kernels.gpu.jax_launcher import JaxLauncher
from tests.support import assert_same, ints


def launch(body, x, *, cluster=1):
    """Runs `body(cta, x, out)` in 128 threads a cta, with 128 words of shared memory."""

    @jax.jit
    def run(x):
        launcher = JaxLauncher(H100, interpreted=True)
        out = launcher.empty((2, 128), "int32")
        operands = dict(x=Buffer.dense(x.shape, x.dtype, x), out=out)
        launcher.launch(body, operands, writes=[out], grid=1, threads=128, cluster=cluster, shared={"words": 128})
        return launcher.result(out)

    return np.asarray(run(x))


def exchange(cta, barrier, distance):
    cta.shared.words.store(cta.thread, cta.thread)
    barrier()
    return cta.shared.words.load(cta.thread ^ distance)[0]


def test_a_barrier_orders_shared_memory():
    def body(cta, x, out):
        out.at(0, cta.thread).store(4, [exchange(cta, lanes.sync_cta, 64)])

    assert_same(launch(body, ints(0))[0], np.arange(128, dtype=np.int32) ^ 64)


def test_a_copy_arrives_only_when_awaited():
    def body(cta, x, out):
        cta.shared.words.copy_from(cta.thread, x.at(cta.thread), 4)
        memory.commit_copies()
        for pending in (1, 0):
            memory.await_copies(pending)
            out.at(pending, cta.thread).store(4, cta.shared.words.load(cta.thread))

    x = np.arange(128, dtype=np.int32)
    late, early = launch(body, x)[:2]
    assert (late == x).all() and (early != x).all()


def read_remotely_and_exit(cta, x, out):
    exchange(cta, lanes.sync_cluster, 0)
    cta.shared.words.load(0, member=1 - cta.member)


def write_what_several_have_read(cta, x, out):
    cta.shared.words.load(0)
    cta.shared.words.store(0, 1, where=cta.thread == 127)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda cta, x, out: exchange(cta, lambda: None, 1), "read with no barrier"),
        (lambda cta, x, out: exchange(cta, lanes.sync_warp, 32), "read with no barrier"),
        (lambda cta, x, out: cta.shared.words.store(0, cta.thread), "written with no barrier"),
        (write_what_several_have_read, "written with no barrier"),
        (lambda cta, x, out: cta.shared.words.load(cta.thread + 1), "out of bounds"),
        (lambda cta, x, out: pl.when(cta.thread < 64)(lanes.sync_cta), "only some of 128 threads"),
        (lambda cta, x, out: pl.when(cta.thread & 1 == 0)(lanes.sync_cta), "only some of 128 threads"),
        (lambda cta, x, out: x.at(4).load(4), "a load outside the operands"),
        (lambda cta, x, out: x.at(0).store(4, [0]), "a store outside the outputs"),
        (lambda cta, x, out: x.at(1).load(8), "misaligned"),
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
BARRIERS = {"none": lambda: None, "warp": lanes.sync_warp, "block": lanes.sync_cta}


@pytest.mark.parametrize("second", ACCESSES)
@pytest.mark.parametrize("first", ACCESSES)
@pytest.mark.parametrize(
    ("distance", "barrier", "ordered"),
    [(0, "none", True), (1, "none", False), (1, "warp", True), (64, "warp", False), (64, "block", True)],
)
def test_two_accesses_race_unless_they_commute_or_are_ordered(first, second, distance, barrier, ordered):
    def body(cta, x, out):
        ACCESSES[first](cta.shared.words, cta.thread)
        BARRIERS[barrier]()
        ACCESSES[second](cta.shared.words, cta.thread ^ distance)
        out.at(0, cta.thread).store(4, [cta.thread])

    if ordered or first == second != "write":
        assert launch(body, ints(0))[0].tolist() == list(range(128))
    else:
        with pytest.raises(Exception, match=r"race: shared memory is (read|written) with no barrier"):
            launch(body, ints(0))
