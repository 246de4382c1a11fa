"""Batches of several rows for each request, and the three layers on them."""

import dataclasses

import numpy as np

import pallas_kernels as pk
from pallas_kernels import reference
from tests.support import BF16, problem


def ragged(counts, contexts, capacity=768, **options):
    """Each request's last `count` tokens of its `context`, with causal lengths; and the rows' starts."""
    ratio = options.get("ratio", 1)
    lengths = [
        (end - count + i + 1) // ratio for count, end in zip(counts, contexts, strict=True) for i in range(count)
    ]
    x = problem(lengths, capacity, lines=len(counts), **options)
    table = dataclasses.replace(x.table, requests=np.arange(len(counts), dtype=np.int32).repeat(counts))
    return x.replace(table=table), np.cumsum([0, *counts], dtype=np.int32)


def with_normal_queries(x, seed=0):
    """Off the grid, so that another order of summation would show."""
    rng = np.random.default_rng(seed)
    return x.replace(q=rng.normal(size=x.q.shape).astype(BF16), weights=rng.normal(size=x.weights.shape).astype(BF16))


def as_slot_list(x):
    capacity, lines = reference.tables.capacity(x.table), x.table.requests.max(initial=0) + 1
    every_line = dataclasses.replace(x.table, requests=np.arange(lines))
    slots = np.asarray(reference.tables.slots_of(every_line, np.tile(np.arange(capacity), (lines, 1))), np.int64)
    return x.replace(table=pk.SlotList(slots.ravel(), x.table.requests * capacity, capacity))


def layers(ops, x, k=32, num_candidates=12, **options):
    """A dense layer, a source and a consumer, which sorts the list that it is given."""
    q, *rest = x
    source, blocks = ops.select_and_publish(q, *rest, k=k, num_candidates=num_candidates, **options)
    consumer = ops.select_from_candidates(-q, *rest, blocks, k=k, **options)
    return ops.select_dense(q, *rest, k=k, **options), source, blocks, consumer


def with_scales(x, least, spread, seed=0):
    """A page's keys have scales from its entry of `least` to `spread` above, and some have both ends."""
    cache, least, page = x.cache.copy(), np.resize(least, len(x.cache))[:, None], x.cache.shape[1] // 68
    cache[:, 64 * page :] = least + np.random.default_rng(seed).integers(0, spread + 1, (len(cache), 4 * page))
    return x.replace(cache=cache)
