"""Real collectives: the split block indexer, indexer layers that share their rows, and top-k that shares columns."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.forks import run_forked
from tests.support import run_python

FAMILIES = "blocks", "rows", "columns"


@pytest.mark.parametrize("family", FAMILIES)
def test_under_shard_map_on_eight_host_devices(tmp_path, family):
    assert f"{family} agree" in run_forked("tests.ranks", "shard_map", tmp_path, 0, 1, family, devices=8)


def test_across_four_processes_with_gloo(tmp_path):
    def run(rank):
        return run_forked("tests.ranks", "gloo", tmp_path, rank, 4, *FAMILIES)

    with ThreadPoolExecutor(4) as pool:
        assert all(f"{family} agree" in output for output in pool.map(run, range(4)) for family in FAMILIES)


@pytest.mark.gpu
def test_the_split_block_indexer_in_a_graph_and_top_k_under_nccl(tmp_path):
    assert run_python("-m", "tests.ranks", "nccl", tmp_path, "0", "1", "blocks", "columns").count(" agree") == 2
