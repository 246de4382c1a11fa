"""The interpreter refuses what would fault, hang or race on a GPU, and nothing that a barrier has put in order."""

import pytest
from faults import FAULTS, run_kernel
from support import SMALL_GPU

from pallas_kernels import dispatch
from pallas_kernels.gpu import lanes
from pallas_kernels.gpu.races import KernelFault

COMPLAINTS = {"memcheck": "a load outside the operands", "racecheck": "race", "synccheck": "only some of 128 threads"}
ACCESSES = {
    "read": lambda words, index: words.load(index),
    "write": lambda words, index: words.store(index, 1),
    "update": lambda words, index: words.update("add", index, 1),
}
BARRIERS = {"none": lambda: None, "warp": lanes.sync_warp, "block": lanes.sync_block}


def interpret(body):
    with dispatch.targeting(SMALL_GPU, interpreted=True):
        return run_kernel(body, "cpu")


@pytest.mark.parametrize("tool", FAULTS)
def test_a_planted_fault_is_caught(tool):
    with pytest.raises(KernelFault, match=COMPLAINTS[tool]):
        interpret(FAULTS[tool])


@pytest.mark.parametrize("second", ACCESSES)
@pytest.mark.parametrize("first", ACCESSES)
@pytest.mark.parametrize(
    ("distance", "barrier", "ordered"),
    [(0, "none", True), (1, "none", False), (1, "warp", True), (64, "warp", False), (64, "block", True)],
)
def test_two_accesses_race_unless_they_commute_or_are_ordered(first, second, distance, barrier, ordered):
    def body(block, x):
        ACCESSES[first](block.shared.words, block.thread)
        BARRIERS[barrier]()
        ACCESSES[second](block.shared.words, block.thread ^ distance)
        x.at(block.thread).store(4, [block.thread])

    if ordered or first == second != "write":
        assert interpret(body).tolist() == list(range(128))
    else:
        with pytest.raises(KernelFault, match="race"):
            interpret(body)


def test_one_of_several_readers_may_not_then_write():
    def body(block, x):
        block.shared.words.load(0)
        block.shared.words.store(0, 1, where=block.thread == 127)

    with pytest.raises(KernelFault, match="race"):
        interpret(body)
