"""Inputs and an oracle for the block indexer's tests."""

import dataclasses

import numpy as np

import pallas_kernels as pk
from tests.support import BF16, Arguments, ints, padded, random_table


@dataclasses.dataclass
class Problem(Arguments):
    """On a coarse grid, so that every order of summation gives the same bits. Few pages, so that blocks tie."""

    q: np.ndarray
    keys: np.ndarray
    table: pk.PageTable | pk.TokenTable
    lengths: np.ndarray


def problem(lengths, capacity, *, seed=0, heads=4, dtypes=(BF16, BF16), page=128, slots=1536, drafts=1, damage=0.0):
    """A token table if `page` is None. Each run of `drafts` rows has one line."""
    rng, rows = np.random.default_rng(seed), len(lengths)
    table = random_table(rng, rows, capacity, slots, page, damage=damage)
    table = dataclasses.replace(table, requests=table.requests[::drafts].repeat(drafts))
    q, keys = (rng.integers(-4, 5, shape) / 4 for shape in ((rows, heads, 128), (slots, 128)))
    return Problem(q.astype(dtypes[0]), keys.astype(dtypes[1]), table, ints(*lengths))


def by_sorting(x, k=16, init_blocks=0, local_blocks=1):
    """`select_blocks` in NumPy, for pages of 128 that all exist."""

    def row(q, line, length):
        keys = x.keys.reshape(-1, 128, 128)[x.table.pages[line]].reshape(-1, 128)[: max(length, 0)]
        dots = keys.astype(np.float64) @ q.astype(np.float64)
        scores = np.array([dots[i : i + 128].max() for i in range(0, len(dots), 128)])
        scores[:init_blocks], scores[max(len(scores) - local_blocks, 0) :] = 1e30, 1e29
        return np.sort(np.argsort(-scores, kind="stable")[:k])

    return np.stack([padded(list(map(row, q, x.table.requests, x.lengths)), k) for q in x.q.swapaxes(0, 1)])


def every_rank_in_turn(ops, x, world, replicas=1, k=16, **options):
    """Each rank's result of the split form, with the heads of `x` dealt over the ranks and collectives by hand."""
    gathered = np.stack(np.split(x.q, world // replicas, 1)).repeat(replicas, 0)
    sent = []
    for rank in range(world):
        place = dict(rank=ints(rank).reshape(()), world=world, replicas=replicas)
        scores = ops.block_scores(gathered, x.keys, x.table, x.lengths, skip_up_to=k, **place, **options)
        sent.append(ops.local_best_blocks(scores, k=k, **place))
    return [ops.merge_best_blocks(np.stack(sent)[:, rank]) for rank in range(world)]


def dealt(whole, world, replicas=1):
    """The part of an unsplit result that each rank must end with."""
    return [part for part in np.split(whole, world // replicas) for _ in range(replicas)]


def awkward_problem(heads=4):
    """Ties, empty rows and shards, and draft rows that cross a block's boundary and that of `16 * 128`."""
    lengths = [4606, 4607, 4608, 4609, 2047, 2048, 2049, 2050, 0, -3, 1, 130]
    return problem(lengths, 4736, heads=heads, slots=384, drafts=4)
