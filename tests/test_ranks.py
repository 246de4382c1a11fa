"""Real collectives: the split block indexer, and indexer layers with their rows shared among ranks."""

import pytest

from tests.support import run_python

RANKS = "-m", "tests.ranks"


def test_under_shard_map_on_eight_host_devices():
    output = run_python(*RANKS, "shard_map", "blocks", "rows", JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="8")
    assert "blocks agree" in output and "rows agree" in output


def test_across_four_processes_with_gloo():
    output = run_python(*RANKS, "gloo", "blocks", "rows", JAX_PLATFORMS="cpu")
    assert output.count("blocks agree") == output.count("rows agree") == 4


@pytest.mark.gpu
def test_the_split_block_indexer_in_a_graph_under_nccl():
    assert "blocks agree" in run_python(*RANKS, "nccl", "blocks")
