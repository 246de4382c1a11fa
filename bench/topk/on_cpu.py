"""Top-k on a CPU, as multiples of the time of `lax.top_k`. Run `JAX_PLATFORMS=cpu python -m bench.topk.on_cpu`."""

import functools
import timeit
from collections.abc import Callable

import jax

import pallas_kernels as pk
from bench.topk.sorted_cases import SHAPES
from pallas_kernels import drop_in

type TopK = Callable[[jax.Array, int], object]

OURS: dict[str, TopK] = {
    "drop_in.top_k": drop_in.top_k,
    "top_k, by score": functools.partial(pk.top_k, return_values=True, order="score"),
    "top_k, by index": pk.top_k,
}


def _seconds(function: TopK, scores: jax.Array, k: int) -> float:
    jitted = jax.jit(function, static_argnums=1)
    repeats = 7 + 10**7 // (scores.size + 10**4)
    return min(timeit.repeat(lambda: jax.block_until_ready(jitted(scores, k)), number=1, repeat=repeats))


def main() -> None:
    print("rows x width, k", "lax.top_k", *OURS, sep=" | ")
    for shapes in SHAPES.values():
        for rows, width, k in shapes:
            scores = jax.random.normal(jax.random.key(0), (rows, width))
            original = _seconds(jax.lax.top_k, scores, k)
            ratios = [f"{_seconds(function, scores, k) / original:.2f}" for function in OURS.values()]
            print(f"{rows} x {width}, {k}", f"{1e3 * original:.3f} ms", *ratios, sep=" | ")


if __name__ == "__main__":
    main()
