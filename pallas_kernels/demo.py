"""DeepSeek-V4.1's indexer step over random keys, among which a few match each request's queries."""

import functools
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import pallas_kernels as pk
from pallas_kernels.op import Implementation

SHORTEST, LONGEST = 128, 2**20
_HEADS, _PAGE, _PLANTED = 32, 64, 24
_ROLES = ["dense"] * 3 + ["source"] + ["consumer"] * 4


class _Keys(NamedTuple):
    cache: jax.Array
    table: pk.PageTable[jax.Array]
    lengths: jax.Array


@functools.partial(jax.jit, donate_argnums=0)
def _write(cache: jax.Array, seed: jax.Array, slots: jax.Array, planted: jax.Array, topic: jax.Array) -> jax.Array:
    keys = jax.random.normal(seed, (len(slots), 128)).at[planted].add(topic)
    return pk.store_fp4_keys(cache, keys, slots)


def _fill_cache(rng: np.random.Generator, topics: np.ndarray, length: int) -> tuple[_Keys, np.ndarray]:
    """Writes each request's keys to shuffled pages. Also returns the positions of the keys that hold its topic."""
    requests, each = len(topics), -(-length // _PAGE)
    pages = rng.permutation(requests * each).astype(np.int32).reshape(requests, each)
    planted = np.stack([rng.choice(length, _PLANTED, replace=False) for _ in topics])
    cache = jnp.zeros((pages.size, 68 * _PAGE), jnp.uint8)
    for line, positions, topic in zip(pages, planted, topics, strict=True):
        slots = (line[:, None] * _PAGE + np.arange(_PAGE, dtype=np.int32)).ravel()[:length]
        cache = _write(cache, jax.random.key(rng.integers(2**31)), slots, positions, topic)
    return _Keys(cache, pk.PageTable(jnp.asarray(pages), _PAGE), jnp.full(requests, length, jnp.int32)), planted


def _queries(rng: np.random.Generator, topics: np.ndarray) -> tuple[jax.Array, jax.Array]:
    """FP4 values, as in the model, and coarse weights: the sums are then exact in any order."""
    q = topics[:, None] + rng.standard_normal((len(topics), _HEADS, 128), np.float32)
    weights = jnp.asarray(rng.integers(1, 9, q.shape[:2]) / 8, jnp.bfloat16)
    return pk.dequantize_fp4(*pk.quantize_fp4(jnp.asarray(q))), weights


@functools.partial(jax.jit, static_argnums=2)
def _step(
    queries: list[tuple[jax.Array, jax.Array]], keys: list[_Keys], implementation: Implementation
) -> list[pk.Selection[jax.Array]]:
    inputs = [(*queries[i], *keys[i]) for i in range(4)]
    selections = [pk.select_dense(*x, implementation=implementation) for x in inputs[:3]]
    source, candidates = pk.select_and_publish(*inputs[3], implementation=implementation)
    consume = functools.partial(pk.select_from_candidates, is_sorted=True, implementation=implementation)
    return [*selections, source, *(consume(q, weights, *keys[3], candidates) for q, weights in queries[4:])]


def _microseconds(call: Callable[[], object]) -> float:
    def measure(repeats: int) -> float:
        start = time.perf_counter()
        jax.block_until_ready([call() for _ in range(repeats)])
        return (time.perf_counter() - start) / repeats

    repeats = max(int(0.05 / measure(1)), 1)
    return 1e6 * statistics.median(measure(repeats) for _ in range(3))


def run(requests: int, context: int, implementation: Implementation) -> bool:
    """Prints a report, and returns whether every check held."""
    print(f"Writing FP4 keys for {requests} requests of {context:,} tokens, with {_PLANTED} planted matches each...")
    rng = np.random.default_rng(0)
    topics = rng.standard_normal((requests, 128), np.float32)
    keys, planted = zip(*(_fill_cache(rng, topics, context // ratio) for ratio in (2, 2, 2, 1)), strict=True)
    step = functools.partial(_step, [_queries(rng, topics) for _ in _ROLES], list(keys))

    print("Compiling and running the eight layers (32 heads, k = 512, 2,048 candidate blocks)...")
    passed = True
    for layer, (role, got, want) in enumerate(zip(_ROLES, step(implementation), step("xla"), strict=True)):
        matches = planted[min(layer, 3)]
        found = sum(np.isin(row, picks).sum() for row, picks in zip(matches, np.asarray(got.positions), strict=True))
        equal = jax.tree.all(jax.tree.map(np.array_equal, got, want))
        verdict = "is the reference" if implementation == "xla" else "equals the reference" if equal else "DIFFERS"
        print(f"  layer {layer}  {role:8}  found {found} of {matches.size} planted keys; {verdict}")
        passed &= equal and found == matches.size

    print("A step under jax.jit, by the host's clock:")
    for name in dict.fromkeys([implementation, "xla"]):
        print(f"  {name:6} {_microseconds(functools.partial(step, name)):12,.0f} us")
    return passed
