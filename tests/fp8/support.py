"""Scoring problems over FP8 and BF16 keys."""

import numpy as np

import pallas_kernels as pk
from tests.support import BF16, E4M3, INT_MAX, Problem, ints, random_table

CACHES = "pages", "e4m3", "bf16"


def as_pages(values, scales, page):
    *layers, slots = scales.shape
    parts = (x.view(np.uint8).reshape(*layers, slots // page, -1) for x in (values, scales))
    return pk.Fp8Cache(np.concatenate(list(parts), -1))


def cache_of(kind, values, scales, page=64):
    if kind == "pages":
        return as_pages(values, scales, page)
    return pk.Keys(values, scales) if kind == "e4m3" else pk.Keys(values.astype(BF16))


def random_keys(rng, *shape):
    """Small integers and scales of few bits, so that no sum rounds, not even in FP8 tensor cores, and ties abound."""
    return rng.integers(-3, 4, (*shape, 128), np.int8).astype(E4M3), rng.choice(np.float32([0.5, 0.75, 1, 3]), shape)


def span(rng, rows, capacity, slots, damage=0.0):
    """Some reach past the end of the cache."""
    starts = rng.integers(0, max(slots - capacity // 2, 1), rows).astype(np.int32)
    return pk.Span(np.where(rng.random(rows) < damage, rng.choice(ints(-1, slots, INT_MAX), rows), starts), capacity)


def problem(lengths, capacity, *, kind="pages", seed=0, heads=32, page=64, table_page=64, pages=20, damage=0.0, each=1):
    """`table_page` is "span" for a `Span`. Every `each` rows share their keys."""
    rng, rows, slots = np.random.default_rng(seed), len(lengths), pages * page
    values, scales = random_keys(rng, slots)
    if table_page == "span":
        table = pk.Span(span(rng, rows // each, capacity, slots, damage).starts.repeat(each), capacity)
    else:
        table = random_table(rng, rows, capacity, slots, table_page, damage=damage)
        table.requests[:] = table.requests[::each].repeat(each)
    q = rng.integers(-3, 4, (rows, heads, 128)).astype(BF16 if kind == "bf16" else E4M3)
    weights = (rng.integers(-8, 9, (rows, heads)) / 8).astype(np.float32)
    return Problem(q, weights, cache_of(kind, values, scales, page), table, ints(*lengths))
